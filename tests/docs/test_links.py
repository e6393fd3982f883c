import re
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, anchors, links, tokens


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_reach_their_files_and_headings(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = (ROOT / page).parent / link.path if link.path else ROOT / page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


@pytest.mark.parametrize("page", PAGES)
def test_the_project_files_that_a_page_names_exist(page):
    text = " ".join(token.content for token in tokens(page))
    folders = "|".join(path.name for path in [*ROOT.glob("[a-z]*/"), *ROOT.glob("distgpu/*/")])
    for name in re.findall(rf"(?<![\w/.$-])(?:{folders})/[\w/.-]*\w", text):
        assert (ROOT / name).exists() or (ROOT / "distgpu" / name).exists(), name


def test_the_pages_that_code_names_exist():
    files = [*ROOT.glob("distgpu/**/*.py"), *ROOT.glob("workflows/*.*"), *ROOT.glob("deploy/**/*")]
    texts = (file.read_text() for file in files if file.is_file())
    named = {name for text in texts for name in re.findall(r"docs/\w+\.md", text)}
    assert named
    assert named <= set(PAGES)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))
