"""Exact k nearest rows. Short data goes to every worker, and longer data is spread over them."""

import math
from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN, View
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.selection import PAIR_BYTES
from distgpu.distances import views
from distgpu.distances.choices import distance_for
from distgpu.distances.neighbours import Search
from distgpu.distances.pairwise import sides
from distgpu.distances.scan import Task, scan
from distgpu.distances.sparse import sparse_knn
from distgpu.runtime.batches import BatchedJob, reading_bytes
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Home, Input, Origin, require_same_width
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import checkpoint_for, map_rows, map_rows_lazily
from distgpu.runtime.output import Path, StorageOptions, check_output, require_outside
from distgpu.runtime.saving import save_arrays
from distgpu.runtime.settings import memory_limit, snapshot_share
from distgpu.runtime.sparse_inputs import SparseInput

MODEL_BYTES, SEARCH_BYTES = 1 << 30, 1 << 29
"""The most that is sent to every worker, and that a search takes. A memory limit lowers both."""


def knn(
    queries: Any,
    data: Any,
    k: int,
    metric: str = "euclidean",
    p: float = 2,
    out: Path = None,
    *,
    checkpoint: Path = None,
    storage_options: StorageOptions = None,
) -> tuple[Any, Any]:
    """Find the `k` nearest rows of `data` for each query, exactly: best first, then lowest index.

    Parameters
    ----------
    queries : array, sparse matrix, Dataset or path of shape (n, d)
    data : array, sparse matrix, Dataset or path of shape (m, d)
        Either or both may be larger than memory.
    k : int
        From 1 to m.
    metric, p
        As for `pairwise_distances`. With "inner_product", the largest products come first.
    out : path or URL
        Where to save the results, as the Zarr arrays `distances` and `indices` of one group.
    checkpoint : path or URL
        A folder from which a killed run goes on.
    storage_options : dict
        For the file system of `out`, as fsspec takes them.

    Returns
    -------
    distances : float32 or float64 array of shape (n, k)
    indices : int64 array of shape (n, k)
        NumPy for NumPy queries, CuPy for a device array, and Dask arrays for the rest or with
        `out`.

    Examples
    --------
    >>> knn([[0.0, 0.0]], [[3.0, 4.0], [0.0, 1.0], [9.0, 9.0]], 2)
    (array([[1., 5.]]), array([[1, 0]]))
    """
    if data is None:
        raise ValueError("data is None. Pass the rows to search, which may be the queries.")
    asking, rows = sides(queries, data, "queries", "data")
    require_neighbours(k, rows.shape[0])
    check_output(out, storage_options)
    require_outside(out, checkpoint)
    parameters = {"k": int(k), "metric": metric, "p": p}
    if isinstance(rows, SparseInput):
        refuse_checkpoint(checkpoint)
        found = sparse_knn(asking, rows, int(k), distance_for(metric, p), lazily=out is not None)
        return found if out is None else _save(out, storage_options, parameters, found)
    job, task = knn_job(asking, rows, k, metric, p)

    def find(folder: Any, lazily: bool) -> tuple[Any, ...]:
        shapes = [(side.shape, side.dtype.name) for side in (asking, rows)] if folder else ()
        kept = checkpoint_for(folder, job, parameters | {"sides": shapes})
        if job.rows is not asking:
            batched = BatchedJob(job, partial(scan, task), asking, _result_types(task), kept)
            return batched.run(lazily)
        answer: Any = partial(_answer_block, task, rows.origin())
        if kept:
            answer = partial(kept.remembering, answer, snapshot_share())
        if lazily:
            return map_rows_lazily(job, answer, task.whole(rows), always=True)
        return map_rows(job, answer, task.whole(rows))

    if out is None:
        return find(checkpoint, lazily=False)
    from distgpu.formats.location import Location
    from distgpu.runtime.checkpoint import folder_beside

    needs_folder = checkpoint is None and job.rows is not asking
    beside = partial(folder_beside, Location.of(out, storage_options))
    with beside() if needs_folder else nullcontext(checkpoint) as folder:
        return _save(out, storage_options, parameters, find(folder, lazily=True))


def _save(
    out: Any, options: StorageOptions, parameters: dict[str, Any], found: tuple[Any, ...]
) -> tuple[Any, ...]:
    from distgpu.formats.location import Location

    arrays = dict(zip(("distances", "indices"), found, strict=True))
    return save_arrays(Location.of(out, options), "knn", parameters, arrays)


def require_neighbours(k: int, most: int, among: str = "rows of data") -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= most:
        raise ValueError(f"k must be a whole number from 1 to the {most:,} {among}, not {k!r}.")


def refuse_checkpoint(checkpoint: Path) -> None:
    if checkpoint is not None:
        raise ValueError("Sparse rows are searched with no checkpoint. Leave that out.")


def knn_job(queries: Input, data: Input, k: int, metric: str, p: float) -> tuple[Job, Task]:
    """A job over the queries if the data can be sent, else one over the data."""
    distance, precision = distance_for(metric, p), precision_for(queries.dtype, data.dtype)
    require_same_width(queries, data)
    (count, width), length = queries.shape, data.shape[0]
    require_neighbours(k, length)
    share, row_bytes = memory_limit() / 4, 3 * width * precision.dtype.itemsize
    room = min(SEARCH_BYTES, share, 2 * PAIR_BYTES * length * (count + width))
    task = Task(Search(distance.measure, int(k), precision, int(room)), distance.view)
    merging_bytes, sendable = 2 * PAIR_BYTES * int(k), min(MODEL_BYTES, share)

    is_here = queries.home is data.home is Home.DEVICE
    if (length < count or is_here) and length * row_bytes <= sendable:
        copies = 2 + math.ceil(merging_bytes / (width * precision.dtype.itemsize))
        work = Work(length, _result_types(task), length * row_bytes, row_copies=copies)
        return _job(task, queries, work), task
    query_bytes = row_bytes + merging_bytes
    batch = min(count, math.ceil(sendable / query_bytes))
    rounds, reading = math.ceil(count / batch), reading_bytes(queries, batch)
    work = Work(batch, (), batch * query_bytes, rounds, host_bytes=reading)
    return _job(task, data, work), task


def _answer_block(task: Task, origin: Origin, block: Block, rows: Array) -> tuple[Array, Array]:
    with origin.naming(block.backend, rows):
        return task.results(task.search.best(block.backend, task.viewed(block), rows))


def _job(task: Task, rows: Input, work: Work) -> Job:
    copies = work.row_copies + views.COPIES * (task.view is not View.AS_IS)
    model_bytes = work.model_bytes + task.search.room
    work = work._replace(model_bytes=model_bytes, method="neighbours", row_copies=copies)
    return Job(rows, EUCLIDEAN, task.search.precision, work)


def _result_types(task: Task) -> tuple[np.dtype, ...]:
    search = task.search
    return tuple(np.dtype((dtype, (search.k,))) for dtype in (search.precision.dtype, np.int64))
