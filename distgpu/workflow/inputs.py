"""What a step reads: stored arrays, saved models, and the results of earlier steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import SavedResult
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.saving import stored_rows


class Promise(NamedTuple):
    """What is known of a step's result before the step has run."""

    target: Location
    arrays: Mapping[str, np.ndarray]
    """Zeros of each array's shape and type."""
    model: Any = None
    """A model of such zeros, if the step fits one."""


class Earlier(NamedTuple):
    """A checked step, as later ones see it."""

    kind: str
    promise: Promise
    arguments: Mapping[str, Any]
    rows: Mapping[str, "Input"]
    """For each per-row array, the input that its rows first came from."""
    numbered: Mapping[str, "Input | None"]
    """For each array of row numbers, the rows that it numbers. None if they are ids already."""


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
    places: Sequence[Location]
    stamps: Sequence[str | None]
    """From before it was opened, so that any later change shows."""

    def is_same_rows(self, other: Input) -> bool:
        """Two columns of a table have the same rows."""
        is_there = isinstance(other, Stored) and self.places == other.places
        return is_there and len(self.stand_in) == len(other.stand_in)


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
        source = results[self.step].saved.source(self.name)
        return self.rows.open(results).beside(source) if self.rows else Dataset(source)

    @property
    def origin(self) -> Input:
        return self.rows or self


@dataclass(frozen=True)
class EarlierModel(FromStep):
    """Or a graph: what the step's call returned."""

    arguments: Mapping[str, Any]

    def open(self, results: Results) -> Any:
        return results[self.step].result


@dataclass(frozen=True)
class GivenGraph(Input):
    """An earlier step's graph or a saved one, in place of the rows that it links."""

    graph: Input
    rows: Input

    def open(self, results: Results) -> Any:
        return self.graph.open(results)

    def parts(self) -> Iterator[Input]:
        yield self.graph

    @property
    def origin(self) -> Input:
        return self.rows


@dataclass(frozen=True)
class Selection(Input):
    """Some rows of another input. Until a mask is read, it counts as keeping them all."""

    whole: Input
    rows: Input

    @classmethod
    def of(cls, stand_in: Dataset, whole: Input, rows: Input) -> "Selection":
        own = whole.described
        is_flat = isinstance(own, dict) and "rows" not in own
        return cls(
            stand_in, (own if is_flat else {"path": own}) | {"rows": rows.described}, whole, rows
        )

    def open(self, results: Results) -> Dataset:
        return self.whole.open(results)[self.rows.open(results)]

    def parts(self) -> Iterator[Input]:
        yield from self.whole.parts()
        yield from self.rows.parts()

    @property
    def origin(self) -> Input:
        return Selection.of(self.stand_in, self.whole.origin, self.rows)

    def is_same_rows(self, other: Input) -> bool:
        if not isinstance(other, Selection) or self.rows.described != other.rows.described:
            return False
        return self.whole.is_same_rows(other.whole)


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
    arrays = tuple(stored_rows(saved, name) for name in names)
    return arrays if len(arrays) > 1 else arrays[0]
