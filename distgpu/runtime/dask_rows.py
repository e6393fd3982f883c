"""A Dask array as a source of rows, whose chunks a worker computes or fetches as it needs them."""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.core import istask
from dask.optimization import cull
from dask.utils import format_bytes, key_split

from distgpu.backend.arrays import pieces_of, to_host
from distgpu.backend.select import resolve_backend
from distgpu.formats.source import Source, row_bytes
from distgpu.runtime.dataset import Dataset, Reading
from distgpu.runtime.inputs import Input, is_dask, require_chunk_shape, stored_type
from distgpu.runtime.memory import NoRoomError, spare_size
from distgpu.runtime.room import host_room
from distgpu.runtime.settings import backend_setting, memory_limit

MOST_SHARERS = 4
"""If more bands than this need one task, the cluster computes the array instead of each reader."""

fetch: ContextVar[Callable[[Any], Any]] = ContextVar("fetch")
"""Brings a chunk that the cluster holds, by its key."""


class _Band(NamedTuple):
    """The chunks that lie side by side in some rows."""

    start: int
    stop: int
    keys: list[Any]
    graph: dict[Any, Any] | None
    """All that computing them takes. None if the cluster holds them."""

    @property
    def is_data(self) -> bool:
        return self.graph is not None and not any(map(istask, self.graph.values()))


class _Bands:
    path = None

    def __init__(
        self, name: str, like: Any, widths: list[tuple[int, ...]], bands: list[_Band], margin: int
    ) -> None:
        are_ids = len(like.shape) == 1 and like.dtype.kind in "iuO"  # which a float would round
        self.shape, self.dtype = like.shape, like.dtype if are_ids else stored_type(like.dtype)
        self._name, self._widths, self._bands = name, widths, bands
        self.margin = margin
        self._row_bytes = row_bytes(self.shape, self.dtype)
        computed = (band.stop - band.start for band in bands if not band.is_data)
        # A chunk, and the one that it is usually made from.
        self.overhead = 2 * max(computed, default=0) * self._row_bytes

    def __repr__(self) -> str:
        return f"the Dask array {self._name}"

    def narrowed(self, start: int, stop: int) -> "_Bands":
        return _Bands(self._name, self, self._widths, self._touched(start, stop), self.margin)

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        pieces = []
        for band in self._touched(start, stop):
            ends = max(start, band.start), min(stop, band.stop)
            pieces += pieces_of(*ends, self._row_bytes) if band.is_data else [ends]
        return pieces

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        for band in self._touched(start, stop):
            chunks = (
                map(fetch.get(), band.keys)
                if band.graph is None
                else dask.get(band.graph, band.keys)
            )
            first, end, column = max(start, band.start), min(stop, band.stop), 0
            rows = out[first - start : end - start].reshape(end - first, -1)
            for chunk, width in zip(chunks, self._widths, strict=True):
                require_chunk_shape(self._name, chunk, (band.stop - band.start, *width))
                if np.ma.is_masked(chunk):
                    raise ValueError(
                        f"{self._name} has masked values. Fill them in or leave those rows out."
                    )
                values = to_host(chunk[first - band.start : end - band.start])
                rows[:, column : column + math.prod(width)] = values.reshape(end - first, -1)
                column += math.prod(width)

    def locate(self, row: int) -> str:
        return ""

    def _touched(self, start: int, stop: int) -> list[_Band]:
        first = bisect.bisect_right(self._bands, start, key=lambda band: band.stop)
        return self._bands[
            first : bisect.bisect_left(self._bands, stop, key=lambda band: band.start)
        ]


class DaskRows(Dataset):
    """A slice carries only its own part of the graph."""

    _source: _Bands

    def reading(self) -> Reading:
        return super().reading()._replace(margin=self._source.margin)


def as_source(given: Input, client: Any) -> tuple[Input, Any]:
    """An input that a worker can read by itself, and any Dask array that must be held for that.

    Chunks that depend on one another, or on what the cluster holds, are left to Dask to compute.
    """
    if not is_dask(array := given.data):
        return given, None
    held, bands = None, _separate_bands(array)
    if bands is None and client:
        held = client.persist(array)
        bands = _bands(held, lambda keys: None)
    elif bands is None:
        bands = _separate_bands(_computed(given))
    assert bands is not None
    return given._replace(data=DaskRows(_source_of(array, given.name, bands))), held


def lone_source(array: Any, name: str) -> Source | None:
    """A source that needs no cluster, or None if the array's chunks depend on one another."""
    return None if (bands := _separate_bands(array)) is None else _source_of(array, name, bands)


def _source_of(array: Any, name: str, bands: list[_Band]) -> _Bands:
    widths: Any = [()] if array.ndim == 1 else [(width,) for width in array.chunks[1]]
    return _Bands(name, array, widths, bands, 2 * _largest_chunk(array))


def _largest_chunk(array: Any) -> int:
    """The bytes of the largest chunk anywhere in its graph, which a worker may have to hold."""
    steps = (layer.collection_annotations or {} for layer in array.dask.layers.values())
    sizes = (math.prod(s["chunksize"]) * s["dtype"].itemsize for s in steps if "chunksize" in s)
    return max((int(size) for size in sizes if not math.isnan(size)), default=0)


def _bands(array: Any, graph_of: Callable[[list[Any]], dict[Any, Any] | None]) -> list[_Band]:
    stops, bands = accumulate(array.chunks[0]), []
    for size, stop, keys in zip(array.chunks[0], stops, array.__dask_keys__(), strict=True):
        if size:
            keys = keys if isinstance(keys, list) else [keys]
            bands.append(_Band(stop - size, stop, keys, graph_of(keys)))
    return bands


class _EntangledError(Exception):
    pass


def _separate_bands(array: Any) -> list[_Band] | None:
    from distributed import futures_of

    if futures_of(array) or any(layer.annotations for layer in array.dask.layers.values()):
        return None
    (array,) = dask.optimize(array)
    graph, sharers = dict(array.dask), Counter[Any]()
    # A dataframe's shuffle needs the scheduler, or gives its rows in another order each time.
    if any("barrier" in key_split(key) for key in graph):
        return None

    def graph_of(keys: list[Any]) -> dict[Any, Any]:
        own = cull(graph, keys)[0]
        tasks = [key for key, value in own.items() if istask(value)]
        sharers.update(tasks)
        if any(sharers[key] > MOST_SHARERS for key in tasks):
            raise _EntangledError
        return own

    try:
        return _bands(array, graph_of)
    except _EntangledError:
        return None


def _computed(given: Input) -> Any:
    """Compute a whole array in this process, or refuse if it does not fit."""
    from distributed import futures_of

    limit = memory_limit() if resolve_backend(backend_setting()) == "cpu" else math.inf
    if given.data.nbytes > (room := min(host_room(), limit)):
        raise NoRoomError(
            f"{given.name} is a Dask array whose chunks depend on one another, so all its "
            f"{format_bytes(given.data.nbytes)} are computed at once, and only "
            f"{spare_size(room)} is free within distgpu.memory-limit. "
            "Write it to Zarr first, or use a cluster."
        )
    if futures_of(given.data):
        import dask.array as da

        return da.from_array(to_host(given.in_memory()), given.data.chunks, name=False)
    return given.data.persist(scheduler="threads")
