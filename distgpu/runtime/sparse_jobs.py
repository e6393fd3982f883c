"""Compare sparse rows with others, in blocks of rows that fit the device."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from dask.utils import format_bytes

from distgpu.backend.arrays import on_gpu, runs_within, to_gpu, to_host
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.backend.sparse import ENTRY_BYTES, ROW_BYTES, SparseRows, with_postings
from distgpu.runtime.alone import taking_turns
from distgpu.runtime.inputs import Home, Input, Origin, is_dask
from distgpu.runtime.memory import (
    CHUNK_BYTES,
    CHUNKS_A_LIMIT,
    NoRoomError,
    OverLimitError,
    Room,
    needed_size,
    spare_size,
)
from distgpu.runtime.results import as_columns
from distgpu.runtime.room import SMALL_BYTES, gpu_room, measure_room
from distgpu.runtime.shelves import runs
from distgpu.runtime.sparse_inputs import SparseInput, from_dense

BLOCK_PAIRS = 1 << 28
"""A longer block would save nothing."""
LEAST_SEARCHED_ROWS = 4096
"""A chunk of a search makes all the other rows ready anew, which fewer would not pay for."""
CHUNK_ENTRY_BYTES = 16

Answer: TypeAlias = Callable[[SparseInput], tuple[Array, ...]]


class Comparison(NamedTuple):
    view: Callable[[Backend, SparseRows, Origin], SparseRows]
    """Called once on the other rows, and on each block."""
    compare: Callable[[Backend, SparseRows, SparseRows], tuple[Array, ...]]
    """Gives a block's rows of each result."""
    dtypes: tuple[np.dtype, ...]
    """The results' types. Rows are loaded as the first."""
    columns: int
    """The width of each result."""
    pair_bytes: int
    """The most that `compare` takes for each pair."""
    advice: str
    """What to do if the results do not fit."""
    backend: str
    limit: float
    """The caller's settings, which a worker does not share."""

    @property
    def row_bytes(self) -> int:
        return self.columns * sum(dtype.itemsize for dtype in self.dtypes)

    def viewed(self, backend: Backend, rows: SparseInput) -> SparseRows:
        return self.view(backend, rows.load(backend, self.dtypes[0]), rows.origin)

    def posted(self, backend: Backend, others: SparseInput) -> SparseRows:
        return with_postings(backend.xp, self.viewed(backend, others))


def compare_sparse(rows: SparseInput, others: SparseInput, comparison: Comparison) -> list[Array]:
    """The whole results, on the device that has `rows`."""
    name, is_on_gpu = resolve_backend(comparison.backend), on_gpu(rows.values)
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


def compare_sparse_lazily(
    rows: SparseInput | Input, others: SparseInput, comparison: Comparison
) -> tuple[Any, ...]:
    """The results as Dask arrays. The other rows are made ready once, for all the chunks."""
    backend = resolve_backend(comparison.backend)
    blocks = _plan(rows, others, comparison, backend, lazily=True)
    posted = comparison.posted(get_backend(backend), others).moved(to_host)
    return _as_chunks(rows, blocks, partial(_compared, comparison, backend, posted), comparison)


def _compared(
    comparison: Comparison, name: str, others: SparseRows, rows: SparseInput
) -> tuple[Array, ...]:
    backend = get_backend(name)
    block = comparison.viewed(backend, rows)
    return comparison.compare(backend, block, others.moved(backend.asarray))


