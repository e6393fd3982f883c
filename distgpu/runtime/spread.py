"""Arrays that stay on the workers' devices, each with a run of the rows.

All the workers make these calls together.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add, or_
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, pulse
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table


class Spread:
    """A numbering of any rows. A worker may have none."""

    def __init__(self, table: Table, count: int) -> None:
        self.table, self.backend, self.peers = table, table.backend, table.peers
        self._edges = np.array(list(accumulate(table.peers.share(count), initial=0)))
        self.own = range(*self._edges[table.peers.rank :][:2])
        self.total = int(self._edges[-1])

    def numbers(self) -> Array:
        return self.backend.xp.arange(self.own.start, self.own.stop)

    def places(self, rows: range) -> slice:
        """Where a run of this worker's rows is in its arrays."""
        return slice(rows.start - self.own.start, rows.stop - self.own.start)

    def shelf(self, array: Array) -> Shelf:
        return Shelf(self.backend, self._edges, self.peers.rank, array)

    def take(self, rows: range | Array, array: Array) -> Array:
        """Any rows of an array that is spread like this."""
        return self.table.shelves.take(rows, self.shelf(array))[0]

    def look_up(self, rows: Array, array: Array) -> Array:
        """The same for rows that may repeat so often that their owner would be swamped."""
        if self.peers.size == 1 or not len(rows):
            return self.take(rows, array)
        distinct, places = self.backend.xp.unique(rows, return_inverse=True)
        return self.take(distinct, array)[places]

    def send(self, rows: Array, *fields: Array) -> Iterator[Sequence[Array]]:
        """The records that are sent to this worker's rows, in parts, with their places there."""
        for arrived, *rest in self.table.shelves.exchange(self.shelf(rows), rows, *fields):
            yield arrived - self.own.start if self.own.start else arrived, *rest

    def arrivals(self, rows: Array) -> int:
        """How many records `send` would bring this worker."""
        xp, ends = self.backend.xp, self._edges[1:].tolist()
        before = to_host(xp.stack([(rows < end).sum() for end in ends]))
        return sum(self.peers.exchange(np.diff(before, prepend=0).tolist()))

    def any(self, flags: Array) -> bool:
        return self.peers.fold(lambda: bool(flags.any()), or_)

    def count(self, chosen: Array) -> int:
        return self.peers.fold(lambda: int(chosen.sum()), add)


class _Branch(NamedTuple):
    """The sum over some tiles, which are a power of two and start at a multiple of it."""

    first: int
    tiles: int
    total: Array


class Tiles(Spread):
    """The job's own rows, in runs of its `row_step`, which are the same on any cluster.

    So what is computed tile by tile has the same shapes, and with them the same bits.
    """

    def __init__(self, table: Table, count: int | None = None) -> None:
        """A job on one device may ask for another number of rows."""
        assert table.work.shelving
        super().__init__(table, count or len(table.shelves.own))
        self.step = table.work.shelving.row_step

    def __iter__(self) -> Iterator[slice]:
        for start in range(0, len(self.own), self.step):
            pulse.get()()
            yield slice(start, min(start + self.step, len(self.own)))

    def sum(self, function: Callable[[slice], Array]) -> np.ndarray:
        """Floats from each tile, added in a tree that no worker's share changes."""

        def own() -> list[_Branch]:
            branches: list[_Branch] = []
            for number, tile in enumerate(self, self.own.start // self.step):
                branches = _joined(branches, [_Branch(number, 1, function(tile))])
            return [branch._replace(total=to_host(branch.total)) for branch in branches]

        return reduce(add, (branch.total for branch in self.peers.fold(own, _joined)))


def _joined(earlier: list[_Branch], later: list[_Branch]) -> list[_Branch]:
    branches = list(earlier)
    for branch in later:
        while branches and branches[-1].tiles == branch.tiles and branch.first & branch.tiles:
            twin = branches.pop()
            branch = _Branch(twin.first, 2 * twin.tiles, twin.total + branch.total)
        branches.append(branch)
    return branches
