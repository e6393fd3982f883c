"""Walk a graph whose rows and links may be on other workers, on the host or on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import add

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.lists import Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, Rows, pulse
from distgpu.backend.selection import Neighbours
from distgpu.index.graph.layers import FOLD, Layers, Summit
from distgpu.index.graph.space import ENTRY_BYTES
from distgpu.neighbors.book import searching_bytes
from distgpu.neighbors.lists import pair_costs
from distgpu.runtime.peers import Peers
from distgpu.runtime.shelves import Shelf, runs


def walking_bytes(width: int, size: int, degree: int, beam: int, is_whole: bool) -> int:
    """What one query takes."""
    rows = 1 if is_whole else 1 + degree
    return rows * searching_bytes(width, size, 1) + ENTRY_BYTES * beam


@dataclass(frozen=True)
class Walker:
    """All the workers call it together, with the same queries, and get the same results.

    Each measures the rows that it owns, so only links and costs travel.
    """

    backend: Backend
    peers: Peers
    metric: Metric
    precision: Precision
    rows: Shelf
    layers: Layers
    summit: Summit
    whole: Rows | None
    """All the rows as the metric sees them, if this device has those and the links."""
    room: int

    def batches(self, count: int, beam: int) -> Iterator[range]:
        """Cut `count` queries into runs that can walk at once."""
        shape = self.rows.array.shape[1], self.precision.dtype.itemsize
        each = walking_bytes(*shape, self.layers.links.array.shape[1], beam, bool(self.whole))
        return runs(range(count), max(1, self.room // each))

    def walk(self, queries: Array, width: int, probes: int) -> Neighbours:
        """As `Backend.beam_search`. A short list ends in -1."""
        backend, x = self.backend, self.backend.prepare(queries, self.metric, self.precision)
        if self.whole:
            links = self.layers.as_links(self.summit)
            beams = backend.beam_search(x, self.whole, links, width, probes, self.metric)
            return beams.neighbours(backend.xp)
        starts = backend.xp.full((len(queries), 1), self.summit.entry)
        for level in range(self.summit.top, 0, -1):
            starts = self._on_level(x, starts, level, 1, 1).ids
        return self._on_level(x, starts, 0, width, probes)

    def looked_up(self, shelf: Shelf, rows: Array) -> Array:
        if self.peers.size == 1:
            return shelf.read(rows)
        out = self.backend.xp.zeros((len(rows), *shelf.array.shape[1:]), shelf.array.dtype)
        return self._from_owners(out, rows, lambda own: shelf.read(rows[own]))

    def _on_level(self, x: Rows, starts: Array, level: int, width: int, probes: int) -> Neighbours:
        """All the queries take their turns in step. An entry is new until it has had its own."""
        xp, shape = self.backend.xp, (len(starts), width)
        beams = Lists.empty(xp, shape, self.precision.dtype)
        asking, offered = xp.arange(len(starts)), starts
        while len(asking):
            pulse.get()()
            offers = Neighbours(self._costs(x, asking, offered), offered)
            self.backend.merge_lists(beams, asking, offers)
            is_waiting = beams.entries[:, :probes] & 1
            if len(asking := xp.flatnonzero(is_waiting.any(axis=1))):
                turns = asking, is_waiting[asking].argmax(axis=1)
                beams.entries[turns] -= 1
                offered = self._links_of(beams.entries[turns] >> 1, level).astype(np.int64)
        return beams.neighbours(xp)

    def _links_of(self, rows: Array, level: int) -> Array:
        links, upper, _, places = self.layers
        if not level:
            return self.looked_up(links, rows)
        cells = self.layers.cells_of(self.backend, self.looked_up(places, rows), level)
        return self.looked_up(upper, cells).reshape(-1, FOLD * upper.array.shape[1])

    def _costs(self, x: Rows, asking: Array, offered: Array) -> Array:
        backend, rows = self.backend, offered.ravel()

        def measure(own: Array) -> Array:
            distinct, places = backend.xp.unique(rows[own], return_inverse=True)
            y = backend.prepare(self.rows.read(distinct), self.metric, self.precision)
            return pair_costs(backend, self.metric, x, asking[own // offered.shape[1]], y, places)

        costs = backend.xp.zeros(len(rows), self.precision.dtype)
        return self._from_owners(costs, rows, measure).reshape(offered.shape)

    def _from_owners(self, zeros: Array, rows: Array, answer: Callable[[Array], Array]) -> Array:
        """Each worker answers for the positions of its own rows. Adding zeros changes no value."""
        own = self.rows.own
        if len(places := self.backend.xp.flatnonzero((rows >= own.start) & (rows < own.stop))):
            zeros[places] = answer(places)
        if self.peers.size == 1:
            return zeros
        return self.backend.asarray(self.peers.fold(lambda: to_host(zeros), add))
