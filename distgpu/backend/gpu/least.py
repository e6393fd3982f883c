"""The lowest entries of each row of a matrix."""

import cupy as np

from distgpu.backend.selection import Neighbours


def least(costs: np.ndarray, k: int) -> Neighbours:
    ids = np.argsort(np.fmin(costs, np.inf, out=costs), axis=1, kind="stable")[:, :k].copy()
    return Neighbours(np.take_along_axis(costs, ids, 1), ids)
