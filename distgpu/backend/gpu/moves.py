"""List the rows that changed their cluster, by a counting sort."""

from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import tile_slots
from distgpu.backend.protocol import MOVE_LABEL_SHIFT, Array

LABEL_SHIFT = tl.constexpr(MOVE_LABEL_SHIFT)
BLOCK, SCAN = tl.constexpr(512), tl.constexpr(4096)
BUCKETS = 1 << 14
"""With fewer clusters each gets several buckets, or their counters would be fought over."""


class Moves(NamedTuple):
    """Room for every possible move. How many there are stays on the device, to save a wait."""

    listed: Array
    cursors: Array


@triton.jit
def _deal(
    moves: tl.tensor,
    cursors: tl.tensor,
    labels: tl.tensor,
    ids: tl.tensor,
    moved: tl.tensor,
    copies: tl.tensor,
    step: tl.tensor,
    LEAVING: tl.constexpr,
) -> None:
    buckets = labels * copies + (ids & (copies - 1))
    slots = tl.atomic_add(cursors + buckets, step, moved, sem="relaxed") - 1
    tl.store(
        moves + slots, labels.to(tl.int64) << LABEL_SHIFT | ids << 1 | LEAVING, moved & (step < 0)
    )


@Kernel
def _sort_moves(
    moves: tl.tensor,
    cursors: tl.tensor,
    labels: tl.tensor,
    previous: tl.tensor,
    count: tl.tensor,
    copies: tl.tensor,
    step: tl.tensor,
) -> None:
    """With a step of 1, count each bucket's moves. With -1, fill each bucket from its end."""
    ids, moved = tile_slots(tl.program_id(0), count, BLOCK)
    new = tl.load(labels + ids)
    if previous is not None:
        old = tl.load(previous + ids)
        moved &= new != old
        _deal(moves, cursors, old, ids, moved, copies, step, 1)
    _deal(moves, cursors, new, ids, moved, copies, step, 0)


@Kernel
def _running_totals(sizes: tl.tensor, count: tl.tensor) -> None:
    total = tl.zeros((), tl.int64)
    for first in range(0, count, SCAN):
        slots = first + tl.arange(0, SCAN)
        counts = tl.load(sizes + slots, slots < count, 0)
        tl.store(sizes + slots, total + tl.cumsum(counts), slots < count)
        total += tl.sum(counts)


def list_moves(labels: Array, previous: Array | None, n_clusters: int) -> Moves:
    copies = _copies(n_clusters)
    # The spare last bucket stays empty, so its running total is the number of moves.
    cursors = cp.zeros(n_clusters * copies + 1, np.int64)
    listed = cp.empty(len(labels) * (1 if previous is None else 2), np.int64)
    programs, arrays = ceil_div(len(labels), BLOCK.value), (listed, cursors, labels, previous)
    _sort_moves(programs, *arrays, len(labels), copies, 1)
    _running_totals(1, cursors, len(cursors), num_warps=16)
    _sort_moves(programs, *arrays, len(labels), copies, -1)
    return Moves(listed, cursors)


def count_labels(labels: Array, n_clusters: int) -> np.ndarray:
    """The first step of the sort, which lists nothing."""
    copies, programs = _copies(n_clusters), ceil_div(len(labels), BLOCK.value)
    counts = cp.zeros((n_clusters, copies), np.int64)
    _sort_moves(programs, counts, counts, labels, None, len(labels), copies, 1)
    return to_host(counts).sum(axis=1)


def _copies(n_clusters: int) -> int:
    return 1 << (BUCKETS // n_clusters | 1).bit_length() - 1
