"""Read a step's arguments by a Python call's signature."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from distgpu.formats.location import Location
from distgpu.workflow.checkpoints import FOLDER
from distgpu.workflow.checks import require_keys, within
from distgpu.workflow.inputs import Input, Promise, Scope

STEP_KEYS = ("name", "run")
ARRAY_DIMENSIONS = {
    "data": 2,
    "init": 2,
    "queries": 2,
    "source": 2,
    "sample_weight": 1,
    "ids": 1,
    "allow": 1,
}

Parameters = dict[str, inspect.Parameter]
Shapes = Sequence[tuple[tuple[int, ...], np.dtype]]
"""The shape and the type of each result."""


def function_parameters(function: Callable[..., Any]) -> Parameters:
    """By the keys of a step, which calls `X` `data`."""
    own = inspect.signature(function).parameters
    names = (name for name in own if name not in ("self", "out", "checkpoint", "storage_options"))
    return {"data" if name == "X" else name: own[name] for name in names}


def function_arguments(
    function: Callable[..., Any], inputs: Collection[str], step: Mapping[str, Any], scope: Scope
) -> dict[str, Any]:
    refuse_checkpoint(step)
    refuse_out(step)
    parameters = function_parameters(function)
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    return defaults | read_arguments(step, parameters, scope, {}, dict.fromkeys(inputs, 2))


def refuse_checkpoint(step: Mapping[str, Any]) -> None:
    if "checkpoint" in step:
        raise ValueError(
            "checkpoint is not a key of a step. Remove it: a workflow always keeps "
            f"checkpoints, in {FOLDER} in its output."
        )


def refuse_out(step: Mapping[str, Any]) -> None:
    if "out" in step:
        raise ValueError(
            "out is not a key of a step. Remove it: a step saves its result in <output>/<name>."
        )


def fitted_model(step: Mapping[str, Any], scope: Scope, method: str) -> Input:
    if step.get("model") is None:
        # The model gives the other keys, but a misspelt "model" deserves its suggestion.
        given = {
            key: value for key, value in step.items() if get_close_matches(str(key), ["model"])
        }
        require_keys(given, ["model"], required=["model"])
    with within("model"):
        model = scope.model(step["model"])
        if not hasattr(model.stand_in, method):
            raise ValueError(f"{model.stand_in.saved_kind} makes a model that has no {method}.")
    return model


def require_width(arguments: Mapping[str, Any], key: str, width: int) -> None:
    if arguments.get(key) and (given := arguments[key].stand_in.shape[1]) != width:
        raise ValueError(f"{key} has {given} columns, but the model takes {width}.")


def promised(target: Location, names: Sequence[str], shapes: Shapes) -> Promise:
    arrays = (np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in shapes)
    return Promise(target, dict(zip(names, arrays, strict=False)))


def call_with(
    method: Callable[..., Any], arguments: Mapping[str, Any], omit: Collection[str]
) -> Any:
    rest = {key: value for key, value in arguments.items() if key not in omit}
    return method(rest.pop("data"), **rest)


def method_parameters(model_type: type, method: str) -> Parameters:
    """A step calls the first array `data`. A `y: None` is there only for scikit-learn."""
    _, first, *others = inspect.signature(getattr(model_type, method)).parameters.values()
    return {"data": first} | {p.name: p for p in others if p.annotation is not None}


def read_arguments(
    step: Mapping[str, Any],
    parameters: Parameters,
    scope: Scope,
    words: Mapping[str, Collection[str]],
    dimensions: Mapping[str, int] = ARRAY_DIMENSIONS,
) -> dict[str, Any]:
    required = [
        key for key, parameter in parameters.items() if parameter.default is parameter.empty
    ]
    require_keys(step, [*STEP_KEYS, *parameters], required)
    arguments = {key: value for key, value in step.items() if key in parameters}
    for key, value in arguments.items():
        if key in dimensions and value is not None:
            arguments[key] = _array_or_word(key, value, dimensions[key], words.get(key, ()), scope)
    return arguments


def _array_or_word(
    key: str, value: Any, ndim: int, words: Collection[str], scope: Scope
) -> Input | str:
    if isinstance(value, str) and value in words:
        return value
    with within(f"{key} (an array, or one of {', '.join(words)})" if words else key):
        return scope.array(value, ndim)
