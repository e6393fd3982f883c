"""Whole matrices of distances and of Gram kernels."""

from functools import partial
from typing import Any

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN, Distance, Finish, Metric, View
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.distances import views
from distgpu.distances.choices import distance_for, gram_kernel_for
from distgpu.distances.sparse import sparse_matrix
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Home, Input, Origin, as_input, require_same_width
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import map_rows_lazily
from distgpu.runtime.memory import NoRoomError
from distgpu.runtime.output import Path, StorageOptions, check_output
from distgpu.runtime.results import mapping_work, write_array
from distgpu.runtime.sparse_inputs import SparseInput, as_sparse_input, is_sparse

MAX_COLUMNS = 100_000_000


def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: str = "euclidean",
    p: float = 2,
    out: Path = None,
    *,
    storage_options: StorageOptions = None,
) -> Any:
    """The distance from each row of `X` to each row of `Y`.

    Parameters
    ----------
    X : array, sparse matrix, Dataset or path of shape (n, d)
    Y : array, sparse matrix, Dataset or path of shape (m, d), or None for `X`
        Every worker gets a copy. If either is sparse, both are compared as sparse rows, in the
        calling process.
    metric : str
        euclidean, sqeuclidean, cosine, inner_product, correlation, manhattan, chebyshev,
        minkowski, canberra, braycurtis, hellinger, jensenshannon, kl_divergence, hamming,
        russellrao, jaccard or dice.
    p : float
        The order of "minkowski".
    out : path or URL
        Where to write the matrix, block by block, as a Zarr array.
    storage_options : dict
        For the file system of `out`, as fsspec takes them. An input's go to `distgpu.open`.

    Returns
    -------
    float32 or float64 array of shape (n, m)
        NumPy for a NumPy `X` and CuPy for a device array. For the rest, and with `out`, a lazy
        Dask array. A SciPy matrix counts as NumPy, and CuPy's as a device array.

    Examples
    --------
    >>> pairwise_distances([[0.0, 0.0], [3.0, 4.0]], metric="manhattan").tolist()
    [[0.0, 7.0], [7.0, 0.0]]
    """
    distance = distance_for(metric, p)
    return _matrix(*sides(X, Y), distance, None, out, storage_options)


def pairwise_kernels(
    X: Any,
    Y: Any = None,
    metric: str = "linear",
    gamma: float | None = None,
    degree: float = 3,
    coef0: float = 1,
    out: Path = None,
    *,
    storage_options: StorageOptions = None,
) -> Any:
    """A Gram kernel between each row of `X` and each row of `Y`, as `pairwise_distances` gives.

    Parameters
    ----------
    metric : {"linear", "poly", "rbf", "sigmoid"}
        x.y, (gamma x.y + coef0)^degree, exp(-gamma |x - y|^2) or tanh(gamma x.y + coef0).
    gamma : float, or None for 1 / d

    Examples
    --------
    >>> pairwise_kernels([[1.0, 2.0]], [[3.0, 4.0]], "poly", gamma=1, degree=2).tolist()
    [[144.0]]
    """
    rows, others = sides(X, Y)
    stored = rows.dtype, others.dtype
    distance, finish = gram_kernel_for(metric, rows.shape[1], gamma, degree, coef0, *stored)
    return _matrix(rows, others, distance, finish, out, storage_options)


def sides(X: Any, Y: Any, name: str = "X", other_name: str = "Y") -> tuple[Any, Any]:
    """Two `Input`s, or two `SparseInput`s."""
    convert: Any = as_sparse_input if is_sparse(X) or is_sparse(Y) else as_input
    rows = convert(X, name)
    others = rows if Y is None else convert(Y, other_name)
    require_same_width(rows, others)
    return rows, others


def matrix_job(rows: Input, others: Input, distance: Distance) -> Job:
    if others.shape[0] > MAX_COLUMNS:
        raise ValueError(
            f"{others.name} has {others.shape[0]:,} rows, and the limit is {MAX_COLUMNS:,}, since "
            "every worker holds all of it. Give it in parts, as Y."
        )
    precision = precision_for(rows.dtype, others.dtype)
    row = np.dtype((precision.dtype, (others.shape[0],)))
    work = mapping_work(others.data, precision.dtype, (row,), method="matrix")
    copies = views.COPIES * (distance.view is not View.AS_IS) + 2
    # Blocks come as they are stored, since a view comes before any scaling.
    return Job(rows, EUCLIDEAN, precision, work._replace(row_copies=copies))


def _matrix(
    rows: Input,
    others: Input,
    distance: Distance,
    finish: Finish | None,
    out: Path,
    storage_options: StorageOptions,
) -> Any:
    check_output(out, storage_options)
    if isinstance(rows, SparseInput) and isinstance(others, SparseInput):
        matrix = sparse_matrix(rows, others, distance, finish, lazily=out is not None)
        return matrix if out is None else write_array(out, matrix, storage_options)
    job = matrix_job(rows, others, distance)
    model = views.whole(others, distance, job.precision)
    if rows is others and rows.home is not Home.LAZY and distance.view is not View.AS_IS:
        rows, distance = rows._replace(data=model), Distance(distance.measure)
        job = matrix_job(rows, rows, distance)
    compare = partial(_compare, distance, finish, others.origin())
    if out is not None:
        return write_array(
            out, map_rows_lazily(job, compare, model, always=True)[0], storage_options
        )
    try:
        return map_rows_lazily(job, compare, model)[0]
    except NoRoomError as error:
        hint = "Or pass out=PATH, which writes the matrix to Zarr block by block."
        raise type(error)(f"{error} {hint}") from None


def _compare(
    distance: Distance, finish: Finish | None, origin: Origin, block: Block, others: Array
) -> tuple[Array]:
    backend, precision, measure = block.backend, block.rows.precision, distance.measure
    values = views.viewed(backend, block.rows.values, distance, precision, block.origin)
    metric = measure if isinstance(measure, Metric) else EUCLIDEAN
    with origin.naming(backend, others):
        x = backend.prepare(values, metric, precision)
        y = x if others is values else backend.prepare(others, metric, precision)
        if isinstance(measure, Metric):
            return (backend.pairwise(x, y, measure, finish),)
        return (backend.sum_terms(x, y, measure),)
