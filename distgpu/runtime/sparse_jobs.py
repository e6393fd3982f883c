"""Compare sparse rows with others, in blocks of rows that fit the device."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from distgpu.backend.arrays import on_gpu, to_gpu, to_host
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.backend.sparse import ENTRY_BYTES, PAIR_BYTES, ROW_BYTES, SparseRows
from distgpu.runtime.inputs import Origin
from distgpu.runtime.memory import CHUNK_BYTES, NoRoomError, OverLimitError, Room
from distgpu.runtime.results import taking_turns
from distgpu.runtime.room import SMALL_BYTES, measure_room
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.runtime.sparse_inputs import SparseInput

BLOCK_PAIRS = 1 << 28
"""A longer block would save nothing."""


class Comparison(NamedTuple):
    prepare: Callable[[Backend, SparseRows, Origin], SparseRows]
    """Called once, on the other rows."""
    compare: Callable[[Backend, SparseRows, Origin, SparseRows], Array]
    """Gives a block's part of the matrix."""


def compare_sparse(
    rows: SparseInput, others: SparseInput, comparison: Comparison, lazily: bool
) -> Any:
    """The whole matrix where `rows` are, or `lazily` as a Dask array."""
    name, dtype = resolve_backend(backend_setting()), precision_for(rows.dtype, others.dtype).dtype
    backend, shape = get_backend(name), (rows.shape[0], others.shape[0])
    blocks = _plan(rows, others, name, dtype, lazily)
    prepared = comparison.prepare(backend, others.load(backend, dtype), others.origin)
    if lazily:
        task = partial(_chunk, comparison, name, dtype)
        return _lazy_matrix(task, rows.on_host(), prepared.moved(to_host), blocks, dtype)

    def part(own: range) -> Array:
        found = _block(comparison, backend, dtype, rows.part(own), prepared)
        return to_gpu(found) if on_gpu(rows.values) else to_host(found)

    if len(blocks) == 1:
        return part(blocks[0])
    out = get_backend("gpu" if on_gpu(rows.values) else "cpu").xp.empty(shape, dtype)
    for own in blocks:
        out[own.start : own.stop] = part(own)
    return out


def _block(
    comparison: Comparison, backend: Backend, dtype: np.dtype, rows: SparseInput, others: SparseRows
) -> Array:
    return comparison.compare(backend, rows.load(backend, dtype), rows.origin, others)


def _chunk(
    comparison: Comparison, name: str, dtype: np.dtype, rows: SparseInput, others: SparseRows
) -> np.ndarray:
    backend = get_backend(name)
    with taking_turns():
        return to_host(_block(comparison, backend, dtype, rows, others.moved(backend.asarray)))


def _lazy_matrix(
    task: Callable[..., np.ndarray],
    rows: SparseInput,
    others: SparseRows,
    blocks: list[range],
    dtype: np.dtype,
) -> Any:
    import dask.array as da

    name = f"sparse-{uuid.uuid4().hex}"
    tasks: dict[Any, Any] = {f"others-{name}": others}
    for index, own in enumerate(blocks):
        tasks[name, index, 0] = partial(task, rows.part(own)), f"others-{name}"
    chunks = tuple(map(len, blocks)), (len(others),)
    return da.Array(tasks, name, chunks, meta=np.empty((0, 0), dtype))


def _plan(
    rows: SparseInput, others: SparseInput, backend: str, dtype: np.dtype, lazily: bool
) -> list[range]:
    count, length = rows.shape[0], others.shape[0]
    held = len(others.values) * ENTRY_BYTES + length * ROW_BYTES
    # In floats, since a matrix that is about to be refused may have any size.
    costs = np.diff(rows.offsets) * float(ENTRY_BYTES) + (ROW_BYTES + length * PAIR_BYTES)
    least, limit = held + costs.max(), memory_limit()
    need = f"This job needs at least {format_bytes(math.ceil(least * 1.01))} of memory"
    need += f" for all of {others.name} and the longest row of {rows.name}"
    if least > limit:
        raise OverLimitError(
            f"{need}, and the limit is {format_bytes(int(limit))}. Raise distgpu.memory-limit."
        )
    room = Room() if held + costs.sum() < SMALL_BYTES else measure_room(backend)
    if least > room.device:
        raise NoRoomError(f"{need}, and only {format_bytes(int(max(room.device, 0)))} is free.")

    result = 0 if lazily else count * length * dtype.itemsize
    is_beside = backend == "cpu" or on_gpu(rows.values)
    if result > (free := room.device - least if is_beside else room.host):
        raise NoRoomError(
            f"The {count:,} x {length:,} matrix needs {format_bytes(result)} of memory, and only "
            f"{format_bytes(int(max(free, 0)))} is free. Pass out=PATH, which writes it "
            "to Zarr block by block."
        )
    budget = min(limit, room.device - result * is_beside) - held
    if not is_beside:  # a block's part is on the host twice for a moment
        budget = min(budget, (room.host - result) * PAIR_BYTES / dtype.itemsize)
    pairs = CHUNK_BYTES // dtype.itemsize if lazily else BLOCK_PAIRS
    return _cut(np.cumsum(costs), budget, max(1, pairs // length))


def _cut(costs_so_far: np.ndarray, budget: float, most_rows: int) -> list[range]:
    blocks, start = [], 0
    while start < len(costs_so_far):
        spent = costs_so_far[start - 1] if start else 0
        fitting = int(np.searchsorted(costs_so_far, spent + budget, side="right"))
        blocks.append(range(start, max(start + 1, min(fitting, start + most_rows))))
        start = blocks[-1].stop
    return blocks
