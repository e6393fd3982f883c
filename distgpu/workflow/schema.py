"""A JSON Schema of workflow files, for editors. It is made from the calls' signatures."""

import inspect
import re
from collections.abc import Iterable
from textwrap import dedent
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from distgpu.runtime.dataset import open
from distgpu.workflow.arguments import ARRAY_DIMENSIONS, EXPORT_CHECKS, Parameters, step_key
from distgpu.workflow.operation import Operation
from distgpu.workflow.operations import OPERATIONS

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}
_TEXT, _NULL = {"type": "string", "minLength": 1}, {"type": "null"}
_DEFINED = dict.fromkeys(ARRAY_DIMENSIONS, "array") | dict.fromkeys(
    ["model", *EXPORT_CHECKS], "place"
)
_SECTION = re.compile(r"^Parameters\n-+\n(.*?)(?:\n\n|\Z)", re.MULTILINE | re.DOTALL)
_ENTRY = re.compile(r"^(\w+(?:, \w+)*)(?: : (.*))?((?:\n +.*)*)", re.MULTILINE)
_CHOICES = re.compile(r'\{"[^{}]*"\}')


def workflow_schema() -> Schema:
    steps = {"type": "array", "minItems": 1, "items": _reference("step")}
    keys = {"output": _reference("place"), "cluster": _cluster(), "steps": steps}
    definitions = {"place": _place(), "array": _array(), "step": _any_step()}
    return {
        # The latest draft that all the common YAML editors know.
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A distgpu workflow",
        **_mapping(keys, required=["output", "steps"]),
        "definitions": definitions | {kind: _step(kind, own) for kind, own in OPERATIONS.items()},
    }


def _mapping(keys: dict[str, Any], required: Iterable[str] = ()) -> Schema:
    closed = {"type": "object", "properties": keys, "additionalProperties": False}
    return closed | {"required": list(required)}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _cluster() -> Schema:
    keys = {"workers": {"type": "integer", "minimum": 1}, "address": _TEXT, "scheduler_file": _TEXT}
    text = "A local cluster to start, or a running one. Without it, steps run in this process."
    return _mapping(keys) | {"type": ["object", "null"], "maxProperties": 1, "description": text}


def _place() -> Schema:
    keys = {"path": _TEXT, "storage_options": {"type": ["object", "null"]}}
    return {"anyOf": [_TEXT, _mapping(keys, ["path"])]}


def _array() -> Schema:
    paths = [_TEXT, {"type": "array", "items": _TEXT, "minItems": 1}]
    keys = _keys({**inspect.signature(open).parameters, **step_key("rows", default=None)}, open)
    return {"anyOf": [*paths, _mapping(keys | {"path": {"anyOf": paths}}, ["path"])]}


def _any_step() -> Schema:
    def case(kind: str) -> Schema:
        is_it = {"properties": {"run": {"const": kind}}, "required": ["run"]}
        return {"if": is_it, "then": _reference(kind)}

    # Patterns are JavaScript's, whose \w has no letters beyond ASCII.
    name = {"type": "string", "pattern": r"^(?!-)(?:[\w-]|[^\x00-\x7f]){1,50}$"}
    return {
        "type": "object",
        "properties": {"name": name, "run": {"enum": list(OPERATIONS)}},
        "required": ["name", "run"],
        "allOf": list(map(case, OPERATIONS)),
    }


def _step(kind: str, operation: Operation) -> Schema:
    keys = _keys(parameters := operation.keys, operation.call)
    keys |= {alias: keys[key] for alias, key in operation.aliases.items()}
    for key, words in operation.words.items():
        keys[key]["anyOf"].insert(0, {"enum": list(words)})
    required = [key for key, own in parameters.items() if own.default is own.empty]
    purpose = (inspect.getdoc(operation.call) or kind).partition("\n")[0]
    head = {"name": {}, "run": {"description": purpose}}
    schema = _mapping(
        head | keys, (key for key in required if key not in operation.aliases.values())
    )
    for alias, key in operation.aliases.items():
        if key in required:
            schema["oneOf"] = [{"required": [key]}, {"required": [alias]}]
    return schema


def _keys(parameters: Parameters, call: Any) -> dict[str, Schema]:
    notes, keys = _notes(call), {}
    for key, parameter in parameters.items():
        kind, text = notes.get(parameter.name, ("", ""))
        if key in _DEFINED:
            schema: Schema = {"anyOf": [_reference(_DEFINED[key])]}
            schema["anyOf"] += [_NULL] * (parameter.default is None)
        elif key == "dtype":
            schema = {"enum": ["float16", "float32", "float64", None]}
        elif parameter.annotation is str and _CHOICES.fullmatch(kind):
            schema = {"enum": re.findall(r'"(.*?)"', kind)}
        else:
            schema = _of_type(parameter.annotation)
        if parameter.default not in (parameter.empty, None):
            schema["default"] = parameter.default
        keys[key] = schema | ({"description": text} if text else {})
    return keys


def _notes(call: Any) -> dict[str, tuple[str, str]]:
    """By parameter, what a NumPy-style docstring says of its type and its meaning."""
    section = _SECTION.search(inspect.getdoc(call) or "")
    return {
        name: (kind, " ".join(dedent(text).split()))
        for names, kind, text in _ENTRY.findall(section[1] if section else "")
        for name in names.split(", ")
    }


def _of_type(annotation: Any) -> Schema:
    """What only Python can give, such as a RandomState, is left out of a union."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return {"anyOf": list(filter(None, map(_of_type, parts)))}
    if origin is Literal:
        return {"enum": list(parts)}
    if origin is dict:
        return {"type": "object"}
    if isinstance(origin, type) and issubclass(origin, Iterable):
        return {"type": "array", "items": _of_type(parts[0])}
    return {"type": _TYPES[annotation]} if annotation in _TYPES else {}
