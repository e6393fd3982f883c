"""The manual's pages, as a Markdown parser sees them."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


class Example(NamedTuple):
    place: str
    language: str
    text: str


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def examples(page):
    blocks = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [Example(f"{page}:{block.map[0] + 1}", block.info, block.content) for block in blocks]


def links(page):
    inner = (child for token in tokens(page) for child in token.children or ())
    return [target for child in inner if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
