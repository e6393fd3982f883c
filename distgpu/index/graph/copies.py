"""Keep copies of a row out of the build, and then hang them on it in a chain.

As candidates they would crowd out all others, and leave their row with no link that leads away.
"""

from itertools import count
from operator import add, or_

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.index.graph.linking import joined
from distgpu.index.graph.space import ENTRY_BYTES, Space
from distgpu.runtime.chance import hashed
from distgpu.runtime.shelves import Shelf

HASHING_COPIES = 10
"""How many copies of a row hashing it takes."""
ROW_BYTES = 128
"""What the other steps take for each row."""


class Copies:
    """Rows count as equal if their 64-bit hashes are. All the workers call it together."""

    def __init__(self, space: Space) -> None:
        self._space, self._shelves, self._xp = space, space.shelves, space.xp
        self._batches = list(space.shelves.batches(ROW_BYTES))
        self.originals = space.shelves.new((), np.int32)
        """For each row, the first that equals it."""
        self._find_originals(self._hashes())
        repeats = (int((~self.is_original(own)).sum()) for own in self._batches)
        self.count: int = space.table.peers.fold(lambda: sum(repeats), add)

    def is_original(self, own: range) -> Array:
        return self.originals.read(own) == self._xp.arange(own.start, own.stop)

    def attach(self, links: Shelf) -> None:
        """Link each row to its next copy, and lend each copy the links of a neighbour.

        A beam that is full of copies then still looks around them, two links deep.
        """
        if not self.count:
            return
        space, xp, following = self._space, self._xp, self._chains()
        batches = list(self._shelves.batches(2 * ENTRY_BYTES * space.degree))
        for own in batches:
            rows = self._copies_in(own)
            originals = self.originals.read(rows)
            (near,) = self._shelves.take(originals, links)
            columns = (hashed(rows.astype(np.uint64), np.uint64(0)) >> 32) % space.degree
            lenders = near[xp.arange(len(rows)), columns.astype(np.int64)]
            lenders = self._shelves.take(xp.where(lenders < 0, originals, lenders), self.originals)
            (lent,) = self._shelves.take(*lenders, links)
            lent = xp.where(lent == rows[:, None], -1, lent)
            links.write(rows, joined(space, following.read(rows)[:, None], lent))
        for own in batches:
            rows = xp.flatnonzero(self.is_original(own) & (following.read(own) >= 0)) + own.start
            links.write(rows, joined(space, following.read(rows)[:, None], links.read(rows)))

    def _copies_in(self, own: range) -> Array:
        return self._xp.flatnonzero(~self.is_original(own)) + own.start

    def _hashes(self) -> Shelf:
        """A hash of each row, as the metric sees it."""
        space, hashes = self._space, self._shelves.new((), np.uint64)
        row_bytes = space.table.width * space.table.precision.dtype.itemsize
        salts = np.random.default_rng(0).integers(1 << 63, size=row_bytes // 4, dtype=np.uint64)
        for own in filter(None, self._shelves.batches(HASHING_COPIES * row_bytes + ROW_BYTES)):
            words = space.prepared(space.rows.read(own)).dense().view(np.uint32)
            hashes.write(own, hashed(words, space.backend.asarray(salts)).sum(axis=1))
        return hashes

    def _find_originals(self, hashes: Shelf) -> None:
        """Rows bid for a slot by their hash, and the first wins. Its unequals try another slot."""
        shelves, xp, n_rows = self._shelves, self._xp, self._space.table.n_rows
        winners = shelves.new((), np.int32)
        self.originals.array[...] = -1

        def bids(own: range, turn: int) -> tuple[Array, Array]:
            rows = xp.flatnonzero(self.originals.read(own) < 0) + own.start
            return rows, (hashed(hashes.read(rows), np.uint64(turn)) >> 1).view(np.int64) % n_rows

        for turn in count():
            winners.array[...], goes_on = n_rows, False
            for own in self._batches:
                rows, slots = bids(own, turn)
                for wanted, bidders in shelves.exchange(winners, slots, rows.astype(np.int32)):
                    with shelves.editing(wanted, winners) as (places, (lowest,)):
                        xp.minimum.at(lowest, places, bidders)
            for own in self._batches:
                rows, slots = bids(own, turn)
                (firsts,) = shelves.take(slots, winners)
                is_equal = shelves.take(firsts, hashes)[0] == hashes.read(rows)
                self.originals.write(rows, xp.where(is_equal, firsts, -1))
                goes_on |= not is_equal.all()
            if not self._space.table.peers.fold(lambda: goes_on, or_):  # noqa: B023
                return

    def _chains(self) -> Shelf:
        """For each row, its next copy or -1. From the last batch back, each goes to the front."""
        shelves, xp, peers = self._shelves, self._xp, self._space.table.peers
        following = shelves.new((), np.int32)
        following.array[...] = -1
        for rank in reversed(range(peers.size)):
            for own in reversed(self._batches):
                rows = self._copies_in(own if rank == peers.rank else own[:0])
                pairs = xp.sort(self.originals.read(rows).astype(np.int64) << 32 | rows)
                originals, rows = pairs >> 32, pairs & 0xFFFFFFFF
                is_first = xp.ones(len(rows), bool)
                is_first[1:] = originals[1:] != originals[:-1]
                (later,) = shelves.take(originals, following)
                later[:-1] = xp.where(is_first[1:], later[:-1], rows[1:])
                following.write(rows, later)
                shelves.put(originals[is_first], (following, rows[is_first].astype(np.int32)))
        return following
