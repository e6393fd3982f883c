"""Lists of neighbours that are spread over the workers. All the workers make these calls together.

A neighbour always comes with the same cost, so offers can be merged in any order.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.lists import EMPTY, Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.backend.selection import Neighbours
from distgpu.runtime.peers import Peers
from distgpu.runtime.table import Table

Best = TypeVar("Best", bound=Any)
"""A named tuple of arrays, with a row for each query."""


class ShelvedLists:
    """A list for each row of a table, in the form of `Lists`. None is written yet."""

    def __init__(self, table: Table, length: int) -> None:
        self.backend, self.shelves, self.length = table.backend, table.shelves, length
        self.costs = self.shelves.new((length,), table.precision.dtype)
        self.entries = self.shelves.new((length,), np.int64)

    def clear(self, own: range | Array) -> None:
        for shelf, value in (self.costs, np.inf), (self.entries, EMPTY):
            shelf.write(own, self.backend.xp.full((1, 1), value, shelf.array.dtype))

    def read(self, own: range | Array) -> Neighbours:
        return Lists(self.costs.read(own), self.entries.read(own)).neighbours(self.backend.xp)

    def offer(self, rows: Array, offers: Neighbours) -> None:
        """Merge neighbours into the lists of these rows, wherever those are. -1 is nobody."""
        for own, *arrived in self.shelves.exchange(self.costs, rows, *offers):
            self.merge(own, Neighbours(*arrived))

    def merge(self, own: Array, offers: Neighbours) -> None:
        """The same for some of this worker's own rows."""
        if len(own):
            with self.shelves.editing(own, self.costs, self.entries) as (places, lists):
                self.backend.merge_lists(Lists(*lists), places, offers)


def pair_costs(
    backend: Backend, metric: Metric, x: Rows, x_ids: Array, y: Rows, y_ids: Array
) -> Array:
    """Between row `x_ids[i]` of `x` and row `y_ids[i]` of `y`: distances, or negated products."""
    if not len(x_ids):
        return backend.xp.empty(0, x.precision.dtype)
    distances = backend.pair_distances(x, y, y_ids, metric, x_ids)
    return backend.xp.fmin(-distances, np.inf) if metric.product else distances


def with_few_members(xp: ModuleType, lists: Array, most: int) -> Iterator[tuple[Array, Array]]:
    """Runs of lists that name at most so many rows: those rows, and each entry's place in them."""
    step = max(1, most // 8)
    while len(some := lists[:step]):
        ids = xp.unique(some[some >= 0])
        if len(ids) > most and step > 1:
            step //= 2
            continue
        yield ids, xp.where(some < 0, -1, xp.searchsorted(ids, some)).astype(np.int32)
        lists, step = lists[step:], step * (2 if 2 * len(ids) < most else 1)


def best_of_workers(
    backend: Backend, peers: Peers, own: Best, merge: Callable[[Best, Best], Best]
) -> Best:
    """Merge what each worker has found, in row order and on its device. It ends on the host."""

    def moved(move: Callable[[Array], Array], best: Best) -> Best:
        return best._make(map(move, best))

    def combine(first: Best, second: Best) -> Best:
        return moved(to_host, merge(moved(backend.asarray, first), moved(backend.asarray, second)))

    return peers.fold(lambda: moved(to_host, own), combine)
