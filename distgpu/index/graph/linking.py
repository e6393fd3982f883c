"""Turn the candidates of one level into links.

Each member keeps the candidates that lead in a new direction, and each of those links back to it.
A row that then has too many is pruned again, and one with too few is filled up with its nearest.

Under inner product one long row hides nearly all the others, so there all candidates link back,
and a row has the best of those.
"""

import numpy as np

from distgpu.backend.lists import EMPTY, Lists
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.index.graph.candidates import Candidates
from distgpu.index.graph.space import ENTRY_BYTES, Space, listed
from distgpu.runtime.shelves import Shelf


class Ties:
    """For each row, the nearest of those that it keeps or is kept by. Called together."""

    def __init__(self, space: Space, candidates: Candidates, n_old: int = 0) -> None:
        """The first `n_old` rows have links already, and may be among the candidates."""
        self._space, self._candidates, self._n_old = space, candidates, n_old
        self._length, xp = 2 * space.degree, space.xp
        self._costs = space.shelves.new((self._length,), space.table.precision.dtype)
        self._entries = space.shelves.new((self._length,), np.int64)
        for own in candidates.subset.shelves.batches(ENTRY_BYTES * self._length):
            self._clear(candidates.subset.numbers.read(own))
        for own in self._old_batches():
            self._clear(own)
        for _, rows, near in candidates.batches():
            kept = space.pruned(near)
            self._offer(rows, kept)
            kept = near if space.metric.product else kept
            places, columns = xp.nonzero(kept.ids >= 0)
            back = Neighbours(kept.costs[places, columns][:, None], rows[places][:, None])
            self._offer(kept.ids[places, columns], back)

    def links_of(self, rows: Array, near: Neighbours) -> Array:
        """For a batch of the candidates."""
        space, tied = self._space, self._read(rows)
        first = space.xp.full((len(rows), space.degree), -1)
        crowded = space.xp.flatnonzero(tied.ids[:, space.degree] >= 0)
        first[crowded] = space.pruned(tied.take(crowded)).ids
        return joined(space, first, tied.ids, near.ids)

    def relink_old(self, links: Shelf) -> None:
        """An old row that a new one keeps is pruned again, with the links that it has."""
        space, xp = self._space, self._space.xp
        for own in self._old_batches():
            rows = xp.flatnonzero(self._entries.read(own)[:, 0] != EMPTY) + own.start
            offered, old = self._read(rows).ids, links.read(rows).astype(np.int64)
            self._merge(rows, space.measured(rows, old))
            tied = self._read(rows)
            rest = (tied.ids,) if space.metric.product else (offered, old)
            links.write(rows, joined(space, space.pruned(tied).ids, *rest))

    def _old_batches(self) -> list[range]:
        batches = self._space.shelves.batches(2 * ENTRY_BYTES * self._length) if self._n_old else ()
        return [own[: max(self._n_old - own.start, 0)] for own in batches]

    def _clear(self, rows: range | Array) -> None:
        for shelf, value in (self._costs, np.inf), (self._entries, EMPTY):
            shelf.write(rows, self._space.xp.full((1, 1), value, shelf.array.dtype))

    def _read(self, rows: Array) -> Neighbours:
        return listed(self._space.xp, self._costs.read(rows), self._entries.read(rows))

    def _offer(self, rows: Array, offers: Neighbours) -> None:
        for own, *arrived in self._space.shelves.exchange(self._costs, rows, *offers):
            self._merge(own, Neighbours(*arrived))

    def _merge(self, rows: Array, offers: Neighbours) -> None:
        if len(rows):
            with self._space.shelves.editing(rows, self._costs, self._entries) as (places, lists):
                self._space.backend.merge_lists(Lists(*lists), places, offers)


def joined(space: Space, *lists: Array) -> Array:
    """Links from the first of these lists, and from the next ones while there is room."""
    ids = space.xp.concatenate(lists, axis=1, dtype=np.int32, casting="same_kind")
    return space.backend.first_distinct(ids, space.degree)