def search_sparse_lazily(
    rows: SparseInput | Input, search: Answer, length: int, comparison: Comparison
) -> tuple[Any, ...]:
    """Dask arrays from a search among so many rows, which plans its own memory for each chunk."""
    most = min(CHUNK_BYTES, comparison.limit / CHUNKS_A_LIMIT)
    longest = max(LEAST_SEARCHED_ROWS, BLOCK_PAIRS // length)
    blocks = _runs(rows, CHUNK_ENTRY_BYTES, comparison.row_bytes, most, longest)
    return _as_chunks(rows, blocks, search, comparison)


def _as_chunks(
    rows: SparseInput | Input, blocks: list[range], answer: Answer, comparison: Comparison
) -> tuple[Any, ...]:
    from dask.highlevelgraph import HighLevelGraph

    name, sizes, rows = f"sparse-{uuid.uuid4().hex}", tuple(map(len, blocks)), rows.on_host()
    held = []
    if isinstance(rows, Input) and is_dask(rows.data):
        held.append(rows.checked().rechunk((sizes, -1)))
    tasks: dict[Any, Any] = {f"answer-{name}": answer}
    for index, own in enumerate(blocks):
        part = Input(rows.name, None, Home.HOST, own.start) if held else rows.part(own)
        given = [(array.name, index, 0) for array in held]
        tasks[name, index] = partial(_chunk, part), f"answer-{name}", *given
    results = [np.dtype((dtype, (comparison.columns,))) for dtype in comparison.dtypes]
    return as_columns(HighLevelGraph.from_collections(name, tasks, held), name, sizes, results)


def _chunk(rows: Any, answer: Answer, *given: Array) -> list[np.ndarray]:
    with taking_turns():
        if isinstance(rows, Input):
            dense = to_host(given[0]) if given else rows.in_memory()
            rows = from_dense(rows.origin(), dense)
        return list(map(to_host, answer(rows)))


def empty_results(rows: SparseInput, comparison: Comparison) -> list[Array]:
    name, shape = "gpu" if on_gpu(rows.values) else "cpu", (rows.shape[0], comparison.columns)
    _require_room(shape[0], comparison, _room(rows, name).device)
    return [get_backend(name).xp.empty(shape, dtype) for dtype in comparison.dtypes]


def _require_room(count: int, comparison: Comparison, free: float) -> None:
    if (size := count * comparison.row_bytes) > free:
        raise NoRoomError(
            f"The {count:,} x {comparison.columns:,} result needs {format_bytes(size)} of "
            f"memory, and only {spare_size(free)} is free. {comparison.advice}"
        )


def held_parts(others: SparseInput, comparison: Comparison) -> list[range]:
    """Runs of the other rows that each leave half of the memory for the rows that meet them."""
    costs = np.diff(others.offsets) * float(ENTRY_BYTES) + (ROW_BYTES + comparison.pair_bytes)
    is_small = costs.sum() < SMALL_BYTES
    room = Room() if is_small else _room(others, resolve_backend(comparison.backend))
    return runs_within(np.cumsum(costs), min(comparison.limit, room.device) / 2)


def _runs(
    rows: SparseInput | Input, entry_bytes: int, row_bytes: int, most: float, longest: int
) -> list[range]:
    """Runs of rows that take up to `most` bytes. Rows that are not yet read count as dense."""
    if isinstance(rows, Input):
        step = min(longest, most / (rows.shape[1] * entry_bytes + row_bytes))
        return list(runs(range(rows.shape[0]), max(1, int(step))))
    costs = np.diff(rows.offsets) * float(entry_bytes) + row_bytes
    return runs_within(np.cumsum(costs), most, longest)


def _plan(
    rows: SparseInput | Input,
    others: SparseInput,
    comparison: Comparison,
    backend: str,
    lazily: bool,
) -> list[range]:
    count, length = rows.shape[0], others.shape[0]
    held = len(others.values) * ENTRY_BYTES + length * ROW_BYTES
    row_bytes = ROW_BYTES + length * comparison.pair_bytes
    if isinstance(rows, Input):
        longest, entries = rows.shape[1], math.prod(rows.shape)
    else:
        longest, entries = int(np.diff(rows.offsets).max()), len(rows.values)
    least, limit = held + longest * ENTRY_BYTES + row_bytes, comparison.limit
    need = f"This job needs at least {needed_size(least)} of memory"
    need += f" for all of {others.name} and the longest row of {rows.name}"
    if least > limit:
        raise OverLimitError(
            f"{need}, and the limit is {spare_size(limit)}. Raise distgpu.memory-limit."
        )
    is_small = held + entries * ENTRY_BYTES + count * row_bytes < SMALL_BYTES
    room = Room() if is_small else _room(rows, backend)
    if least > room.device:
        raise NoRoomError(f"{need}, and only {spare_size(room.device)} is free.")

    result_row = comparison.row_bytes
    result = 0 if lazily else count * result_row
    is_beside = backend == "cpu" or _is_on_gpu(rows)
    _require_room(count * (not lazily), comparison, room.device - least if is_beside else room.host)
    budget = min(limit, room.device - result * is_beside) - held
    if not is_beside:  # a block's part is on the host twice for a moment
        budget = min(budget, (room.host - result) * row_bytes / result_row)
    most_rows = CHUNK_BYTES // result_row if lazily else BLOCK_PAIRS // length
    return _runs(rows, ENTRY_BYTES, row_bytes, budget, most_rows)


def _is_on_gpu(rows: SparseInput | Input) -> bool:
    return isinstance(rows, SparseInput) and on_gpu(rows.values)


def _room(rows: SparseInput | Input, backend: str) -> Room:
    """Measuring the host takes time, and work that stays on a GPU needs none of its memory."""
    if backend == "gpu" and _is_on_gpu(rows):
        return Room(gpu_room())
    return measure_room(backend)
