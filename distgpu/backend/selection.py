"""Choose each row's k best, in array code that serves NumPy and CuPy alike."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from distgpu.backend.protocol import Array

PAIR_BYTES = 96
"""The most that choosing takes for each pair that it is given."""
LEAST_BYTES = 16
"""The most that `Backend.least` takes for each entry, beside its result."""


class Neighbours(NamedTuple):
    """Best first, and of equal ones the lower id. A product's cost is its negative."""

    costs: Array
    ids: Array

    @classmethod
    def among(cls, xp: ModuleType, k: int, rows: Array, ids: Array, costs: Array) -> "Neighbours":
        """From pairs in row order, k or more for each. Of equal costs the earlier comes first."""
        # NaN, from an overflow, comes last. Zero has one sign, so that any sort agrees.
        costs = xp.where(xp.isnan(costs), np.inf, costs) + 0
        order = xp.argsort(costs, kind="stable")
        order = order[xp.argsort(rows[order], kind="stable")]
        firsts = xp.searchsorted(rows, xp.arange(int(rows[-1]) + 1))
        kept = order[firsts[:, None] + xp.arange(k)]
        return cls(costs[kept], ids[kept])

    @classmethod
    def stacked(cls, xp: ModuleType, parts: list["Neighbours"]) -> "Neighbours":
        return cls(*map(xp.concatenate, zip(*parts, strict=True)))

    def merged(self, xp: ModuleType, later: "Neighbours", k: int) -> "Neighbours":
        """With neighbours whose ids are all higher. Fewer than k are all kept."""
        costs, ids = (xp.concatenate(pair, axis=1) for pair in zip(self, later, strict=True))
        rows = xp.arange(ids.size) // ids.shape[1]
        return self.among(xp, min(k, ids.shape[1]), rows, ids.ravel(), costs.ravel())


def kth_least(xp: ModuleType, costs: Array, k: int) -> Array:
    """As a column. A value that is not finite may be an overflow, so it counts as the greatest."""
    return xp.partition(xp.where(xp.isfinite(costs), costs, np.inf), k - 1, axis=1)[:, k - 1 : k]
