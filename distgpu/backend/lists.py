"""A graph's neighbour lists while it is built, and what a local join needs of them."""

from types import ModuleType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from distgpu.backend.selection import Neighbours

Array: TypeAlias = Any
"""As in the protocol, which imports this file."""

EMPTY = np.iinfo(np.int64).max - 1
"""The entry that ends a list which is not yet full. Its cost is infinite."""
MEMBERS = 64
"""So many rows meet in one local join."""
PROPOSAL_BYTES = 128
"""The most that a proposed pair takes, until it has been merged."""


class Lists(NamedTuple):
    """Best first, and of equal ones the lower id."""

    costs: Array
    entries: Array
    """Twice the neighbour's id, and 1 more while it is new: while no join has had it."""

    @classmethod
    def empty(cls, xp: ModuleType, shape: tuple[int, int], dtype: np.dtype) -> Self:
        return cls(xp.full(shape, np.inf, dtype), xp.full(shape, EMPTY, np.int64))

    def neighbours(self, xp: ModuleType) -> Neighbours:
        """A short list ends in -1."""
        return Neighbours(self.costs, xp.where(self.entries == EMPTY, -1, self.entries >> 1))


class Standing(NamedTuple):
    """For each of some rows: its id, its neighbours' ids, and the cost of the last of those."""

    ids: Array
    known: Array
    worst: Array
