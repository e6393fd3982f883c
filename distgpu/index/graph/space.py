"""A job's rows under their metric, for measuring lists of them wherever they are."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distgpu.backend.footprint import Searching
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.book import searching_bytes
from distgpu.neighbors.lists import pair_costs, with_few_members
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table

ENTRY_BYTES = 96
"""What `Shelves.batches` is to count for each entry that is pruned, sent or merged."""


def prepared_bytes(backend: Backend, searching: Searching) -> int:
    """What `prepare` adds to each row."""
    units = 2 * searching.precision.dtype.itemsize * searching.metric.unit_rows
    return backend.footprint(searching._replace(method="within room")).prepared + units


class _Group(NamedTuple):
    """Some lists, with the rows that they name on this device."""

    part: slice
    rows: Rows
    places: Array
    """The lists, as positions in `rows`."""
    numbers: Array | None
    """Each of those rows' number in the job, unless they are all there."""


class Space:
    """Measures and prunes lists of rows, in a third of the room. The workers call it together."""

    def __init__(self, table: Table, rows: Shelf, metric: Metric, degree: int) -> None:
        self.table, self.rows, self.metric, self.degree = table, rows, metric, degree
        self.backend, self.shelves, self.xp = table.backend, table.shelves, table.backend.xp

    def whole(self) -> Rows | None:
        """All the rows as the metric sees them, if they are on this device and there is room."""
        table, values = self.table, self.rows.array
        searching = Searching(table.width, values.dtype, self.metric, table.precision, 1)
        fits = table.n_rows * prepared_bytes(self.backend, searching) <= self.shelves.room // 3
        return self.prepared(values) if fits and self.shelves.holds_all(self.rows) else None

    def prepared(self, values: Array) -> Rows:
        return self.backend.prepare(values, self.metric, self.table.precision)

    def pruned(self, candidates: Neighbours) -> Neighbours:
        """Of each row's candidates, those that are nearer to it than to any better one it keeps."""
        kept = Neighbours.empty(self.xp, len(candidates.ids), self.degree, candidates.costs.dtype)
        for part, rows, places, numbers in self._groups(candidates.ids):
            some = Neighbours(candidates.costs[part], places)
            costs, ids = self.backend.prune(rows, some, self.degree, self.metric)
            ids = ids if numbers is None else self.xp.where(ids < 0, -1, numbers[ids])
            kept.put(part, Neighbours(costs, ids))
        return kept

    def measured(self, own: Array, ids: Array) -> Neighbours:
        """Each row's list with its costs, in the same order."""
        xp, costs = self.xp, self.xp.empty(ids.shape, self.table.precision.dtype)
        for part, rows, places, _ in self._groups(xp.concatenate([own[:, None], ids], axis=1)):
            sides = xp.repeat(places[:, 0], ids.shape[1]), places[:, 1:].clip(0).ravel()
            found = pair_costs(self.backend, self.metric, rows, sides[0], rows, sides[1])
            costs[part] = found.reshape(len(places), -1)
        return Neighbours(costs, ids)

    def _groups(self, ids: Array) -> Iterator[_Group]:
        if self.table.peers.size == 1 and not len(ids):
            return
        if whole := self.whole():
            yield _Group(slice(None), whole, ids, None)
            return
        row_bytes = searching_bytes(self.table.width, self.table.precision.dtype.itemsize, 0)
        groups, done = with_few_members(self.xp, ids, self.shelves.room // 3 // row_bytes), 0
        for numbers, places in self.shelves.in_step(groups, (ids.ravel()[:0], ids[:0])):
            (values,) = self.shelves.take(numbers, self.rows)
            if len(places):
                part = slice(done, done := done + len(places))
                if not len(numbers):  # lists of nobody still index these
                    numbers = self.xp.full(1, -1)
                yield _Group(part, self.prepared(values), places.astype(np.int64), numbers)
