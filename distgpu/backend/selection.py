"""Each row's best few, on either backend."""

from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""As in the protocol, which imports this file."""

PAIR_BYTES = 96
"""The most that a search takes for each neighbour, or each candidate, that it holds."""
LEAST_BYTES = 16
"""The most that `Backend.least` takes for each entry, beside its result."""


class Neighbours(NamedTuple):
    """Best first, and of equal ones the lower id. A product's cost is its negative."""

    costs: Array
    ids: Array

    @classmethod
    def empty(cls, xp: ModuleType, count: int, k: int, dtype: np.dtype) -> "Neighbours":
        return cls(xp.empty((count, k), dtype), xp.empty((count, k), np.int64))

    @classmethod
    def stacked(cls, xp: ModuleType, parts: list["Neighbours"]) -> "Neighbours":
        return parts[0] if len(parts) == 1 else cls(*map(xp.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Array) -> "Neighbours":
        return Neighbours(self.costs[rows], self.ids[rows])

    def put(self, rows: Array, found: "Neighbours") -> None:
        self.costs[rows], self.ids[rows] = found
