"""Change a workflow's values from outside its file."""

from collections.abc import Mapping
from typing import Any

from distgpu.workflow.checks import quote, require_known
from distgpu.workflow.document import parse_yaml

_SETTINGS = ("output", "cluster")


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("--set takes KEY=VALUE, as in --set clusters.n_clusters=512.")
    return key.strip(), parse_yaml(value, f"--set {quote(key)}").values


def keys_for(document: Mapping[str, Any], key: str) -> list[Any]:
    """The keys that lead to a dotted key's value. It starts with a step's name or a setting."""
    head, *rest = key.split(".")
    names = [str(step.get("name")) for step in document["steps"]]
    if rest and head in names:
        return ["steps", names.index(head), *rest]
    if head in names and head not in _SETTINGS:
        raise ValueError(f"name one of the step's keys, as in {head}.data.")
    require_known("step or setting", head, [*names, *_SETTINGS])
    return [head, *rest]


def with_value(old: Any, keys: list[Any], value: Any) -> Any:
    """A copy with one value changed. An alias or the caller may share a mapping of the original."""
    if not keys:
        return value
    key, *rest = keys
    if isinstance(key, int):
        return [*old[:key], with_value(old[key], rest, value), *old[key + 1 :]]
    if not isinstance(old, Mapping):
        old = {} if old is None else {"path": old}  # a lone path is short for {path: ...}
    return {**old, key: with_value(old.get(key), rest, value)}


def leads_through(fault: list[Any], changed: list[Any]) -> bool:
    """Whether the keys of a fault lead to or into a changed value."""
    pairs = zip(fault, changed, strict=False)
    is_on_the_way = all(key in (own if isinstance(own, tuple) else [own]) for own, key in pairs)
    return is_on_the_way and len(fault) >= len(changed)
