"""Per-row results of lazy input: Dask arrays that can be computed again from its source."""

import sys
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.alone import run_in_task
from distgpu.runtime.columns import Columns, RowFunction
from distgpu.runtime.inputs import Home, Input, load
from distgpu.runtime.job import Job, Work
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.memory import Plan, chunk_rows
from distgpu.runtime.settings import JobSettings, memory_limit
from distgpu.runtime.shard import changed
from distgpu.runtime.table import Table

finished: dict[str, Sequence[np.ndarray]] = {}
"""By a shard's name, the results that a job left in this process for its chunks to pick up."""


class Holder(NamedTuple):
    """A run of a job's rows, their digests by chunk, and the worker that has their results."""

    rows: range
    chunk_rows: int
    digests: dict[int, int] | None = None
    worker: str | None = None
    name: str | None = None


def mapping_work(
    model: Any, real: np.dtype, results: tuple[np.dtype, ...], method: str = "auto"
) -> Work:
    """The work of meeting each row once with a model's vectors, which are computed as `real`."""
    (vectors, width), size = model.shape, model.dtype.itemsize
    model_bytes = vectors * width * (size + real.itemsize * (model.dtype != real))
    return Work(vectors, results, model_bytes, method=method)


def map_table(table: Table, function: RowFunction, model: Array) -> tuple[None, Columns]:
    return None, table.map(function, load(model, table.backend))


def lazy_results(
    job: Job,
    function: RowFunction,
    model: np.ndarray,
    holders: Sequence[Holder],
    held: Any = None,
    model_key: str = "",
) -> tuple[Any, ...]:
    """`function` of each row and the model. `held` has the rows, if Dask must bring them."""
    from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

    work = mapping_work(model, job.precision.dtype, job.work.results, job.work.method)
    work = work._replace(row_copies=job.work.row_copies)
    job, name = job._replace(work=work, weights=None), f"rows-{uuid.uuid4().hex}"
    key, chunks = model_key or f"model-{name}", list(_chunks(holders))
    sizes, first = tuple(len(own) for _, own, _ in chunks), job.rows.first_row
    held = None if held is None else held[first : first + sum(sizes)].rechunk((sizes, -1))
    tasks: dict[Any, Any] = {key: model}
    settings = JobSettings.current()
    for index, (holder, own, digest) in enumerate(chunks):
        if held is None:
            part, given = job.part(own), []
        else:
            rows = Input(job.rows.name, None, Home.HOST, first + own.start)
            part, given = job._replace(rows=rows), [(held.name, index, 0)]
        within = slice(own.start - holder.rows.start, own.stop - holder.rows.start)
        recipe = Recipe(part, function, settings, digest, holder.name, within)
        tasks[name, index] = (partial(compute_chunk, recipe), key, *given)

    # A strict pin would wait forever for a dead worker.
    workers = partial(_holder_of, [holder.worker for holder, _, _ in chunks])
    pins = {"workers": workers, "allow_other_workers": True} if holders[0].worker else None
    layer = MaterializedLayer(tasks, annotations=pins)
    graph = HighLevelGraph.from_collections(name, layer, [] if held is None else [held])
    return as_columns(graph, name, sizes, work.results, pins)


def from_tasks(
    tasks: Sequence[Any], sizes: tuple[int, ...], results: Sequence[np.dtype], held: Sequence[Any]
) -> tuple[Any, ...]:
    """Dask arrays from a task or a future for each run of rows. They keep `held` alive."""
    from dask.highlevelgraph import HighLevelGraph

    name = f"batches-{uuid.uuid4().hex}"
    layer: dict[Any, Any] = {(name, index): task for index, task in enumerate(tasks)}
    return as_columns(HighLevelGraph.from_collections(name, layer, held), name, sizes, results)


def as_columns(
    graph: Any, name: str, sizes: tuple[int, ...], results: Sequence[np.dtype], pins: Any = None
) -> tuple[Any, ...]:
    """A Dask array for each result, from a layer whose tasks give all of them for some rows."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

    def column(number: int, dtype: np.dtype) -> Any:
        own, rest = f"{name}-{number}", [0] * dtype.ndim
        picks = {(own, i, *rest): (getitem, (name, i), number) for i in range(len(sizes))}
        layers = {**graph.layers, own: MaterializedLayer(picks, annotations=pins)}
        whole = HighLevelGraph(layers, {**graph.dependencies, own: {name}})
        meta = np.empty((0, *rest), dtype.base)
        return da.Array(whole, own, (sizes, *zip(dtype.shape)), meta=meta)

    return tuple(starmap(column, enumerate(results)))


def preview_chunk(job: Job) -> dict[str, tuple[str, Plan]]:
    """As `jobs.preview`, for one of the tasks in which `map_rows_lazily` computes stored rows."""
    import dask.config

    from distgpu.runtime.jobs import preview

    n_rows, width = job.rows.shape
    step = chunk_rows(width * job.rows.dtype.itemsize, job.work, memory_limit())
    chunk = job.part(range(min(step, n_rows)))
    # A task has one worker, however long it takes.
    with dask.config.set({"distgpu.min-task-time": sys.maxsize}):
        return preview(chunk._replace(work=job.work._replace(needs_results=True)))


def _holder_of(workers: list[str | None], key: Any) -> list[str | None]:
    return [workers[key[1] if isinstance(key, tuple) else 0]]


def _chunks(holders: Sequence[Holder]) -> Iterator[tuple[Holder, range, int | None]]:
    for holder in holders:
        rows, step = holder.rows, holder.chunk_rows
        for chunk, start in enumerate(range(0, len(rows), step)):
            yield holder, rows[start : start + step], (holder.digests or {}).get(chunk)


class Recipe(NamedTuple):
    job: Job
    function: RowFunction
    settings: JobSettings
    digest: int | None = None
    shard: str | None = None
    within: slice = slice(None)


def compute_chunk(recipe: Recipe, model: np.ndarray, *given: Array) -> list[np.ndarray]:
    if arrays := finished.get(recipe.shard or ""):
        return [array[recipe.within] for array in arrays]
    job = recipe.job
    if given:
        job = job._replace(rows=job.rows._replace(data=to_host(given[0])))
    else:
        job = job._replace(work=job.work._replace(needs_results=True))
    keeper = JobKeeper(job)
    keeper.checks_data = recipe.digest is not None
    outcome = run_in_task(job, recipe.settings, keeper, map_table, recipe.function, model)
    assert outcome.arrays is not None and outcome.digests is not None
    if recipe.digest is not None and (sum(outcome.digests.values()) - recipe.digest) % 2**64:
        raise changed(job.rows)
    return list(map(to_host, outcome.arrays))
