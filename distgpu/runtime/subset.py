"""Some of a job's rows as a table of their own. Each stays where it is, and none is copied."""

from collections.abc import Callable
from copy import copy
from itertools import accumulate
from typing import Any

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.runtime.shelves import Shelf, Shelves
from distgpu.runtime.table import Table

CHOOSING_BYTES = 32


class Subset:
    """Its members are numbered from 0, in the order of their rows. A worker may have none."""

    def __init__(self, table: Table, rows: Shelf, is_member: Callable[[range], Array]) -> None:
        batches = list(filter(None, table.shelves.batches(CHOOSING_BYTES)))
        counts = table.peers.share(sum(int(is_member(own).sum()) for own in batches))
        self.shelves, self.count = _Uneven(table.shelves, counts), sum(counts)
        self.table = copy(table)
        self.table.shelves, self.table.n_rows = self.shelves, self.count
        self.numbers = self.shelves.new((), np.int64)
        """Each member's row in the job."""
        filled = self.shelves.own.start
        for own in batches:
            chosen = table.backend.xp.flatnonzero(is_member(own)) + own.start
            self.numbers.write(range(filled, filled := filled + len(chosen)), chosen)
        self.rows = _Picked(rows, self.numbers)


class _Uneven(Shelves):
    def __init__(self, whole: Shelves, counts: list[int]) -> None:
        vars(self).update(vars(whole))
        self.edges = np.array(list(accumulate(counts, initial=0)))
        self.own = range(*self.edges[self._peers.rank :][:2])

    def new(self, row_shape: tuple[int, ...], dtype: Any, each: int = 1) -> Shelf:
        if self.own:
            return super().new(row_shape, dtype, each)
        nothing = self._backend.xp.empty((0, *row_shape), dtype)
        return Shelf(self._backend, self.edges * each, self._peers.rank, nothing)


class _Picked(Shelf):
    """Reads some rows of another shelf, by their places in `numbers`."""

    def __init__(self, whole: Shelf, numbers: Shelf) -> None:
        vars(self).update(vars(whole), edges=numbers.edges, own=numbers.own)
        self._whole, self._numbers = whole, numbers

    def _places(self, rows: range | Array) -> Any:
        return self._whole._places(self._numbers.read(rows))
