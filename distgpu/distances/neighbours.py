"""Each query's k best among some rows, in tiles that fit a given room."""

from functools import partial, reduce
from typing import NamedTuple

from distgpu.backend.metrics import EUCLIDEAN, Metric, Terms
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, Rows, pulse
from distgpu.backend.selection import LEAST_BYTES, Neighbours
from distgpu.distances.copies import find_copies

TILE_QUERIES = 512
"""A tile of a matrix has room for so many queries, since one with fewer is slower to fill."""


class Search(NamedTuple):
    """Both sides are given as their metric views them. `room` never changes a result."""

    measure: Metric | Terms
    k: int
    precision: Precision
    room: int

    def best(self, backend: Backend, queries: Array, rows: Array, first_id: int = 0) -> Neighbours:
        metric = self.measure if isinstance(self.measure, Metric) else EUCLIDEAN
        x = backend.prepare(queries, metric, self.precision)
        length = backend.tile_length(rows.shape[1], self.precision, self.room)
        if isinstance(self.measure, Terms):
            length = min(length, max(1, self._entries // min(len(queries), TILE_QUERIES)))

        def in_tile(start: int) -> Neighbours:
            y = backend.prepare(rows[start : start + length], metric, self.precision)
            find = self._screened if isinstance(self.measure, Metric) else self._summed
            costs, ids = find(backend, x, y, min(self.k, len(y.values)))
            return Neighbours(costs, ids + first if (first := first_id + start) else ids)

        return reduce(partial(self.merge, backend), map(in_tile, range(0, len(rows), length)))

    def merge(self, backend: Backend, best: Neighbours, later: Neighbours) -> Neighbours:
        """With neighbours whose ids are all higher. Fewer than k are all kept."""
        xp = backend.xp
        costs, ids = (xp.concatenate(pair, axis=1) for pair in zip(best, later, strict=True))
        costs, columns = backend.least(costs, min(self.k, ids.shape[1]))
        return Neighbours(costs, xp.take_along_axis(ids, columns, 1))

    @property
    def _entries(self) -> int:
        return self.room // 2 // (self.precision.dtype.itemsize + LEAST_BYTES)

    def _screened(self, backend: Backend, x: Rows, y: Rows, k: int) -> Neighbours:
        """What crowds a query is most often copies of one row, and only k of those can count."""
        assert isinstance(self.measure, Metric)
        xp, top_k = backend.xp, partial(backend.top_k, k=k, metric=self.measure, room=self.room)
        best = top_k(x, y, gives_up=True)
        if len(crowded := best.crowded()):
            x, kept = x.take(crowded), xp.flatnonzero(find_copies(backend, y).earlier < k)
            distinct, places = xp.unique(find_copies(backend, x).originals, return_inverse=True)
            y = y if len(kept) == len(y.values) else y.take(kept)
            costs, ids = top_k(x.take(distinct), y, gives_up=False).take(places)
            best.put(crowded, Neighbours(costs, kept[ids]))
        return best

    def _summed(self, backend: Backend, x: Rows, y: Rows, k: int) -> Neighbours:
        assert isinstance(self.measure, Terms)
        step, parts = max(1, self._entries // len(y.values)), []
        for start in range(0, len(x.values), step):
            pulse.get()()
            costs = backend.sum_terms(x.take(slice(start, start + step)), y, self.measure)
            parts.append(backend.least(costs, k))
        return Neighbours.stacked(backend.xp, parts)
