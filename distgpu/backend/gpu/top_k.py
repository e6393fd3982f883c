"""Exact k nearest: a tile of the matrix screens the pairs, and the reference ranks what is left."""

import cupy as cp
import numpy as np

from distgpu.backend.gpu.pairwise import pairwise
from distgpu.backend.gpu.reference import matrix, pair_distances
from distgpu.backend.metrics import EUCLIDEAN, Metric
from distgpu.backend.protocol import Array, Rows, pulse
from distgpu.backend.selection import PAIR_BYTES, Neighbours, kth_least

RELATIVE_ERROR, UNIT_ERROR = 2.5e-4, 5e-6
"""Over twice what an entry may differ from the reference: of itself, and of the rows' lengths."""


def top_k(rows: Rows, others: Rows, k: int, metric: Metric, room: int) -> Neighbours:
    (count, width), parts = rows.values.shape, []
    pairs, longest = max(1, room // PAIR_BYTES), _lengths(others).max() if metric.product else None
    step, sign = max(1, pairs // (len(others.values) + width)), -1 if metric.product else 1
    for start in range(0, count, step):
        pulse.get()()
        some = rows.take(slice(start, start + step))
        costs = pairwise(some, others, metric, None) * sign
        bound = kth_least(cp, costs, k)
        bound += abs(bound) * RELATIVE_ERROR + np.finfo(costs.dtype).tiny
        bound += UNIT_ERROR * (_lengths(some) * longest if metric.product else metric.unit_rows)
        i, j = cp.nonzero(~(costs > bound))
        exact, batch = cp.empty(len(i), costs.dtype), max(1, pairs // width)
        for first in range(0, len(i), batch):
            own = slice(first, first + batch)
            exact[own] = pair_distances(some.take(i[own]), others, j[own].astype(np.int32), metric)
        parts.append(Neighbours.among(cp, k, i, j, exact * sign))
    return Neighbours.stacked(cp, parts)


def _lengths(rows: Rows) -> Array:
    return matrix(rows, Rows(cp.zeros_like(rows.values[:1]), rows.precision), EUCLIDEAN)
