"""Fixed-point sums of rows by cluster."""

import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.moves import LABEL_SHIFT
from distgpu.backend.gpu.rows import form_of, load_rows
from distgpu.backend.protocol import Array, Rows

TILES_A_PROGRAM = tl.constexpr(4)
STRIPES = tl.constexpr(64)
"""Neighbouring programs start far apart in the moves, or all would add to the same few sums."""


@Kernel
def _add_moves(
    sums: tl.tensor,
    sizes: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    weights: tl.tensor,
    anchors: tl.tensor,
    moves: tl.tensor,
    count: tl.tensor,
    limbs: tl.tensor,
    n_clusters: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add up a tile of one cluster's moves in int32, and then touch its sums once."""
    chunk = tl.program_id(0) % FORM.chunks
    columns = chunk * FORM.lanes + tl.arange(0, FORM.lanes)
    inside = columns < FORM.width
    block, blocks = tl.program_id(0) // FORM.chunks, tl.num_programs(0) // FORM.chunks
    block = block % STRIPES * (blocks // STRIPES) + block // STRIPES
    position = block.to(tl.int64) * (ROWS * TILES_A_PROGRAM)
    end = tl.minimum(position + ROWS * TILES_A_PROGRAM, count)
    shrink = tl.load(anchors + columns, inside, 1.0)[None, :]
    while position < end:
        slots = position + tl.arange(0, ROWS)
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


def accumulate(
    sums: Array,
    sizes: Array | None,
    rows: Rows,
    weights: Array | None,
    anchors: Array,
    moves: Array | None,
) -> None:
    form, count = form_of(rows), len(rows.values if moves is None else moves)
    stripe = ceil_div(count, form.tile_rows * TILES_A_PROGRAM.value * STRIPES.value)
    programs = stripe * STRIPES.value * form.chunks
    arrays = sums, sizes, rows.values, rows.units, weights, anchors, moves
    _add_moves(
        programs, *arrays, count, *sums.shape[:2], FORM=form, ROWS=form.tile_rows, num_warps=2
    )
