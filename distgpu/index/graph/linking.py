"""Turn the candidates of one level into links.

Each member keeps the candidates that lead in a new direction, and each of those links back to it.
A row that then has too many is pruned again, and one with too few is filled up with its nearest.

Under inner product one long row hides nearly all the others, so there all candidates link back,
and a row has the best of those.
"""

import numpy as np

from distgpu.backend.lists import EMPTY
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.index.graph.candidates import Candidates
from distgpu.index.graph.space import ENTRY_BYTES, Space
from distgpu.neighbors.lists import ShelvedLists
from distgpu.runtime.shelves import Shelf


class Linker:
    """For each row, the nearest of those that it keeps or is kept by. Called together."""

    def __init__(self, space: Space, candidates: Candidates, n_old: int = 0) -> None:
        """The first `n_old` rows have links already, and may be among the candidates."""
        self._space, self._n_old = space, n_old
        self._mutual = mutual = ShelvedLists(space.table, 2 * space.degree)
        for own in candidates.subset.shelves.batches(ENTRY_BYTES * mutual.length):
            mutual.clear(candidates.subset.numbers.read(own))
        for own in self._old_batches():
            mutual.clear(own)
        for _, rows, near in candidates.batches():
            kept = space.pruned(near)
            mutual.offer(rows, kept)
            kept = near if space.metric.product else kept
            places, columns = space.xp.nonzero(kept.ids >= 0)
            back = Neighbours(kept.costs[places, columns][:, None], rows[places][:, None])
            mutual.offer(kept.ids[places, columns], back)

    def links_of(self, rows: Array, near: Neighbours) -> Array:
        """The links of a batch of the candidates' rows."""
        space, mutual = self._space, self._mutual.read(rows)
        first = space.xp.full((len(rows), space.degree), -1)
        crowded = space.xp.flatnonzero(mutual.ids[:, space.degree] >= 0)
        first[crowded] = space.pruned(mutual.take(crowded)).ids
        return joined(space, first, mutual.ids, near.ids)

    def relink_old(self, links: Shelf) -> None:
        """An old row that a new one keeps is pruned again, with the links that it has."""
        space, xp, mutual = self._space, self._space.xp, self._mutual
        for own in self._old_batches():
            rows = xp.flatnonzero(mutual.entries.read(own)[:, 0] != EMPTY) + own.start
            offered, old = mutual.read(rows).ids, links.read(rows).astype(np.int64)
            mutual.merge(rows, space.measured(rows, old))
            both = mutual.read(rows)
            rest = (both.ids,) if space.metric.product else (offered, old)
            links.write(rows, joined(space, space.pruned(both).ids, *rest))

    def _old_batches(self) -> list[range]:
        row_bytes = 2 * ENTRY_BYTES * self._mutual.length
        batches = self._space.shelves.batches(row_bytes) if self._n_old else ()
        return [own[: max(self._n_old - own.start, 0)] for own in batches]


def joined(space: Space, *lists: Array) -> Array:
    """Links from the first of these lists, and from the next ones while there is room."""
    ids = space.xp.concatenate(lists, axis=1, dtype=np.int32, casting="same_kind")
    return space.backend.first_distinct(ids, space.degree)
