"""Settle the embedding of rows that are barely linked. All the workers call it together.

Such a row hardly counts in a residual, yet its error is divided by the root of its degree. So it is
given the value that the eigenvalue equation has for it, from the mean of its neighbours' values.
"""

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import COLUMN_STEP, Array
from distgpu.runtime.spread import Tiles
from distgpu.spectral.affinity import Affinity
from distgpu.spectral.solver import Eigen

FAINT = 2.0**-16
"""Of the highest degree."""
HIGHEST_VALUE = 0.999
"""A lone faint row has an eigenvalue of 1, where the equation says nothing of it."""
ZEROS = 1.0, 2.0, 1.5, 1.0
"""Each sweep of a cycle removes the errors with one eigenvalue: 1 of lone rows, and 2 of pairs."""
MOST_CYCLES, LEAST_GAIN = 50, 1.25
SETTLED = 2.0**-20
"""Of an entry, or of a usual one if that is larger."""


def mend(
    tiles: Tiles, affinity: Affinity, vectors: Array, eigen: Eigen, masses: Array, highest: float
) -> np.ndarray:
    """Mend `vectors` in place, while cycles lower their worst errors. Returns new residuals."""
    xp, values, residuals = tiles.backend.xp, to_host(eigen.values), to_host(eigen.residuals).copy()
    count, masses = int((values < HIGHEST_VALUE).sum()), masses[:, None]
    is_faint = masses < FAINT * highest
    if not count or not tiles.any(is_faint):
        return residuals
    padding, usual = (0, -count % COLUMN_STEP), highest**-0.5 * tiles.total**-0.5
    x, values = xp.pad(vectors[:, :count], ((0, 0), padding)), np.pad(values[:count], padding)
    last = np.full(len(values), np.inf)
    for _ in range(MOST_CYCLES):
        means = affinity.times(x) / masses
        errors = abs(means - x * xp.asarray(1 - values))
        lengths = _lengths(tiles, errors * masses**0.5)
        errors *= is_faint & (errors > SETTLED * xp.maximum(abs(x), usual))
        worst = np.max(tiles.peers.share(to_host(errors.max(axis=0))), axis=0)
        is_better = worst * LEAST_GAIN < last
        (better,) = np.nonzero(is_better[:count])
        columns = xp.asarray(better)
        vectors[:, columns], residuals[better] = x[:, columns], lengths[better]
        if not (last := np.where(is_better, worst, 0)).any():
            break
        is_due = is_faint & xp.asarray(last > 0)
        for sweep, zero in enumerate(ZEROS):
            if sweep:
                means = affinity.times(x) / masses
            x = xp.where(is_due, (means + x * (zero - 1)) / xp.asarray(zero - values), x)
    return residuals


def _lengths(tiles: Tiles, x: Array) -> np.ndarray:
    return tiles.sum(lambda tile: tiles.backend.matmul(x[tile].T, x[tile]).diagonal()) ** 0.5
