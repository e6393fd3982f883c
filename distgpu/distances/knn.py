"""Exact k nearest rows. The smaller side goes to every worker, and the other one streams."""

import math
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN, Distance, Metric, View
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.selection import PAIR_BYTES, Neighbours
from distgpu.distances import views
from distgpu.distances.choices import distance_for
from distgpu.distances.neighbours import Search
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input, as_input, load, require_same_width
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import in_form_of, map_rows, run
from distgpu.runtime.settings import memory_limit
from distgpu.runtime.table import Table

MODEL_BYTES, SEARCH_BYTES = 1 << 30, 1 << 29
"""The most that is sent to every worker, and that a search takes. A memory limit lowers both."""


class _Task(NamedTuple):
    search: Search
    view: View

    def viewed(self, block: Block) -> Array:
        values, precision = block.rows.values, self.search.precision
        return views.viewed(
            block.backend, values, Distance(self.search.measure, self.view), precision, block.origin
        )

    def whole(self, side: Input) -> Array:
        return views.whole(side, Distance(self.search.measure, self.view), self.search.precision)

    def results(self, best: Neighbours) -> tuple[Array, Array]:
        is_product = isinstance(measure := self.search.measure, Metric) and measure.product
        return 0 - best.costs if is_product else best.costs, best.ids

    def job(self, rows: Input, work: Work, merging_bytes: int) -> Job:
        real = self.search.precision
        copies = 2 + views.COPIES * (self.view is not View.AS_IS)
        copies += math.ceil(merging_bytes / (rows.shape[1] * real.dtype.itemsize))
        model_bytes = work.model_bytes + self.search.room
        work = work._replace(model_bytes=model_bytes, method="within room", row_copies=copies)
        return Job(rows, EUCLIDEAN, real, work)


def knn(
    queries: Any, data: Any, k: int, metric: str = "euclidean", p: float = 2
) -> tuple[Any, Any]:
    """Find the `k` nearest rows of `data` for each query, exactly: best first, then lowest index.

    Parameters
    ----------
    queries : array, Dataset or path of shape (n, d)
    data : array, Dataset or path of shape (m, d)
        Either or both may be larger than memory.
    k : int
        From 1 to m.
    metric, p
        As for `pairwise_distances`. With "inner_product", the largest products come first.

    Returns
    -------
    distances : float32 or float64 array of shape (n, k)
    indices : int64 array of shape (n, k)
        NumPy for NumPy queries, CuPy for a device array, and Dask arrays for the rest.

    Examples
    --------
    >>> knn([[0.0, 0.0]], [[3.0, 4.0], [0.0, 1.0], [9.0, 9.0]], 2)
    (array([[1., 5.]]), array([[1, 0]]))
    """
    asking, rows = as_input(queries, "queries"), as_input(data, "data")
    job, task = knn_job(asking, rows, k, metric, p)
    if job.rows is asking:
        return map_rows(job, partial(_answer_block, task), task.whole(rows))
    found, batch = [], job.work.vectors
    for start in range(0, asking.shape[0], batch):
        found.append(run(job, _scan, task, task.whole(asking.part(range(start, start + batch))))[0])
    distances, indices = Neighbours.stacked(np, found)
    return in_form_of(asking, distances), in_form_of(asking, indices)


def knn_job(queries: Input, data: Input, k: int, metric: str, p: float) -> tuple[Job, _Task]:
    """A job over the queries if the data can be sent, else one over the data for each batch."""
    distance, precision = distance_for(metric, p), precision_for(queries.dtype, data.dtype)
    require_same_width(queries, data)
    (count, width), length = queries.shape, data.shape[0]
    if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= length:
        raise ValueError(
            f"k must be a whole number from 1 to the {length:,} rows of data, not {k!r}."
        )
    share, row_bytes = memory_limit() / 4, 3 * width * precision.dtype.itemsize
    room = min(SEARCH_BYTES, share, 2 * PAIR_BYTES * length * (count + width))
    task = _Task(Search(distance.measure, int(k), precision, int(room)), distance.view)
    merging_bytes, sendable = 2 * PAIR_BYTES * int(k), min(MODEL_BYTES, share)

    if length < count and length * row_bytes <= sendable:
        results = tuple(np.dtype((dtype, (k,))) for dtype in (precision.dtype, np.int64))
        return task.job(queries, Work(length, results, length * row_bytes), merging_bytes), task
    query_bytes = row_bytes + merging_bytes
    batch = min(count, math.ceil(sendable / query_bytes))
    return task.job(data, Work(batch, (), batch * query_bytes), 0), task


def _answer_block(task: _Task, block: Block, rows: Array) -> tuple[Array, Array]:
    return task.results(task.search.best(block.backend, task.viewed(block), rows))


def _scan(table: Table, task: _Task, queries: Array) -> tuple[tuple[np.ndarray, ...], None]:
    backend, search, queries = table.backend, task.search, load(queries, table.backend)

    def in_block(block: Block) -> Neighbours:
        return search.best(backend, queries, task.viewed(block), block.start)

    best = table.fold(in_block, partial(search.merge, backend))
    return tuple(map(to_host, task.results(best))), None
