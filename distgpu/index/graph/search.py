"""Answer queries, perhaps among some allowed ids alone."""

import math
from collections.abc import Iterator
from operator import add

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.distances.neighbours import Search, merged
from distgpu.index.contents import NOBODY, Found, SearchOptions
from distgpu.index.graph.walking import Walker, walking_bytes
from distgpu.index.ids import is_among
from distgpu.neighbors.book import searching_bytes
from distgpu.neighbors.lists import best_of_workers
from distgpu.runtime.peers import cached_together
from distgpu.runtime.shelves import Shelf, runs

WIDEST_FILTERED = 1024
"""Rather than widen a beam beyond this, all the allowed rows are searched exactly."""
ALLOWING_BYTES, FOUND_BYTES = 64, 48
"""For each row while its id is looked for among the allowed, and for each result."""


def search_bytes(
    count: int, width: int, size: int, degree: int, options: SearchOptions, is_whole: bool
) -> tuple[int, int]:
    """What a search for so many queries holds throughout, and the most that one of them adds."""
    held = count * (width * size + FOUND_BYTES * options.k)
    beam = max(options.k, options.n_probes if options.allow is None else WIDEST_FILTERED)
    each = walking_bytes(width, size, degree, beam, is_whole)
    return held + (0 if options.allow is None else options.allow.nbytes), each


class Searcher:
    """One search. All the workers call it with the same queries, and get the same results."""

    def __init__(self, walker: Walker, ids: Shelf | None, options: SearchOptions) -> None:
        self._walker, self._ids, self._wish, self._xp = walker, ids, options, walker.backend.xp
        self._allow = None if options.allow is None else walker.backend.asarray(options.allow)
        self._n_rows = int(walker.rows.edges[-1])

    def __call__(self, queries: Array) -> Found:
        walker, parts = self._walker, []
        for some in walker.batches(len(queries), max(self._probes, self._wish.k)):
            batch = walker.backend.asarray(queries[some.start : some.stop])
            parts.append(self._walked(batch) if self._allow is None else self._filtered(batch))
        costs, rows = Neighbours.stacked(self._xp, parts)
        return Found(costs, rows, self._ids_of(rows))

    @cached_together
    def _n_allowed(self) -> int:
        return self._walker.peers.fold(lambda: sum(map(len, self._allowed_rows())), add)

    @cached_together
    def _probes(self) -> int:
        """The beam, widened to hold as many allowed rows. 0 if an exact search is better."""
        k, probes = self._wish.k, self._wish.n_probes
        if self._allow is None:
            return probes
        wider = math.ceil(max(probes, k) * self._n_rows / max(self._n_allowed, 1))
        measured = wider * self._walker.layers.links.array.shape[1]
        return wider if wider <= WIDEST_FILTERED and measured < self._n_allowed else 0

    def _walked(self, queries: Array) -> Neighbours:
        k, probes = self._wish.k, self._probes
        found = self._walker.walk(queries, max(k, probes), probes)
        return Neighbours(*(array[:, :k].copy() for array in found))

    def _filtered(self, queries: Array) -> Neighbours:
        """A query whose beam has too few allowed rows is answered exactly."""
        if not self._probes:
            return self._exact(queries)
        costs, rows = self._walker.walk(queries, self._probes, self._probes)
        is_allowed = (rows >= 0) & is_among(self._xp, self._ids_of(rows), self._allow)
        best = self._best(Neighbours(costs, self._xp.where(is_allowed, rows, -1)))
        if len(short := self._xp.flatnonzero(best.ids[:, -1] < 0)):
            best.put(short, self._exact(queries[short]))
        return best

    def _exact(self, queries: Array) -> Neighbours:
        walker, backend, k = self._walker, self._walker.backend, self._wish.k
        search = Search(walker.metric, k, walker.precision, walker.room // 2)
        row_bytes = searching_bytes(queries.shape[1], walker.precision.dtype.itemsize, 0)
        best = Neighbours.empty(self._xp, len(queries), k, walker.precision.dtype)
        best.costs[...], best.ids[...] = np.inf, -1
        for allowed in self._allowed_rows():
            for run in runs(range(len(allowed)), max(1, walker.room // 2 // row_bytes)):
                rows = allowed[run.start : run.stop]
                costs, places = search.best(backend, queries, walker.rows.read(rows))
                best = self._best(best, Neighbours(costs, rows[places]))
        if walker.peers.size == 1:
            return best
        whole = best_of_workers(backend, walker.peers, best, self._best)
        return Neighbours(*(backend.asarray(array).copy() for array in whole))

    def _best(self, *parts: Neighbours) -> Neighbours:
        """The k best of lists in which -1 may stand anywhere."""
        xp, backend = self._xp, self._walker.backend
        costs, rows = (xp.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
        listed = Neighbours(xp.where(rows < 0, np.inf, costs), xp.where(rows < 0, NOBODY, rows))
        none = Neighbours(costs[:, :0], rows[:, :0])
        costs, rows = merged(backend, self._wish.k, listed, none, any_order=True)
        return Neighbours(costs, xp.where(rows == NOBODY, -1, rows))

    def _allowed_rows(self) -> Iterator[Array]:
        """This worker's allowed rows, in runs."""
        for own in runs(self._walker.rows.own, max(1, self._walker.room // ALLOWING_BYTES)):
            rows = self._xp.arange(own.start, own.stop)
            yield rows[is_among(self._xp, self._ids.read(own) if self._ids else rows, self._allow)]

    def _ids_of(self, rows: Array) -> Array:
        if self._ids is None:
            return rows
        ids = self._walker.looked_up(self._ids, rows.clip(0).ravel())
        return self._xp.where(rows < 0, -1, ids.reshape(rows.shape))
