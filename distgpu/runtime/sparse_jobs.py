"""Compare sparse rows with others, in blocks of rows that fit the device."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from distgpu.backend.arrays import on_gpu, runs_within, to_gpu, to_host
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.backend.sparse import ENTRY_BYTES, ROW_BYTES, SparseRows, with_postings
from distgpu.runtime.inputs import Origin
from distgpu.runtime.memory import CHUNK_BYTES, NoRoomError, OverLimitError, Room
from distgpu.runtime.results import taking_turns
from distgpu.runtime.room import SMALL_BYTES, gpu_room, measure_room
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.runtime.sparse_inputs import SparseInput

BLOCK_PAIRS = 1 << 28
"""A longer block would save nothing."""


class Comparison(NamedTuple):
    view: Callable[[Backend, SparseRows, Origin], SparseRows]
    """Called once on the other rows, and on each block."""
    compare: Callable[[Backend, SparseRows, SparseRows], tuple[Array, ...]]
    """Gives a block's rows of each result."""
    dtypes: tuple[np.dtype, ...]
    """Of the results. Rows are loaded as the first."""
    columns: int
    """Of each result."""
    pair_bytes: int
    """The most that `compare` takes for each pair."""
    advice: str
    """What to do if the results do not fit."""

    @property
    def row_bytes(self) -> int:
        return self.columns * sum(dtype.itemsize for dtype in self.dtypes)

    def viewed(self, backend: Backend, rows: SparseInput) -> SparseRows:
        return self.view(backend, rows.load(backend, self.dtypes[0]), rows.origin)

    def posted(self, backend: Backend, others: SparseInput) -> SparseRows:
        rows = self.viewed(backend, others)
        # With fills, what a column adds depends on both rows even where only one has it.
        return with_postings(backend.xp, rows) if rows.fills is None else rows


def compare_sparse(rows: SparseInput, others: SparseInput, comparison: Comparison) -> list[Array]:
    """The whole results, on the device that has `rows`."""
    name, is_on_gpu = resolve_backend(backend_setting()), on_gpu(rows.values)
    backend, blocks = get_backend(name), _plan(rows, others, comparison, name, lazily=False)
    posted = comparison.posted(backend, others)

    def parts(own: range) -> list[Array]:
        is_others = rows is others and len(blocks) == 1
        block = posted if is_others else comparison.viewed(backend, rows.part(own))
        found = comparison.compare(backend, block, posted)
        return [to_gpu(part) if is_on_gpu else to_host(part) for part in found]

    if len(blocks) == 1:
        return parts(blocks[0])
    results = empty_results(rows, comparison)

    def fill(own: range) -> None:
        for result, part in zip(results, parts(own), strict=True):
            result[own.start : own.stop] = part

    for own in blocks:
        fill(own)
    return results


def compare_sparse_lazily(rows: SparseInput, others: SparseInput, comparison: Comparison) -> Any:
    """The first result, as a Dask array."""
    import dask.array as da

    backend, name = resolve_backend(backend_setting()), f"sparse-{uuid.uuid4().hex}"
    blocks, rows = _plan(rows, others, comparison, backend, lazily=True), rows.on_host()
    posted = comparison.posted(get_backend(backend), others).moved(to_host)
    tasks: dict[Any, Any] = {f"others-{name}": posted}
    for index, own in enumerate(blocks):
        task = partial(_chunk, comparison, backend, rows.part(own))
        tasks[name, index, 0] = task, f"others-{name}"
    chunks = tuple(map(len, blocks)), (comparison.columns,)
    return da.Array(tasks, name, chunks, meta=np.empty((0, 0), comparison.dtypes[0]))


def _chunk(comparison: Comparison, name: str, rows: SparseInput, others: SparseRows) -> np.ndarray:
    backend = get_backend(name)
    with taking_turns():
        block = comparison.viewed(backend, rows)
        return to_host(comparison.compare(backend, block, others.moved(backend.asarray))[0])


def empty_results(rows: SparseInput, comparison: Comparison) -> list[Array]:
    name, shape = "gpu" if on_gpu(rows.values) else "cpu", (rows.shape[0], comparison.columns)
    _require_room(shape[0], comparison, _room(rows, name).device)
    return [get_backend(name).xp.empty(shape, dtype) for dtype in comparison.dtypes]


def _require_room(count: int, comparison: Comparison, free: float) -> None:
    if (size := count * comparison.row_bytes) > free:
        raise NoRoomError(
            f"The {count:,} x {comparison.columns:,} result needs {format_bytes(size)} of "
            f"memory, and only {format_bytes(int(max(free, 0)))} is free. {comparison.advice}"
        )


def held_parts(others: SparseInput, comparison: Comparison) -> list[range]:
    """Runs of the other rows that each leave half of the memory for the rows that meet them."""
    costs = np.diff(others.offsets) * float(ENTRY_BYTES) + (ROW_BYTES + comparison.pair_bytes)
    room = (
        Room() if costs.sum() < SMALL_BYTES else _room(others, resolve_backend(backend_setting()))
    )
    return runs_within(np.cumsum(costs), min(memory_limit(), room.device) / 2)


def _plan(
    rows: SparseInput, others: SparseInput, comparison: Comparison, backend: str, lazily: bool
) -> list[range]:
    count, length = rows.shape[0], others.shape[0]
    held = len(others.values) * ENTRY_BYTES + length * ROW_BYTES
    row_bytes = ROW_BYTES + length * comparison.pair_bytes
    # In floats, since a matrix that is about to be refused may have any size.
    costs = np.diff(rows.offsets) * float(ENTRY_BYTES) + row_bytes
    least, limit = held + costs.max(), memory_limit()
    need = f"This job needs at least {format_bytes(math.ceil(least * 1.01))} of memory"
    need += f" for all of {others.name} and the longest row of {rows.name}"
    if least > limit:
        raise OverLimitError(
            f"{need}, and the limit is {format_bytes(int(limit))}. Raise distgpu.memory-limit."
        )
    room = Room() if held + costs.sum() < SMALL_BYTES else _room(rows, backend)
    if least > room.device:
        raise NoRoomError(f"{need}, and only {format_bytes(int(max(room.device, 0)))} is free.")

    result_row = comparison.row_bytes
    result = 0 if lazily else count * result_row
    is_beside = backend == "cpu" or on_gpu(rows.values)
    _require_room(count * (not lazily), comparison, room.device - least if is_beside else room.host)
    budget = min(limit, room.device - result * is_beside) - held
    if not is_beside:  # a block's part is on the host twice for a moment
        budget = min(budget, (room.host - result) * row_bytes / result_row)
    most_rows = CHUNK_BYTES // result_row if lazily else BLOCK_PAIRS // length
    return runs_within(np.cumsum(costs), budget, most_rows)


def _room(rows: SparseInput, backend: str) -> Room:
    """Measuring the host takes time, and work that stays on a GPU needs none of its memory."""
    if backend == "gpu" and on_gpu(rows.values):
        return Room(gpu_room())
    return measure_room(backend)
