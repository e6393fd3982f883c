"""Exact sums of floats as integers, which come out the same in any order.

A value is cut into signed digits of 23 bits, and each digit is added to its own int64, a limb.
To cut one off, add an anchor: a float so large that its last bit is worth that digit's unit.
Rounding then leaves the digit in the sum's low bits, and the remainder is exact.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array

DIGIT_BITS = 23


@dataclass(frozen=True)
class Grid:
    """The worth of each limb in each column."""

    anchors: np.ndarray
    """A factor for each column that keeps the anchors finite, then each limb's anchors."""
    units: np.ndarray

    @classmethod
    def covering(cls, largest: np.ndarray, finest: np.ndarray, precision: Precision) -> "Grid":
        """The fewest limbs that hold every multiple of `finest` up to `largest`, by column."""
        limits = np.finfo(precision.dtype)
        top = np.frexp(largest)[1]
        bottom = np.frexp(np.minimum(finest, largest))[1] - 1
        limbs = int((top - bottom).max()) // DIGIT_BITS + 1

        unit = top + 1 - DIGIT_BITS * np.arange(1, limbs + 1, dtype=np.int32)[:, None]
        shrink = np.maximum(unit[0] + limits.nmant + 2 - limits.maxexp, 0)
        anchor = np.maximum(unit - shrink + limits.nmant, limits.minexp)
        anchors = np.vstack([np.ldexp(1.0, -shrink), np.ldexp(1.5, anchor)])
        return cls(anchors.astype(precision.dtype), np.ldexp(1.0, anchor - limits.nmant + shrink))

    def zeros(self, xp: ModuleType, n_clusters: int) -> Array:
        limbs, width = self.units.shape
        return xp.zeros((limbs, n_clusters, width), np.int64)

    def value(self, xp: ModuleType, sums: Array, divisors: Array | float = 1.0) -> Array:
        """Sums over their divisors, in float64.

        Dividing limb by limb makes the mean of equal rows exactly that row.
        """
        terms = sums / divisors
        terms *= xp.asarray(self.units[:, None])
        return sum(terms[1:], start=terms[0])
