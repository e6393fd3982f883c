"""Each query's best entries in the lists that it probes, by their exact costs as decoded.

Of equal ones, those in lower lists come first, and then the earlier rows. So the answer is the
same however the entries are cut into pieces.
"""

import math
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.inverted import Inverted
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Backend, pulse
from distgpu.backend.selection import Neighbours
from distgpu.distances.copies import find_copies
from distgpu.distances.neighbours import merged
from distgpu.index.contents import NOBODY, Found
from distgpu.index.ids import is_among
from distgpu.index.ivf.entries import Entries
from distgpu.index.ivf.quantizer import Coder, Probed

SPARE, GROWTH = 16, 8
"""How many more entries than k are measured at first, and how that grows if they are too few."""
SWOLLEN, LEAST_SWOLLEN = 2, 1024
"""In mean sizes and in entries: a list that balancing could not split, as of many equal rows."""
ROW_BITS = 40


class Hits(NamedTuple):
    """What was found in some pieces, in a form that merges."""

    costs: Array
    keys: Array
    """The list, and in the low bits the row."""
    ids: Array

    @classmethod
    def none(cls, backend: Backend, count: int, k: int, real: np.dtype) -> "Hits":
        fills = (np.inf, real), (NOBODY, np.int64), (-1, np.int64)
        return cls(*(backend.xp.full((count, k), *fill) for fill in fills))

    def found(self, backend: Backend) -> Found:
        rows = backend.xp.where(self.keys == NOBODY, -1, self.keys & (1 << ROW_BITS) - 1)
        return Found(self.costs, rows, self.ids)


def best_hits(backend: Backend, k: int, *parts: Hits) -> Hits:
    xp = backend.xp
    costs, keys, ids = (
        xp.concatenate(list(map(backend.asarray, own)), axis=1) for own in zip(*parts, strict=True)
    )
    order = xp.argsort(keys, axis=1)
    costs, columns = backend.least(xp.take_along_axis(costs, order, 1), k)
    columns = xp.take_along_axis(order, columns, 1)
    return Hits(costs, *(xp.take_along_axis(array, columns, 1) for array in (keys, ids)))


class Piece(NamedTuple):
    """One run of entries, or a part of one, on a device."""

    coder: Coder
    lists: Inverted
    entries: Entries

    @classmethod
    def of(cls, coder: Coder, entries: Entries) -> "Piece":
        (edges,), sizes = entries.edges(), entries.sizes[0, : len(coder.decoder.centres)]
        longest = np.sort(sizes)[::-1].cumsum()
        lists = Inverted(coder.decoder, entries.codes, coder.backend.asarray(edges), longest)
        return cls(coder, lists, entries)

    def allowing(self, ids: Array | None) -> "Piece":
        """With only the entries that have these rising ids."""
        if ids is None:
            return self
        allowed = is_among(self.coder.backend.xp, self.entries.ids, ids)
        return self._replace(lists=self.lists._replace(allowed=allowed))

    def found(self, probed: Probed, k: int, room: int) -> Found:
        return self._found(self._best(probed, k, room))

    def hits(self, probed: Probed, k: int, room: int) -> Hits:
        xp, best = self.coder.backend.xp, self._best(probed, k, room)
        costs, rows, ids = self._found(best)
        labels = xp.searchsorted(self.lists.edges, best.ids.ravel(), "right").reshape(ids.shape) - 1
        return Hits(costs, xp.where(rows < 0, NOBODY, labels << ROW_BITS | rows), ids)

    def _found(self, best: Neighbours) -> Found:
        xp, entries, is_nobody = self.coder.backend.xp, self.entries, best.ids < 0
        ids = xp.where(is_nobody, -1, entries.ids.take(best.ids))
        if entries.rows is entries.ids:
            return Found(best.costs, ids, ids)
        return Found(best.costs, xp.where(is_nobody, -1, entries.rows.take(best.ids)), ids)

    def _best(self, probed: Probed, k: int, room: int) -> Neighbours:
        """Its ids are positions among the entries."""
        best = self._scanned(probed, k, k + k // 4 + SPARE, room)
        backend, blanks = self.coder.backend, self.entries.sizes[0, len(self.lists.longest) :].sum()
        if not blanks:
            return best
        # An all-zero row is at 1 from every query.
        xp, allowed = backend.xp, self.lists.allowed
        places = xp.arange(self.entries.count - blanks, self.entries.count)
        places = (places if allowed is None else places[allowed[places]])[:k]
        places = xp.broadcast_to(places, (len(best.ids), len(places)))
        return merged(backend, k, best, Neighbours(xp.ones(places.shape, best.costs.dtype), places))

    def _scanned(self, probed: Probed, k: int, length: int, room: int) -> Neighbours:
        """Measure the `length` entries that bound lowest, and more wherever that proves nothing."""
        backend, (count, n_probes), parts = self.coder.backend, probed.lists.shape, []
        length = max(k, min(length, int(self.lists.longest[n_probes - 1]) + 1))
        step = max(1, room // self.lists.scanning_bytes(n_probes, length))
        step = math.ceil(count / math.ceil(count / step))  # equal batches
        for start in range(0, count, step):
            pulse.get()()
            own = probed if step == count else probed.take(slice(start, start + step))
            best, unproven = backend.scan_lists(self.lists, *own, k, length, self.coder.measure)
            if len(unproven):
                again = backend.asarray(unproven)
                rest = own.take(again)
                piece = self._without_copies(rest, k)
                best.put(again, piece._scanned(rest, k, length * GROWTH, room))
            parts.append(best)
        return Neighbours.stacked(backend.xp, parts)

    def _without_copies(self, probed: Probed, k: int) -> "Piece":
        """Equal entries tie, so none of them can be proven, and only the first k can count."""
        backend, lists, (sizes,) = self.coder.backend, self.lists, self.entries.sizes
        is_swollen = sizes > max(SWOLLEN * sizes.mean(), LEAST_SWOLLEN)
        if not is_swollen.any():
            return self
        xp, (edges,) = backend.xp, self.entries.edges()
        allowed = (
            xp.ones(self.entries.count, bool) if lists.allowed is None else lists.allowed.copy()
        )
        for label in np.intersect1d(np.flatnonzero(is_swollen), to_host(probed.lists)):
            own = xp.flatnonzero(allowed[edges[label] : edges[label + 1]]) + int(edges[label])
            if len(own) > k:
                rows = backend.prepare(lists.codes[own], EUCLIDEAN, lists.decoder.precision)
                allowed[own] = find_copies(backend, rows).earlier < k
        return self._replace(lists=lists._replace(allowed=allowed))
