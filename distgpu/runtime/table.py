"""What an algorithm sees of its rows, wherever they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from distgpu.backend.protocol import Array, Backend
from distgpu.runtime.inputs import load
from distgpu.runtime.shard import Job, Shard

T = TypeVar("T")

Handle: TypeAlias = Any
"""A value that stays on its device. A function that is passed one receives the value."""

Combine: TypeAlias = Callable[[Backend, Sequence[Any]], Any]


class Table(ABC):
    """Rows cut into shards. Functions must be pure: lost work is done again.

    How the rows are cut depends on the cluster, so a fold must combine to the same bits however
    they are cut: by integer sums, maxima or concatenation.
    """

    def __init__(self, job: Job, shape: tuple[int, ...], weighted: bool) -> None:
        self.job, self.weighted = job, weighted
        self.n_rows, self.width = shape

    def __enter__(self) -> "Table":
        return self

    @abstractmethod
    def __exit__(self, *error: object) -> None:
        """Free the shards. Results of `map` stay, and can still be rebuilt."""

    @abstractmethod
    def fold(self, function: Callable[..., Any], combine: Combine, *args: Any) -> Handle:
        """Call `function(shard, *args)` on each shard, and combine the results in row order."""

    @abstractmethod
    def map(
        self, function: Callable[..., Sequence[Array]], dtypes: Sequence[DTypeLike], *args: Any
    ) -> tuple[Any, ...]:
        """Join the per-row vectors from `function(shard, *args)`, in the input's own form."""

    @abstractmethod
    def apply(self, function: Callable[..., Any], *args: Any) -> Handle:
        """Call `function(backend, *args)` on one device."""

    @abstractmethod
    def fetch(self, function: Callable[[Any], T], handle: Handle) -> T:
        """Bring `function(value)` to the caller, who may have no GPU."""

    @abstractmethod
    def drive(self, algorithm: Callable[..., T], *args: Any) -> T:
        """Call `algorithm(table, *args)` beside the rows if one worker has them all."""

    def put(self, array: Array) -> Handle:
        return self.apply(_put, array)

    def take(self, ids: np.ndarray) -> Handle:
        """The rows with these ascending numbers, as the metric sees them."""
        return self.fold(_take, concatenate, ids)


def _put(backend: Backend, array: Array) -> Array:
    return load(array, backend)


def _take(shard: Shard, ids: np.ndarray) -> Array:
    own = ids[(ids >= shard.start) & (ids < shard.start + len(shard))] - shard.start
    return shard.rows.take(shard.backend.asarray(own)).dense()


def concatenate(backend: Backend, parts: Sequence[Array]) -> Array:
    return backend.xp.concatenate(parts)


def add(backend: Backend, parts: Sequence[Any]) -> Any:
    return sum(parts[1:], start=parts[0])


def maximum(backend: Backend, parts: Sequence[float]) -> float:
    return max(parts)


class LocalTable(Table):
    """One shard in this process, whose handles are plain values."""

    def __init__(self, shard: Shard, present: Callable[[Array], Any] = lambda array: array) -> None:
        super().__init__(shard.job, shard.rows.values.shape, shard.weights is not None)
        self._shard, self._present = shard, present

    def __exit__(self, *error: object) -> None:
        del self._shard

    def fold(self, function: Callable[..., Any], combine: Combine, *args: Any) -> Handle:
        return self._shard.run(function, *args)

    def map(
        self, function: Callable[..., Sequence[Array]], dtypes: Sequence[DTypeLike], *args: Any
    ) -> tuple[Any, ...]:
        return tuple(map(self._present, self._shard.run(function, *args)))

    def apply(self, function: Callable[..., Any], *args: Any) -> Handle:
        return function(self._shard.backend, *args)

    def fetch(self, function: Callable[[Any], T], handle: Handle) -> T:
        return function(handle)

    def drive(self, algorithm: Callable[..., T], *args: Any) -> T:
        return algorithm(self, *args)
