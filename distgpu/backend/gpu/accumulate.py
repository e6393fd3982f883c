"""Fixed-point sums of rows by cluster."""

import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.moves import LABEL_SHIFT, Moves
from distgpu.backend.gpu.rows import form_of, load_rows
from distgpu.backend.protocol import Array, Rows

TILES_A_RUN = tl.constexpr(4)
STRIPES = tl.constexpr(64)
"""Neighbouring programs start far apart in the moves, or all would add to the same few sums."""


@triton.jit
def _add_run(
    sums: tl.tensor,
    sizes: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    weights: tl.tensor,
    anchors: tl.tensor,
    moves: tl.tensor,
    position: tl.tensor,
    end: tl.tensor,
    chunk: tl.tensor,
    limbs: tl.tensor,
    n_clusters: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Add up a tile of one cluster's moves in int32, and then touch its sums once."""
    columns = chunk * FORM.lanes + tl.arange(0, FORM.lanes)
    inside = columns < FORM.width
    shrink = tl.load(anchors + columns, inside, 1.0)[None, :]
    while position < end:
        slots = position + tl.arange(0, FORM.tile_rows)
        if moves is None:
            leader, listed = position << 1, slots << 1
        else:
            leader, listed = tl.load(moves + position), tl.load(moves + slots, slots < end, 0)
        label = leader >> LABEL_SHIFT
        same = (slots < end) & (listed >> LABEL_SHIFT == label)
        ids = (tl.where(same, listed, leader) - (label << LABEL_SHIFT)) >> 1
        signs = tl.where(same, 1 - 2 * (listed & 1).to(tl.int32), 0)
        factors = signs.to(FORM.real)
        if weights is not None:
            factors *= tl.load(weights + ids)
        rest = load_rows(values, units, ids, columns, FORM) * factors[:, None] * shrink
        for limb in range(limbs):
            anchor = tl.load(anchors + (limb + 1) * FORM.width + columns, inside, 0.0)[None, :]
            rounded = rest + anchor
            rest -= rounded - anchor
            digits = rounded.to(FORM.bits, bitcast=True) - anchor.to(FORM.bits, bitcast=True)
            total = tl.sum(digits.to(tl.int32), 0).to(tl.int64)
            target = sums + (limb * n_clusters + label) * FORM.width + columns
            tl.atomic_add(target, total, inside, sem="relaxed")
        if sizes is not None:
            tl.atomic_add(sizes + label, tl.sum(signs).to(tl.int64), chunk == 0, sem="relaxed")
        position += tl.sum(same.to(tl.int32))


@Kernel
def _add_moves(
    sums: tl.tensor,
    sizes: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    weights: tl.tensor,
    anchors: tl.tensor,
    moves: tl.tensor,
    cursors: tl.tensor,
    last: tl.tensor,
    limbs: tl.tensor,
    n_clusters: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """`last` is the place of the number of moves in `cursors`, or with no moves the last row."""
    count = last + 1 if moves is None else tl.load(cursors + last)
    RUN: tl.constexpr = TILES_A_RUN * FORM.tile_rows
    stripe = tl.cdiv(count, RUN * STRIPES).to(tl.int32)
    for work in range(tl.program_id(0), stripe * STRIPES * FORM.chunks, tl.num_programs(0)):
        block, chunk = tl.cast(work, tl.int32) // FORM.chunks, tl.cast(work, tl.int32) % FORM.chunks
        start = (stripe * (block % STRIPES) + block // STRIPES).to(tl.int64) * RUN
        end = tl.minimum(start + RUN, count)
        _add_run(
            sums,
            sizes,
            values,
            units,
            weights,
            anchors,
            moves,
            start,
            end,
            chunk,
            limbs,
            n_clusters,
            FORM,
        )


def accumulate(
    sums: Array,
    sizes: Array | None,
    rows: Rows,
    weights: Array | None,
    anchors: Array,
    moves: Moves | None,
) -> None:
    form, (listed, cursors) = form_of(rows), moves or (None, None)
    last = len(rows.values if cursors is None else cursors) - 1
    programs = warp_programs(ceil_div(2 * len(rows.values), form.tile_rows) * form.chunks)
    arrays = sums, sizes, rows.values, rows.units, weights, anchors, listed, cursors
    _add_moves(programs, *arrays, last, *sums.shape[:2], FORM=form, num_warps=2)
