"""Compile the kernels of a k-means fit side by side, and not one by one as each is first met."""

import cupy as cp
import numpy as np

from distgpu.backend.gpu.accumulate import accumulate
from distgpu.backend.gpu.divide import divide
from distgpu.backend.gpu.launch import compiling_only
from distgpu.backend.gpu.moves import list_moves
from distgpu.backend.gpu.nearest import nearest
from distgpu.backend.gpu.reference import matrix, pair_distances
from distgpu.backend.gpu.tracker import Tracker, skipping_pays
from distgpu.backend.metrics import EUCLIDEAN, Metric
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Rows

_rehearsed: set[tuple[object, ...]] = set()


def rehearse(rows: Rows, metric: Metric, n_centres: int) -> None:
    """Go through a fit's operations on one row. Whatever this misses is compiled when needed."""
    width, real = rows.values.shape[1], rows.precision.dtype
    skips = skipping_pays(len(rows.values), n_centres, width)
    if (key := (rows.values.dtype, width, metric, skips)) in _rehearsed:
        return
    _rehearsed.add(key)

    row, plain = rows.take(slice(1)), Rows(cp.empty((1, width), real), rows.precision)
    centre, column = plain._replace(units=row.units), Rows(cp.empty((1, 1), real), rows.precision)
    sums, sizes = cp.empty((1, 1, width), np.int64), cp.empty(1, np.int64)
    with compiling_only():
        nearest(plain, plain, EUCLIDEAN, "fused")
        labels = Tracker(row, metric, n_centres, skips).assign(centre, None)
        for moves in None, list_moves(labels, None, 1), list_moves(labels, labels, 1):
            accumulate(sums, sizes, row, None, plain.values, moves)
        accumulate(sums, None, column, None, plain.values, None)
        for totals, precision in (sums, rows.precision), (cp.empty((1, 1, 1), np.int64), FLOAT64):
            divide(totals, sizes, cp.empty((1, width), np.float64), precision)
        pair_distances(plain, plain, None, EUCLIDEAN)
        pair_distances(row, centre, labels, metric)
        matrix(row, plain, EUCLIDEAN)
