"""List the rows that changed their cluster, by a counting sort."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import tile_slots
from distgpu.backend.protocol import MOVE_LABEL_SHIFT, Array

LABEL_SHIFT = tl.constexpr(MOVE_LABEL_SHIFT)
BLOCK = tl.constexpr(512)
BUCKETS = 1 << 14
"""With fewer clusters each gets several buckets, or their counters would be fought over."""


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


def list_moves(labels: Array, previous: Array | None, n_clusters: int) -> Array:
    copies = 1 << (BUCKETS // n_clusters | 1).bit_length() - 1
    programs, sizes = ceil_div(len(labels), BLOCK.value), cp.zeros(n_clusters * copies, np.int64)
    _sort_moves(programs, sizes, sizes, labels, previous, len(labels), copies, 1)
    ends = sizes.cumsum()
    moves = cp.empty(int(ends[-1]), np.int64)
    _sort_moves(programs, moves, ends, labels, previous, len(labels), copies, -1)
    return moves
