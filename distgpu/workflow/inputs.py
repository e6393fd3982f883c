"""What a step reads: stored arrays, saved models, and the results of earlier steps."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distgpu.formats.location import Location
from distgpu.formats.saved import read_result
from distgpu.loading import load
from distgpu.runtime.dataset import Dataset, open
from distgpu.runtime.inputs import as_input
from distgpu.workflow.checks import quote, require_known
from distgpu.workflow.places import read_place


class Promise(NamedTuple):
    """What is known of a step's result before the step has run."""

    target: Location
    arrays: Mapping[str, int]
    """Each array's number of dimensions."""
    model_type: type | None
    width: int | None


@dataclass(frozen=True)
class StoredArray:
    location: Location
    dataset: Dataset

    @property
    def width(self) -> int:
        return self.dataset.shape[-1]

    def open(self) -> Dataset:
        return self.dataset


@dataclass(frozen=True)
class EarlierArray:
    result: Location
    name: str
    width: int | None

    def open(self) -> Dataset:
        return saved_array(self.result, self.name)


@dataclass(frozen=True)
class Model:
    location: Location
    model_type: type
    width: int | None
    from_earlier_step: bool

    def open(self) -> Any:
        return load(self.location.url, storage_options=self.location.options)


Input = StoredArray | EarlierArray | Model


def saved_array(result: Location, name: str) -> Dataset:
    return Dataset(read_result(result.url, storage_options=result.options).source(name))


@dataclass(frozen=True)
class Scope:
    """What a step can refer to: files from a folder, and the steps before it."""

    folder: Path
    earlier: Mapping[str, Promise]

    def array(self, value: object, ndim: int) -> StoredArray | EarlierArray:
        if reference := self._reference(value):
            step, name = reference
            if not name:
                choices = ", ".join(f"{value}.{array}" for array in step.arrays)
                raise ValueError(f"name one of that step's arrays: {choices}.")
            require_known("array", name, step.arrays)
            if step.arrays[name] != ndim:
                raise ValueError(f"{value} has {step.arrays[name]} dimension(s), not {ndim}.")
            return EarlierArray(step.target, name, step.width)
        location, options = read_place(value, self.folder, inspect.signature(open).parameters)
        dataset = open(location.url, storage_options=location.options, **options)
        as_input(dataset, str(location), ndim)
        return StoredArray(location, dataset)

    def model(self, value: object) -> Model:
        if reference := self._reference(value):
            step, name = reference
            if name or step.model_type is None:
                raise ValueError(f"{quote(value)} is not a model. Name a step that fits one.")
            return Model(step.target, step.model_type, step.width, from_earlier_step=True)
        location, _ = read_place(value, self.folder)
        model = load(location.url, storage_options=location.options)
        return Model(location, type(model), model.n_features_in_, from_earlier_step=False)

    def _reference(self, value: object) -> tuple[Promise, str] | None:
        if not (isinstance(value, str) and value.startswith("$")):
            return None
        if "/" in value:
            raise ValueError("$ starts a step's name. Environment variables are not expanded.")
        step, _, array = value[1:].partition(".")
        require_known("earlier step", step, self.earlier)
        return self.earlier[step], array
