"""Each row's exact nearest neighbour."""

from functools import partial
from typing import Any

import numpy as np

from distgpu.backend.metrics import METRICS
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.checks import require_choice
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Origin, as_input, require_same_width
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import map_rows
from distgpu.runtime.results import mapping_work

METHODS = ("auto", "fused", "split")
MAX_CANDIDATES = 100_000_000
INDEX = np.dtype(np.int32)


def nearest(X: Any, Y: Any, metric: str = "euclidean", method: str = "auto") -> tuple[Any, Any]:
    """Find the nearest row of `Y` for each row of `X`, exactly. The lower index wins a tie.

    Parameters
    ----------
    X : array, Dataset or path of shape (n, d)
    Y : array, Dataset or path of shape (m, d)
        Every worker gets a copy.
    metric : {"euclidean", "sqeuclidean", "cosine", "inner_product"}
        With "inner_product", the largest product is the nearest, and is what is returned.
    method : {"auto", "fused", "split"}
        On a GPU, one kernel, or a library product and then a reduction. The answer is the same.

    Returns
    -------
    distances : float32 or float64 array of shape (n,)
    indices : int32 array of shape (n,)
        NumPy for a NumPy `X`, CuPy for a device array, and Dask arrays for the rest.

    Examples
    --------
    >>> nearest([[0.0, 0.0], [9.0, 4.0]], [[0.0, 1.0], [6.0, 0.0]])
    (array([1., 5.]), array([0, 1], dtype=int32))
    """
    require_choice("metric", metric, METRICS)
    require_choice("method", method, METHODS)
    rows, others = as_input(X, "X"), as_input(Y, "Y")
    require_same_width(rows, others)
    if others.shape[0] > MAX_CANDIDATES:
        raise ValueError(
            f"Y has {others.shape[0]:,} rows, and the limit is {MAX_CANDIDATES:,}, since every "
            "worker holds all of it. Search it in parts."
        )
    precision = precision_for(rows.dtype, others.dtype)
    work = mapping_work(others.data, precision.dtype, (precision.dtype, INDEX), method)
    search = partial(_nearest_in_block, others.origin(), method)
    return map_rows(Job(rows, METRICS[metric], precision, work), search, others.in_memory())


def _nearest_in_block(
    origin: Origin, method: str, block: Block, centres: Array
) -> tuple[Array, Array]:
    with origin.naming(block.backend, centres):
        return block.backend.nearest(block.rows, block.prepare(centres), block.metric, method)
