"""Each query's k best among some rows, in tiles that fit a given room."""

from functools import partial, reduce
from typing import NamedTuple

from distgpu.backend.metrics import EUCLIDEAN, Metric, Terms
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, Rows, pulse
from distgpu.backend.selection import PAIR_BYTES, Neighbours, kth_least

TILE_COPIES = 3
"""A tile of the rows is widened, scaled, and rounded for a screen."""


class Search(NamedTuple):
    """Both sides are given as their metric views them. `room` never changes a result."""

    measure: Metric | Terms
    k: int
    precision: Precision
    room: int

    def best(self, backend: Backend, queries: Array, rows: Array, first_id: int = 0) -> Neighbours:
        """Half of the room is for a tile of the rows, and half for searching it."""
        metric = self.measure if isinstance(self.measure, Metric) else EUCLIDEAN
        row_bytes = TILE_COPIES * rows.shape[1] * self.precision.dtype.itemsize + 2 * PAIR_BYTES
        x, length = (
            backend.prepare(queries, metric, self.precision),
            max(1, self.room // 2 // row_bytes),
        )

        def in_tile(start: int) -> Neighbours:
            y = backend.prepare(rows[start : start + length], metric, self.precision)
            costs, ids = self._top_k(backend, x, y, min(self.k, len(y.values)))
            return Neighbours(costs, ids + (first_id + start))

        return reduce(partial(self.merge, backend), map(in_tile, range(0, len(rows), length)))

    def merge(self, backend: Backend, best: Neighbours, later: Neighbours) -> Neighbours:
        return best.merged(backend.xp, later, self.k)

    def _top_k(self, backend: Backend, x: Rows, y: Rows, k: int) -> Neighbours:
        if isinstance(self.measure, Metric):
            return backend.top_k(x, y, k, self.measure, self.room // 2)
        xp, parts = backend.xp, []
        step = max(1, self.room // 2 // (PAIR_BYTES * len(y.values)))
        for start in range(0, len(x.values), step):
            pulse.get()()
            costs = backend.sum_terms(x.take(slice(start, start + step)), y, self.measure)
            i, j = xp.nonzero(~(costs > kth_least(xp, costs, k)))
            parts.append(Neighbours.among(xp, k, i, j, costs[i, j]))
        return Neighbours.stacked(xp, parts)
