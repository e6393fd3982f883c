"""What a step reads: stored arrays, saved models, and the results of earlier steps."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import SavedResult
from distgpu.formats.stamps import stamp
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


class Earlier(NamedTuple):
    """A checked step, as later ones see it."""

    promise: Promise
    arguments: Mapping[str, Any]
    rows: Mapping[str, "Input"]
    """For each per-row array, the input that its rows first came from."""


class Made(NamedTuple):
    """A step's own result, and not that of another run which has replaced it since."""

    result: Any
    saved: SavedResult


Results = Mapping[str, Made]


@dataclass(frozen=True)
class Input:
    stand_in: Any
    """For checks and plans: the array or model, or until that exists one that is shaped like it."""
    described: Any
    """As in `run.json`, with no credentials."""

    def open(self, results: Results) -> Any:
        """The real one, given the results of the steps that have run."""
        return self.stand_in

    def parts(self) -> Iterator["Input"]:
        """The files and the earlier results that it is read from."""
        yield self

    @property
    def origin(self) -> "Input":
        """The input that its rows first came from."""
        return self

    def is_same_rows(self, other: "Input") -> bool:
        return self.described == other.described


@dataclass(frozen=True)
class Stored(Input):
    location: Location
    stamp: str | None
    """From before it was opened, so that any later change shows."""

    def is_same_rows(self, other: Input) -> bool:
        """Two columns of a table have the same rows."""
        return isinstance(other, Stored) and self.location.url == other.location.url


@dataclass(frozen=True)
class Export(Input):
    """A file that a step writes beside its result. The stand-in is its `Location`."""


@dataclass(frozen=True)
class FromStep(Input):
    step: str


@dataclass(frozen=True)
class EarlierArray(FromStep):
    name: str
    rows: Input | None

    def open(self, results: Results) -> Dataset:
        return Dataset(results[self.step].saved.source(self.name))

    @property
    def origin(self) -> Input:
        return self.rows or self


@dataclass(frozen=True)
class EarlierModel(FromStep):
    arguments: Mapping[str, Any]

    def open(self, results: Results) -> Any:
        return results[self.step].result


@dataclass(frozen=True)
class Several(Input):
    inputs: Sequence[Input]

    @classmethod
    def of(cls, inputs: Sequence[Input]) -> "Several":
        return cls([one.stand_in for one in inputs], [one.described for one in inputs], inputs)

    def open(self, results: Results) -> list[Any]:
        return [one.open(results) for one in self.inputs]

    def parts(self) -> Iterator[Input]:
        for one in self.inputs:
            yield from one.parts()


def stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return _each(arguments, lambda given: given.stand_in)


def described(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return _each(arguments, lambda given: given.described)


def opened(arguments: Mapping[str, Any], results: Results) -> dict[str, Any]:
    return _each(arguments, lambda given: given.open(results))


def _each(arguments: Mapping[str, Any], form: Callable[[Input], Any]) -> dict[str, Any]:
    return {key: form(v) if isinstance(v, Input) else v for key, v in arguments.items()}


def saved_arrays(saved: SavedResult, names: Sequence[str]) -> Any:
    """One Dask array, or a tuple of several."""
    arrays = tuple(Dataset(saved.source(name)).to_dask() for name in names)
    return arrays if len(arrays) > 1 else arrays[0]


@dataclass(frozen=True)
class Scope:
    """What a step can refer to: files from a folder, and the steps before it."""

    folder: Path
    earlier: dict[str, Earlier] = field(default_factory=dict)
    _stamps: list[tuple[Location, str | None]] = field(default_factory=list)

    def array(self, value: Any, ndim: int) -> Input:
        if reference := self._reference(value):
            return self._earlier_array(*reference, ndim)
        location, options = read_place(value, self.folder, inspect.signature(open).parameters)
        before = self._stamp(location)
        dataset = open(location.url, storage_options=location.options, **options)
        as_input(dataset, str(location), ndim)
        text = {"path": str(location), **options} if options else str(location)
        return Stored(dataset, text, location, before)

    def model(self, value: Any) -> Input:
        if reference := self._reference(value):
            step, name = reference
            promise, arguments, _ = self.earlier[step]
            if name or promise.model is None:
                raise ValueError(f"{quote(value)} is not a model. Name a step that fits one.")
            return EarlierModel(promise.model, value, step, arguments)
        location, _ = read_place(value, self.folder)
        before = self._stamp(location)
        model = load(location.url, storage_options=location.options)
        if isinstance(model, RowArrays):
            raise ValueError(f"{location} is not a model, but the result of {model.saved_kind}.")
        return Stored(model, str(location), location, before)

    def _earlier_array(self, step: str, name: str, ndim: int) -> Input:
        (target, arrays, _), _, rows = self.earlier[step]
        if not arrays:
            raise ValueError(f"step {step} has no array for other steps to read.")
        if not name:
            choices = ", ".join(f"${step}.{array}" for array in arrays)
            raise ValueError(f"name one of that step's arrays: {choices}.")
        require_known("array", name, arrays)
        text = f"${step}.{name}"
        if arrays[name].ndim != ndim:
            raise ValueError(f"{text} has {arrays[name].ndim} dimension(s), not {ndim}.")
        stand_in = Dataset(PromisedRows(target, name, arrays[name]))
        return EarlierArray(stand_in, text, step, name, rows.get(name))

    def _stamp(self, location: Location) -> str | None:
        """Once for all the steps, since it lists every file."""
        for known, found in self._stamps:
            if known == location:
                return found
        self._stamps.append((location, found := stamp(location)))
        return found

    def _reference(self, value: object) -> tuple[str, str] | None:
        if not (isinstance(value, str) and value.startswith("$")):
            return None
        if "/" in value:
            raise ValueError("$ starts a step's name. Environment variables are not expanded.")
        step, _, array = value[1:].partition(".")
        require_known("earlier step", step, self.earlier)
        return step, array
