"""A matrix in tiles: runs of a job's rows, each against a run of other rows as its model."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from distgpu.backend.arrays import placeholder, to_host
from distgpu.backend.protocol import Array
from distgpu.backend.select import get_backend
from distgpu.runtime.alone import taking_turns
from distgpu.runtime.columns import RowFunction
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import Home, Input, is_dask
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import map_rows_lazily
from distgpu.runtime.memory import (
    CHUNKS_A_LIMIT,
    NoRoomError,
    OverLimitError,
    chunk_rows,
    spare_size,
)
from distgpu.runtime.results import Recipe, compute_chunk, preview_chunk
from distgpu.runtime.room import free_room
from distgpu.runtime.settings import JobSettings, memory_limit
from distgpu.runtime.shelves import runs

TILE_BYTES = 1 << 30
"""The most in a tile that is copied into a matrix in memory."""


class Tiling(NamedTuple):
    job: Job
    """The job of all the rows against one run of the others."""
    others: Input
    against: Callable[[Input], tuple[RowFunction, Array]]
    """Reads a run of the others, and gives the function and the model of its tiles."""


def require_tile_room(job: Job, others_name: str, lazily: bool) -> None:
    """Refuse a tile that cannot fit. A lazy one need only fit the limit, as it runs later."""
    if lazily and memory_limit() == math.inf:
        return
    rows = job.rows
    if is_dask(rows.data):  # its tasks are given arrays
        rows = Input(rows.name, placeholder(rows.shape, rows.dtype), Home.HOST)
    cause = (
        f"{others_name} is held {job.work.vectors:,} rows at a time, in "
        f"{format_bytes(job.work.model_bytes)} or more. Shorter parts of it would take less. "
    )
    try:
        preview_chunk(job._replace(rows=rows, work=job.work._replace(cause=cause)))
    except NoRoomError as refusal:
        if not lazily or isinstance(refusal, OverLimitError):
            raise refusal from None


def filled_matrix(tiling: Tiling) -> Array:
    """The whole matrix, on the device of the job's rows. Each run of the others is read once."""
    job, others, against = tiling
    shape, dtype = (job.rows.shape[0], others.shape[0]), job.precision.dtype
    is_on_gpu, size = job.rows.home is Home.DEVICE, math.prod(shape) * dtype.itemsize
    if size > (free := free_room(is_on_gpu)):
        raise NoRoomError(
            f"The {shape[0]:,} x {shape[1]:,} matrix needs {format_bytes(size)} of memory, and "
            f"only {spare_size(free)} is free."
        )
    matrix = get_backend("gpu" if is_on_gpu else "cpu").xp.empty(shape, dtype)
    tile_bytes = min(TILE_BYTES, memory_limit() / CHUNKS_A_LIMIT, (free - size) / CHUNKS_A_LIMIT)
    step = max(1, int(tile_bytes / job.work.result_bytes))

    def fill(run: range) -> None:
        function, model = against(others.part(run))
        for own in runs(range(shape[0]), step):
            place = slice(own.start, own.stop), slice(run.start, run.stop)
            (matrix[place],) = map_rows_lazily(job.part(own), function, model)

    for run in runs(range(shape[1]), job.work.vectors):
        fill(run)
    return matrix


def lazy_matrix(tiling: Tiling) -> Any:
    """A Dask array of tiles. A tile's task is made when needed, and reads stored rows itself."""
    import dask.array as da
    from dask.layers import ArraySliceDep

    job, others, against = tiling
    rows, others, settings = job.rows.on_host(), others.on_host(), JobSettings.current()
    step = chunk_rows(rows.shape[1] * rows.dtype.itemsize, job.work, settings.limit)
    shape = rows.shape[0], others.shape[0]
    chunks = da.core.normalize_chunks((step, job.work.vectors), shape)
    (rows, held_rows), (others, held_others) = map(_split, (rows, others), chunks)
    bare = Tiling(job._replace(rows=rows), others, against)
    return da.blockwise(
        partial(_tile, bare, settings),
        "ij",
        *(ArraySliceDep(chunks), "ij"),
        *(held_rows, None if held_rows is None else "ik"),
        *(held_others, None if held_others is None else "jk"),
        name=f"tiles-{uuid.uuid4().hex}",
        align_arrays=False,
        meta=np.empty((0, 0), job.precision.dtype),
    )


def _split(side: Input, sizes: tuple[int, ...]) -> tuple[Input, Any]:
    """What every task carries of a side, and the Dask array that brings its rows if none can."""
    import dask.array as da

    if isinstance(side.data, Dataset):
        return side, None
    if is_dask(side.data):
        held = side.checked().rechunk((sizes, -1))
    else:  # `from_array` would copy it
        name, cuts = f"runs-{uuid.uuid4().hex}", runs(range(side.shape[0]), sizes[0])
        parts = {(name, index, 0): side.part(run).data for index, run in enumerate(cuts)}
        held = da.Array(parts, name, (sizes, side.shape[1:]), side.data.dtype)
    return side._replace(data=None), held


def _tile(
    tiling: Tiling, settings: JobSettings, place: tuple[slice, slice], *given: Any
) -> np.ndarray:
    job, others, against = tiling
    rows, run = map(_part, (job.rows, others), place, given)
    with taking_turns():  # so that one run is held at a time
        function, model = against(run)
        return compute_chunk(Recipe(job._replace(rows=rows), function, settings), model)[0]


def _part(side: Input, own: slice, given: list[Array] | None) -> Input:
    if given is None:
        return side.part(range(own.start, own.stop))
    return Input(side.name, to_host(given[0]), Home.HOST, side.first_row + own.start)
