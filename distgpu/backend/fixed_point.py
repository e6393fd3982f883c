"""Exact sums of floats as integers, which come out the same in any order.

A value is cut into signed digits of 23 bits, and each digit is added to its own int64, a limb.
To cut one off, add an anchor: a float so large that its last bit is worth that digit's unit.
Rounding then leaves the digit in the sum's low bits, and the remainder is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

from distgpu.backend.precision import FLOAT64, Precision
from distgpu.backend.protocol import Array, Backend

DIGIT_BITS = 23


def widest(extents: Sequence[np.ndarray]) -> np.ndarray:
    """The extent of several runs of rows together: the largest magnitudes, and the finest bits."""
    stack = np.stack(extents)
    return np.stack([stack[:, 0].max(axis=0), stack[:, 1].min(axis=0)])


@dataclass(frozen=True)
class Grid:
    """The worth of each limb in each column."""

    anchors: np.ndarray
    """A factor for each column that keeps the anchors finite, then each limb's anchors."""
    units: np.ndarray
    _copies: dict[str, "Grid"] = field(default_factory=dict)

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

    def on(self, backend: Backend) -> "Grid":
        """The same on a backend's device, to which it is copied only once."""
        if (name := backend.xp.__name__) not in self._copies:
            self._copies[name] = Grid(backend.asarray(self.anchors), backend.asarray(self.units))
        return self._copies[name]

    def value(self, backend: Backend, sums: Array) -> Array:
        """Sums in float64."""
        ones = backend.asarray(np.ones(sums.shape[1], np.int64))
        return backend.divide(sums, ones, self.on(backend).units, FLOAT64)
