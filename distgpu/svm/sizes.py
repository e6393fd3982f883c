"""The size of a fit, for the memory plan."""

import math

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Shelving, Work

WORKING_ROWS, WORKING_ENTRIES = (32, 1024), 1 << 27
"""A working set shrinks for a long pair, whose lines would otherwise fill a device."""
PADDING_ROWS, PADDING_COLUMNS = 512, 64
SOLVER_BYTES, LABEL_BYTES = 256, 48
"""For each row of a pair, and for each row of all."""
TILE_BYTES = 4 << 20
SUPPORT_SHARE = 1 / 4
"""A guess at how many of a pair's lines are computed, used only to choose the workers."""


def working_rows(length: int) -> int:
    """The most in a working set. It changes the result, so it does not depend on free memory."""
    fewest, most = WORKING_ROWS
    return min(length, most, max(fewest, WORKING_ENTRIES // length))


def fit_job(rows: Input, class_sizes: np.ndarray, cache_bytes: int, is_linear: bool) -> Job:
    (n_rows, width), precision = rows.shape, precision_for(rows.dtype)
    size, rivals = precision.dtype.itemsize, max(1, len(class_sizes) - 1)
    longest = int(np.sort(class_sizes)[-2:].sum())
    members, is_binary = working_rows(longest), rivals == 1

    # A pair's rows as they are fetched, as they are widened or centred, and as a `Gram` has them.
    copies = (rows.dtype != precision.dtype) + is_linear
    copied = rows.dtype.itemsize * (not is_binary) + size * copies
    staged = (longest + 2 * members + min(longest, PADDING_ROWS)) * (width + PADDING_COLUMNS) * 8
    # The members' lines, those that are on their way to the cache, and the members' own block.
    lines = members * (2 * longest * size + 3 * members * 8)
    learnt = n_rows * (LABEL_BYTES + 2 * 8 * rivals) + 32 * (rivals + 1) ** 2
    least = longest * (width * copied + SOLVER_BYTES) + staged + lines + learnt + TILE_BYTES

    ample = least + min(cache_bytes, longest * longest * size)
    shelving = Shelving(0, False, least, ample, sent_bytes=rivals * width * rows.dtype.itemsize)
    if is_binary:  # the only pair is solved where its rows lie
        shelving = shelving.on_one_device(n_rows)
    cause = f"One device trains a pair of classes, and the largest has {longest:,} rows. "
    met = math.ceil(rivals * longest * SUPPORT_SHARE)
    work = Work(met, (), 0, method="within room", cause=cause, shelving=shelving)
    return Job(rows, EUCLIDEAN, precision, work._replace(host_bytes=learnt))
