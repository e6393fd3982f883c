"""Each query's k best among some rows, in tiles that fit a given room."""

import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN, Metric, Terms
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, Rows, pulse
from distgpu.backend.selection import LEAST_BYTES, Neighbours
from distgpu.distances.copies import without_copies
from distgpu.distances.views import require_summable

TILE_QUERIES = 512
"""A tile of a matrix has room for so many queries, since one with fewer is slower to fill."""
LONG_ON_GPU, LONG_ON_CPU = 1 << 17, 1 << 11
"""If both sides are this long, looking for copies first costs little beside the search."""


class Search(NamedTuple):
    """Both sides are given as their metric views them. `room` never changes a result."""

    measure: Metric | Terms
    k: int
    precision: Precision
    room: int

    def best(
        self,
        backend: Backend,
        queries: Array,
        rows: Array,
        first_id: int = 0,
        limits: Array | None = None,
    ) -> Neighbours:
        """With `limits`, each query meets so many of the first rows. Any others cost infinity."""
        metric = self.measure if isinstance(self.measure, Metric) else EUCLIDEAN
        x = backend.prepare(queries, metric, self.precision)
        length = backend.tile_length(rows.shape[1], self.precision, self.room)
        if isinstance(self.measure, Terms):
            require_summable(backend, queries, rows)
            length = min(length, max(1, self._entries // min(len(queries), TILE_QUERIES)))

        def in_tile(start: int) -> Neighbours:
            y = backend.prepare(rows[start : start + length], metric, self.precision)
            k = min(self.k, len(y.values))
            own = None if limits is None else limits - start
            if isinstance(self.measure, Terms):
                costs, ids = self._summed(backend, x, y, k, own)
            elif own is None:
                costs, ids = self._screened(backend, x, y, k, None)
            else:
                costs, ids = self._screened(backend, x, y, k, own.clip(k, len(y.values)))
                costs = backend.xp.where(ids < own[:, None], costs, math.inf)
                if k > 1:
                    costs, columns = backend.least(costs, k)
                    ids = backend.xp.take_along_axis(ids, columns, 1)
            return Neighbours(costs, ids + first if (first := first_id + start) else ids)

        return reduce(partial(self.merge, backend), map(in_tile, range(0, len(rows), length)))

    def merge(self, backend: Backend, best: Neighbours, later: Neighbours) -> Neighbours:
        return merged(backend, self.k, best, later)

    @property
    def _entries(self) -> int:
        return self.room // 2 // (self.precision.dtype.itemsize + LEAST_BYTES)

    def _screened(
        self, backend: Backend, x: Rows, y: Rows, k: int, limits: Array | None
    ) -> Neighbours:
        """What crowds a query is most often copies of one row, and only k of those can count."""
        assert isinstance(self.measure, Metric)
        top_k = partial(backend.top_k, k=k, metric=self.measure, room=self.room)

        def again(x: Rows, y: Rows, limits: Array | None) -> Neighbours:
            return top_k(x, y, gives_up=False, limits=limits)[0]

        def search(x: Rows, y: Rows, limits: Array | None) -> Neighbours:
            best, crowded = top_k(x, y, gives_up=True, limits=limits)
            if len(crowded):
                own = None if limits is None else limits[crowded]
                best.put(crowded, without_copies(backend, again, x.take(crowded), y, k, own))
            return best

        if min(len(x.values), len(y.values)) < (LONG_ON_CPU if backend.xp is np else LONG_ON_GPU):
            return search(x, y, limits)
        return without_copies(backend, search, x, y, k, limits)

    def _summed(
        self, backend: Backend, x: Rows, y: Rows, k: int, limits: Array | None
    ) -> Neighbours:
        assert isinstance(self.measure, Terms)
        step, parts = max(1, self._entries // len(y.values)), []
        for start in range(0, len(x.values), step):
            pulse.get()()
            costs = backend.sum_terms(x.take(slice(start, start + step)), y, self.measure)
            if limits is not None:
                is_past = backend.xp.arange(len(y.values)) >= limits[start : start + step, None]
                backend.xp.copyto(costs, math.inf, where=is_past)
            parts.append(backend.least(costs, k))
        return Neighbours.stacked(backend.xp, parts)


def merged(
    backend: Backend, k: int, best: Neighbours, later: Neighbours, any_order: bool = False
) -> Neighbours:
    """With neighbours whose ids are all higher, unless `any_order`. Fewer than k are all kept."""
    xp = backend.xp
    costs, ids = (xp.concatenate(pair, axis=1) for pair in zip(best, later, strict=True))
    if any_order:
        by_id = xp.argsort(ids, axis=1)
        costs, ids = xp.take_along_axis(costs, by_id, 1), xp.take_along_axis(ids, by_id, 1)
    costs, columns = backend.least(costs, min(k, ids.shape[1]))
    return Neighbours(costs, xp.take_along_axis(ids, columns, 1))


def without_own(xp: Array, found: Neighbours, rows: Array) -> Neighbours:
    """One neighbour fewer: the row itself, or the last if others came before it."""
    is_past = xp.cumsum(found.ids == rows[:, None], axis=1)[:, :-1] > 0
    return Neighbours(*(xp.where(is_past, array[:, 1:], array[:, :-1]) for array in found))


def is_product(measure: Metric | Terms) -> bool:
    return isinstance(measure, Metric) and measure.product


def as_results(measure: Metric | Terms, best: Neighbours) -> tuple[Array, Array]:
    """Subtracting gives every zero one sign, which negating would not."""
    return 0 - best.costs if is_product(measure) else best.costs, best.ids
