"""Whole matrices of distances and of Gram kernels."""

from functools import partial
from typing import Any

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN, Distance, Finish, Metric, Terms, View
from distgpu.backend.precision import Precision, precision_for
from distgpu.backend.protocol import Array, Backend
from distgpu.distances import views
from distgpu.distances.choices import distance_for, gram_kernel_for
from distgpu.distances.sparse import sparse_matrix
from distgpu.runtime.batches import reading_bytes
from distgpu.runtime.block import Block
from distgpu.runtime.columns import RowFunction
from distgpu.runtime.inputs import Home, Input, Origin, as_input, require_same_width
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import map_rows_lazily
from distgpu.runtime.memory import NoRoomError
from distgpu.runtime.output import Path, StorageOptions, check_output
from distgpu.runtime.results import mapping_work
from distgpu.runtime.saving import write_array
from distgpu.runtime.sparse_inputs import SparseInput, as_sparse_or_lazy, is_sparse, made_sparse
from distgpu.runtime.tiles import Tiling, filled_matrix, lazy_matrix, require_tile_room

RUN_ROWS, RUN_VALUES = 1 << 16, 1 << 27
"""The most in a run of `Y`. An entry's bits depend on its run, so only the shape may cut them."""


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
        Dense rows are held one run at a time. If either is sparse, both are compared as sparse
        rows, and `Y` is held whole.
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
    """Two `Input`s, or two `SparseInput`s, of which the first may be a lazy `Input` instead."""
    has_sparse = is_sparse(X) or is_sparse(Y)
    convert: Any = as_sparse_or_lazy if has_sparse else as_input
    rows = convert(X, name)
    others = rows if Y is None else convert(Y, other_name)
    require_same_width(rows, others)
    return rows, made_sparse(others) if has_sparse else others


def matrix_job(rows: Input, others: Input, distance: Distance) -> Job:
    """All the rows against the first run of the others."""
    (length, width), precision = others.shape, precision_for(rows.dtype, others.dtype)
    run = min(length, RUN_ROWS, RUN_VALUES // width)
    model = others.data if run == length else others.data[:run]
    work = mapping_work(model, precision.dtype, (np.dtype((precision.dtype, (run,))),), "matrix")
    copies = views.COPIES * (distance.view is not View.AS_IS)
    if run < length:  # each run is read and viewed where its tiles are computed
        work = work._replace(
            model_bytes=work.model_bytes + copies * run * width * precision.dtype.itemsize,
            host_bytes=reading_bytes(others, run),
            further_vectors=length - run,
        )
    # Blocks come as they are stored, since a view comes before any scaling.
    return Job(rows, EUCLIDEAN, precision, work._replace(row_copies=copies + 2))


def _matrix(
    rows: Any,
    others: Any,
    distance: Distance,
    finish: Finish | None,
    out: Path,
    storage_options: StorageOptions,
) -> Any:
    check_output(out, storage_options)
    compute: Any = sparse_matrix if isinstance(others, SparseInput) else _dense_matrix
    matrix = compute(rows, others, distance, finish, lazily=out is not None)
    return matrix if out is None else write_array(out, matrix, storage_options)


def _dense_matrix(
    rows: Input, others: Input, distance: Distance, finish: Finish | None, lazily: bool
) -> Any:
    job, lazily = matrix_job(rows, others, distance), lazily or rows.home is Home.LAZY
    if lazily or others.home is Home.LAZY:
        require_tile_room(job, others.name, lazily)
    try:
        if job.work.further_vectors:
            tiling = Tiling(job, others, partial(_against, distance, finish, job.precision))
            return lazy_matrix(tiling) if lazily else filled_matrix(tiling)
        compare, model = _against(distance, finish, job.precision, others)
        if rows is others and rows.home is not Home.LAZY and distance.view is not View.AS_IS:
            rows, distance = rows._replace(data=model), Distance(distance.measure)
            job = matrix_job(rows, rows, distance)
            compare = partial(_compare, distance, finish, others.origin())
        return map_rows_lazily(job, compare, model, always=lazily)[0]
    except NoRoomError as error:
        if lazily:
            raise
        require_tile_room(job, others.name, lazily)
        hint = "Or pass out=PATH, which writes the matrix to Zarr block by block."
        raise type(error)(f"{error} {hint}") from None


def _against(
    distance: Distance, finish: Finish | None, precision: Precision, run: Input
) -> tuple[RowFunction, Array]:
    return partial(_compare, distance, finish, run.origin()), views.whole(run, distance, precision)


def _compare(
    distance: Distance, finish: Finish | None, origin: Origin, block: Block, others: Array
) -> tuple[Array]:
    backend, precision = block.backend, block.rows.precision
    values = views.viewed(backend, block.rows.values, distance, precision, block.origin)
    with origin.naming(backend, others):
        return (compared(backend, values, others, distance.measure, precision, finish),)


def compared(
    backend: Backend,
    values: Array,
    others: Array,
    measure: Metric | Terms,
    precision: Precision,
    finish: Finish | None = None,
) -> Array:
    """The matrix of two sides that are given as their metric views them."""
    metric = measure if isinstance(measure, Metric) else EUCLIDEAN
    x = backend.prepare(values, metric, precision)
    y = x if others is values else backend.prepare(others, metric, precision)
    if isinstance(measure, Metric):
        return backend.pairwise(x, y, measure, finish)
    views.require_summable(backend, values, others)
    return backend.sum_terms(x, y, measure)
