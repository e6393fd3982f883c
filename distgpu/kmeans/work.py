"""The size of k-means's jobs, for the memory plan."""

import numpy as np

from distgpu.backend.precision import FLOAT64, Precision
from distgpu.kmeans.seeding import seeding_size
from distgpu.runtime.job import Work

TYPICAL_ROUNDS = 30
CENTRE_COPIES = 10
"""The given, the best, the last and the next centres, and the steps of an estimate."""
CLUSTER_BYTES = 256
"""Sizes, weights, shifts and their ranks."""


def fit_work(
    shape: tuple[int, ...], precision: Precision, n_clusters: int, init: object, rounds: int
) -> Work:
    """A fit's size, if its sums have as many limbs as most data needs."""
    work = Work(n_clusters, label_types(precision), 0, rounds + 1)
    if isinstance(init, str):
        rows, size = seeding_size(shape[0], init, n_clusters)
        work = work._replace(sample_rows=rows, sample_bytes=size)
    return with_limbs(work, shape[1], precision, 4 if precision == FLOAT64 else 3)


def with_limbs(work: Work, width: int, precision: Precision, limbs: int) -> Work:
    values = work.vectors * (width + 1)
    sums, centres = 8 * limbs * values, precision.dtype.itemsize * values
    # Sums of the resident blocks, of all the blocks, and with the empty clusters refilled.
    model = 3 * sums + CENTRE_COPIES * centres + CLUSTER_BYTES * work.vectors
    # On a device: the sums as last sent, and their change in two sizes. On its host: a pinned copy
    # of that, which may take twice its size, the parts that arrive, and a range's total.
    return work._replace(model_bytes=model, shared_bytes=7 * sums // 2 + 2 * centres)


def label_types(precision: Precision) -> tuple[np.dtype, ...]:
    return np.dtype(np.int32), precision.dtype
