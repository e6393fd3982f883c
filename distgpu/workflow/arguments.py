"""Read a step's arguments by a Python call's signature."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from distgpu.backend.arrays import placeholder
from distgpu.formats.faiss_file import check_faiss_target
from distgpu.formats.location import Location
from distgpu.formats.parquet_folder import check_folder
from distgpu.runtime.job import Job
from distgpu.workflow.checkpoints import FOLDER
from distgpu.workflow.checks import require_keys, within
from distgpu.workflow.inputs import Export, Input, Promise
from distgpu.workflow.places import read_place
from distgpu.workflow.scope import ARRAY_KEYS, Scope

STEP_KEYS = ("name", "run")
ARRAY_DIMENSIONS = {
    "rows": None,
    "data": 2,
    "Y": 2,
    "init": 2,
    "queries": 2,
    "source": 2,
    "sample_weight": 1,
    "y": 1,
    "ids": 1,
    "allow": 1,
}
EXPORT_CHECKS: dict[str, Callable[[Location], Any]] = {
    "faiss": check_faiss_target,
    "parquet": check_folder,
}
_SET_BY_WORKFLOW = {
    "checkpoint": f"a workflow always keeps checkpoints, in {FOLDER} in its output",
    "out": "a step saves its result in <output>/<name>",
}

Parameters = dict[str, inspect.Parameter]
Shapes = Sequence[tuple[tuple[int, ...], np.dtype]]
"""The shape and the type of each result."""


def step_key(
    name: str, annotation: Any = Any, default: Any = inspect.Parameter.empty
) -> Parameters:
    """A parameter for a key that is in no Python call's signature."""
    kind = inspect.Parameter.KEYWORD_ONLY
    return {name: inspect.Parameter(name, kind, default=default, annotation=annotation)}


MODEL_KEY, PARQUET_KEY = step_key("model"), step_key("parquet", default=None)


def function_parameters(function: Callable[..., Any]) -> Parameters:
    """A call's parameters, by the keys of a step. A step calls `X` `data`."""
    own = inspect.signature(function).parameters
    names = (name for name in own if name not in ("self", "storage_options", *_SET_BY_WORKFLOW))
    return {"data" if name == "X" else name: own[name] for name in names}


def method_parameters(model_type: Any, method: str) -> Parameters:
    """As `function_parameters`, without a `y: None` that is there only for scikit-learn."""
    own = function_parameters(getattr(model_type, method))
    return {key: parameter for key, parameter in own.items() if parameter.annotation is not None}


def read_arguments(
    step: Mapping[str, Any],
    parameters: Parameters,
    scope: Scope,
    words: Mapping[str, Collection[str]],
) -> dict[str, Any]:
    """A step's checked arguments, with the defaults of the keys that are not given."""
    for key in _SET_BY_WORKFLOW.keys() & step:
        raise ValueError(f"{key} is not a key of a step. Remove it: {_SET_BY_WORKFLOW[key]}.")
    for key in (key for key in ARRAY_KEYS if key in step and key not in parameters):
        raise ValueError(
            f"{key} goes with an input, as in data: {{{key}: ..., ...}}. Indent it there."
        )
    required = [key for key, own in parameters.items() if own.default is own.empty]
    require_keys(step, [*STEP_KEYS, *parameters], required)
    return {
        key: _read(key, step.get(key, parameter.default), words.get(key, ()), scope)
        for key, parameter in parameters.items()
    }


def _read(key: str, value: Any, words: Collection[str], scope: Scope) -> Any:
    if value is None or isinstance(value, Input) or (isinstance(value, str) and value in words):
        return value
    with within(f"{key} (an array, or one of {', '.join(words)})" if words else key, key):
        if key in ARRAY_DIMENSIONS:
            return scope.array(value, ARRAY_DIMENSIONS[key], may_be_text=key == "y")
        if key in EXPORT_CHECKS:
            EXPORT_CHECKS[key](place := read_place(value, scope.folder))
            return Export(place, str(place))
        return scope.model(value) if key == "model" else value


def require_method(model: Input, method: str) -> Any:
    """Returns the model's stand-in."""
    if not hasattr(model.stand_in, method):
        raise ValueError(f"model: {model.stand_in.saved_kind} makes a model that has no {method}.")
    return model.stand_in


def require_width(arguments: Mapping[str, Any], key: str, width: int) -> None:
    if arguments.get(key) and (given := arguments[key].stand_in.shape[1]) != width:
        raise ValueError(f"{key} has {given} columns, but the model takes {width}.")


def per_row_shapes(job: Job) -> Shapes:
    return [((job.rows.shape[0], *row.shape), row.base) for row in job.work.results]


def promised(target: Location, names: Sequence[str], shapes: Shapes) -> Promise:
    arrays = (placeholder(shape, dtype) for shape, dtype in shapes)
    return Promise(target, dict(zip(names, arrays, strict=False)))


def call_with(
    method: Callable[..., Any], arguments: Mapping[str, Any], omit: Collection[str] = ()
) -> Any:
    rest = {key: value for key, value in arguments.items() if key not in omit}
    return method(rest.pop("data"), **rest)
