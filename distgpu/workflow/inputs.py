"""What a step reads: stored arrays, saved models, and the results of earlier steps."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import read_result
from distgpu.loading import load
from distgpu.neighbors.results import RowArrays
from distgpu.runtime.dataset import Dataset, open
from distgpu.runtime.inputs import as_input
from distgpu.workflow.checks import quote, require_known
from distgpu.workflow.places import read_place
from distgpu.workflow.promised import PromisedRows


class Promise(NamedTuple):
    """What is known of a step's result before the step has run."""

    target: Location
    arrays: Mapping[str, np.ndarray]
    """Zeros of each array's shape and type."""
    model: Any = None
    """A model of such zeros, if the step fits one."""


@dataclass(frozen=True)
class Input:
    stand_in: Any
    """For checks and plans: the array or model, or until that exists one that is shaped like it."""

    def open(self, results: Mapping[str, Any]) -> Any:
        """The real one, given the results of the steps that have run."""
        return self.stand_in


@dataclass(frozen=True)
class Stored(Input):
    location: Location


@dataclass(frozen=True)
class Export(Input):
    """A file that a step writes beside its result. The stand-in is its `Location`."""


@dataclass(frozen=True)
class EarlierArray(Input):
    result: Location
    name: str

    def open(self, results: Mapping[str, Any]) -> Dataset:
        saved = read_result(self.result.url, storage_options=self.result.options)
        return Dataset(saved.source(self.name))


@dataclass(frozen=True)
class EarlierModel(Input):
    step: str

    def open(self, results: Mapping[str, Any]) -> Any:
        """Not the saved copy, which another run on the same output may have replaced."""
        return results[self.step]


def stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v.stand_in if isinstance(v, Input) else v for key, v in arguments.items()}


def opened(arguments: Mapping[str, Any], results: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v.open(results) if isinstance(v, Input) else v for key, v in arguments.items()}


@dataclass(frozen=True)
class Scope:
    """What a step can refer to: files from a folder, and the steps before it."""

    folder: Path
    earlier: Mapping[str, Promise]

    def array(self, value: object, ndim: int) -> Input:
        if reference := self._reference(value):
            step, name = reference
            target, arrays, _ = self.earlier[step]
            if not arrays:
                raise ValueError(f"step {step} has no array for other steps to read.")
            if not name:
                choices = ", ".join(f"{value}.{array}" for array in arrays)
                raise ValueError(f"name one of that step's arrays: {choices}.")
            require_known("array", name, arrays)
            if arrays[name].ndim != ndim:
                raise ValueError(f"{value} has {arrays[name].ndim} dimension(s), not {ndim}.")
            return EarlierArray(Dataset(PromisedRows(target, name, arrays[name])), target, name)
        location, options = read_place(value, self.folder, inspect.signature(open).parameters)
        dataset = open(location.url, storage_options=location.options, **options)
        as_input(dataset, str(location), ndim)
        return Stored(dataset, location)

    def model(self, value: object) -> Input:
        if reference := self._reference(value):
            step, name = reference
            if name or self.earlier[step].model is None:
                raise ValueError(f"{quote(value)} is not a model. Name a step that fits one.")
            return EarlierModel(self.earlier[step].model, step)
        location, _ = read_place(value, self.folder)
        model = load(location.url, storage_options=location.options)
        if isinstance(model, RowArrays):
            raise ValueError(f"{location} is not a model, but the result of {model.saved_kind}.")
        return Stored(model, location)

    def _reference(self, value: object) -> tuple[str, str] | None:
        if not (isinstance(value, str) and value.startswith("$")):
            return None
        if "/" in value:
            raise ValueError("$ starts a step's name. Environment variables are not expanded.")
        step, _, array = value[1:].partition(".")
        require_known("earlier step", step, self.earlier)
        return step, array
