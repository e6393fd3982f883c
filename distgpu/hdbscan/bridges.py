"""Search exactly for the lightest edges between components. All the workers call it together.

With the rows sorted by component, those of the earlier components come before some limit. So a
search with limits, and another in the reverse order, meet all the rows of the other components.
"""

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.density import Edges
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.hdbscan.reachability import Reachability
from distgpu.neighbors.book import SEARCH_BYTES, Book
from distgpu.neighbors.costs import rates_of
from distgpu.runtime.shelves import runs

FIRST_NEIGHBOURS, GROWTH = 2, 8
"""How many a row asks for at first, and the factor if their core distances leave it in doubt."""
STEP_SECONDS, LEAST_STEP_ROWS = 30, 1 << 14
"""Snapshots are taken between steps. A step's size can settle ties, so no cluster changes it."""


class Bridges:
    def __init__(self, book: Book, reachability: Reachability, room: int) -> None:
        self._book, self._reachability, self._room = book, reachability, room
        self._xp, table = book.backend.xp, book.table
        row_seconds = rates_of(book.backend).pair(table.width) * table.n_rows
        self._step_rows = max(LEAST_STEP_ROWS, int(STEP_SECONDS / row_seconds))

    def find(self, rows: Array, components: Array) -> tuple[Array, Edges]:
        """A `Finder`."""
        xp, order = self._xp, self._xp.argsort(components, kind="stable")
        rows = rows[xp.argsort(components[rows], kind="stable")[: self._step_rows]]
        starts, stops = (
            xp.searchsorted(components[order], components[rows], side) for side in ("left", "right")
        )
        before = self._lightest(rows, order, starts)
        after = self._lightest(rows[::-1].copy(), order[::-1].copy(), len(order) - stops[::-1])
        is_before = before.weights <= after.weights[::-1]
        pairs = zip(before, after, strict=True)
        return rows, Edges(*(xp.where(is_before, one, other[::-1]) for one, other in pairs))

    def _lightest(self, rows: Array, order: Array, limits: Array) -> Edges:
        """Each row's lightest edge to the rows of `order` that come before its limit."""
        xp, k = self._xp, FIRST_NEIGHBOURS
        cores = self._reachability.cores
        edges = Edges(rows.astype(np.int32), xp.full(len(rows), np.inf, cores.dtype))
        unsure = xp.flatnonzero(limits > 0)
        while len(unsure):
            ends, weights, is_sure = self._shared_out(rows[unsure], order, limits[unsure], k)
            edges.ends[unsure], edges.weights[unsure] = ends, weights
            unsure, k = unsure[~is_sure], min(k * GROWTH, len(order))
        return edges

    def _shared_out(self, rows: Array, order: Array, limits: Array, k: int) -> list[Array]:
        """Each worker takes a part of each batch, and all get the results. The limits rise."""
        book, peers = self._book, self._book.table.peers
        parts: list[list[Array]] = []
        for batch in runs(range(len(rows)), self._fitting(k) * peers.size):
            own = peers.ranges(len(batch))[peers.rank]
            asking, reach = (array[batch.start : batch.stop][own] for array in (rows, limits))
            lists = self._nearest(asking, order[: int(limits[batch.stop - 1])], reach, k)
            found = self._best_of(asking, lists, reach <= k) if lists else []
            parts += peers.share(list(map(to_host, found))) if peers.size > 1 else [found]
        columns = zip(*filter(None, parts), strict=True)
        return [self._xp.concatenate(list(map(book.backend.asarray, own))) for own in columns]

    def _nearest(self, rows: Array, met: Array, limits: Array, k: int) -> Neighbours | None:
        """None for a worker with no rows, which must still answer the others."""
        book, backend, best = self._book, self._book.backend, None
        search = book.search(k)._replace(room=min(SEARCH_BYTES, self._room // 3))
        (queries,) = book.shelves.take(rows, book.rows)
        for run in runs(range(len(met)), self._fitting(0)):
            wanted = met[run.start : run.stop] if len(rows) else rows
            (others,) = book.shelves.take(wanted, book.rows)
            if len(rows):
                found = search.best(backend, queries, others, run.start, limits - run.start)
                best = search.merge(backend, best, found) if best else found
        return best and Neighbours(best.costs, met[best.ids])

    def _fitting(self, k: int) -> int:
        """How many rows a side of a search may have, with `k` neighbours for each."""
        return max(1, int(self._room / self._book.batch_bytes(k) / 2))

    def _best_of(self, rows: Array, lists: Neighbours, has_met_all: Array) -> list[Array]:
        """Each list's lightest edge, and whether none beyond the list can be lighter."""
        xp, cores = self._xp, self._reachability.cores[rows]
        weights = self._reachability.weights(cores, lists)
        chosen = xp.arange(len(rows)), weights.argmin(axis=1)
        ends, weights = lists.ids[chosen], weights[chosen]
        is_sure = has_met_all | (weights <= self._reachability.floors(cores, lists))
        return [xp.where(weights < np.inf, ends, rows).astype(np.int32), weights, is_sure]
