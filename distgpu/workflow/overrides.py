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
    return key.strip(), parse_yaml(value, f"--set {quote(key)}")


def with_override(document: Mapping[str, Any], key: str, value: Any) -> Mapping[str, Any]:
    """A copy with one value changed. A dotted key starts with a step's name or a setting."""
    head, *rest = key.split(".")
    steps = list(document["steps"])
    names = [str(step.get("name")) for step in steps]
    if rest and head in names:
        index = names.index(head)
        steps[index] = _replace(steps[index], rest, value)
        return {**document, "steps": steps}
    if head in names and head not in _SETTINGS:
        raise ValueError(f"name one of the step's keys, as in {head}.data.")
    require_known("step or setting", head, [*names, *_SETTINGS])
    return _replace(document, [head, *rest], value)


def _replace(old: Any, keys: list[str], value: Any) -> Any:
    """Copies on the way down, since an alias or the caller may share a mapping."""
    if not keys:
        return value
    if not isinstance(old, Mapping):
        old = {} if old is None else {"path": old}  # a lone path is short for {path: ...}
    return {**old, keys[0]: _replace(old.get(keys[0]), keys[1:], value)}
