"""Read YAML as plain, bounded data."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.reader import ReaderError

from distgpu.workflow.checks import quote

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32

_ADVICE = {
    "while scanning a simple key": ". Put a colon and a space after each key",
    "while parsing a block mapping": ". Check the indent",
    "while parsing a block collection": ". Check the indent",
}

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(rf"[-+]?(({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)$")
_LOOKALIKE = re.compile(r"^[\u2018-\u201f]|^[\u2010-\u2015](?=\s)|(?:^|(?<=:))[^\S -~]|[^\S -~]$")
"""What a word processor or a web page puts for a quote, a list's dash or a space."""


class _Loader(yaml.SafeLoader):
    """Refuses tags, repeated keys and runaway aliases, and reads numbers as decimals.

    PyYAML alone takes 1e-4 for text, 010 for 8, 1:30 for 90 and 2026-01-01 for a date.
    """

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = self._values = 0
        self._sizes: dict[Any, int] = {}

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if found := _LOOKALIKE.search(token.value):
            name = unicodedata.name(found[0], "space").lower()
            raise _fault(f"YAML takes the {name} here for text. Type the plain character", token)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        if getattr(event, "tag", None):
            raise _fault("tags are not supported. Quote text that starts with !", event)
        if isinstance(event, yaml.AliasEvent):
            anchored = self.anchors.get(str(event.anchor))
            if anchored not in self._sizes:
                raise _fault("no whole value has this anchor. Quote text that starts with *", event)
            # Counted as if written out, since a few nested aliases can stand for billions.
            self._values += self._sizes[anchored]
        else:
            self._values += 1
        if self._values > MAX_VALUES:
            raise _fault(f"there are more than {MAX_VALUES:,} values", event)
        if self._depth > MAX_DEPTH:
            raise _fault(f"values are nested more than {MAX_DEPTH} deep", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[node] = self._values - before
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key must be a plain name", key)
            if key.value in lines:
                raise _fault(f"{quote(key.value)} is already set on line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1
        return node


_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", _INTEGER, list("+-0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("+-.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


def _fault(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


class Document(NamedTuple):
    values: Any
    root: yaml.Node | None = None

    def line_of(self, keys: Iterable[Any]) -> int | None:
        """The line of the last value that these keys and list positions lead to."""
        node, line = self.root, None
        for key in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
                start = node = node.value[key]
            elif isinstance(node, yaml.MappingNode):
                pairs = {own.value: (own, value) for own, value in node.value}
                names = map(str, key if isinstance(key, tuple) else [key])
                if not (pair := next(filter(None, map(pairs.get, names)), None)):
                    break
                start, node = pair
            else:
                break
            line = start.start_mark.line + 1
        return line


def read_document(path: Path) -> Document:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give a workflow's YAML file.")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES:,} bytes. Give a workflow's YAML file.")
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes | str, source: str) -> Document:
    """Errors give the line's number but not its text, which can hold credentials."""
    try:
        root = (loader := _Loader(content)).get_single_node()
        return Document(root and loader.construct_document(root), root)
    except ReaderError as error:
        raise ValueError(
            f"{source} is not readable text at position {error.position}: {error.reason}. "
            "Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{source}, {_explain(error)}.") from None


def _explain(error: yaml.MarkedYAMLError) -> str:
    assert error.problem_mark is not None
    problem = str(error.problem)
    if r"'\t'" in problem:
        problem = "YAML does not allow a tab here. Use spaces"
    elif error.context == "while scanning an alias":
        problem = "a value that starts with * is an alias in YAML. Put a pattern in quotes"
    elif problem.startswith("mapping values"):
        problem += ". Check the indent, and that a plain space follows the colon of the key above"
    elif error.context and error.context_mark:
        problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
        problem += _ADVICE.get(error.context, "")
    return f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}: {problem}"
