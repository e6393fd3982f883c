"""Decide which of the screen's winners are proven, and list the other rows."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.bounds import GROW, NOBODY, Bounds, at_least, pack, quads
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, append, form_of, listed, tile_slots
from distgpu.backend.gpu.screen import LANES, read_leader
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import (
    CENTRE_EDGE,
    CONTESTED,
    DOUBT,
    ERROR,
    FAILED,
    REACH,
    ROW_EDGE,
    SQUARE,
    THRESHOLD,
    UNPROVEN,
    score_error,
    threshold_for,
)
from distgpu.backend.protocol import Array

BLOCK = tl.constexpr(256)
NO_BOUNDS = Bounds()


@triton.jit
def _better_first(
    a: tl.tensor, a_id: tl.tensor, b: tl.tensor, b_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    swap = b > a
    return (
        tl.maximum(a, b),
        tl.where(swap, b_id, a_id),
        tl.minimum(a, b),
        tl.where(swap, a_id, b_id),
    )


@triton.jit
def _winner_error(
    row_errors: tl.tensor, y_edges: tl.tensor, label: tl.tensor, tied: tl.tensor
) -> tl.tensor:
    """How far the best score may be above the truth. After a tie, any lane may be the winner."""
    if y_edges.dtype.element_ty == tl.bfloat16:
        reaches, doubts = tl.zeros_like(row_errors), tl.zeros_like(row_errors)
        for lane in range(tl.max(tl.where(tied, LANES, 1))):
            edge = y_edges + (label + tl.where(tied, lane, 0)) * CENTRE_EDGE
            reaches = tl.maximum(reaches, tl.load(edge + REACH).to(tl.float32))
            doubts = tl.maximum(doubts, tl.load(edge + DOUBT).to(tl.float32))
        row_errors = score_error(row_errors, reaches, doubts)
    return row_errors


@Kernel
def _prove(
    labels: tl.tensor,
    unproven: tl.tensor,
    counters: tl.tensor,
    leaders: tl.tensor,
    x_edges: tl.tensor,
    y_edges: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    shortlists: tl.tensor,
    lows: tl.tensor,
    contested: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    centres: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    slots, exists = tile_slots(tl.program_id(0), count, BLOCK)
    ids = listed(order, slots)
    rest, nobody = tl.full((BLOCK,), -INFINITY, tl.float32), tl.full((BLOCK,), NOBODY, tl.int32)
    best, second, third, fourth = rest, rest, rest, rest
    best_id, second_id, third_id, fourth_id = nobody, nobody, nobody, nobody
    for part in range(parts):
        score, centre, runner_up = read_leader(leaders, part, slots, count)
        best, best_id, score, centre = _better_first(best, best_id, score, centre)
        second, second_id, score, centre = _better_first(second, second_id, score, centre)
        third, third_id, score, centre = _better_first(third, third_id, score, centre)
        fourth, fourth_id, score, centre = _better_first(fourth, fourth_id, score, centre)
        rest = tl.maximum(rest, tl.maximum(score, runner_up))

    x_edges += ids * ROW_EDGE
    squares = tl.load(x_edges + SQUARE)
    # An all-zero row is as far from every centre, and after a NaN no score means anything.
    settled = (squares < 0) | (tl.load(counters + FAILED) != 0)
    tied = ~settled & (rest == best)
    label = tl.where(settled, 0, tl.where(tied, best_id & -LANES, best_id))
    errors = _winner_error(tl.load(x_edges + ERROR), y_edges, label, tied)
    threshold, farthest = threshold_for(best, errors, squares, FORM, PRODUCT)
    doubtful = exists & ~settled & (tl.maximum(second, rest) >= threshold)

    tl.store(labels + ids, label, exists)
    if shortlists is None:
        # The winner of an unproven row may yet turn out to be one of the others.
        rest = tl.where(doubtful, best, tl.maximum(second, rest))
    else:
        four = pack(best_id, second_id, third_id, fourth_id)
        tl.store(quads(shortlists, ids), tl.where(four < centres, four, NOBODY), exists[:, None])
        low = at_least(pack(best, second, third, fourth), squares[:, None], FORM)
        tl.store(quads(lows, ids), low, exists[:, None])
        append(contested, counters + CONTESTED, ids, doubtful & (rest < threshold))
        doubtful &= rest >= threshold
    if bounds is not None:
        upper = tl.where(settled, INFINITY, tl.sqrt(farthest) * GROW)
        own = pack(upper, upper, at_least(rest, squares, FORM), squares)
        tl.store(quads(bounds, ids), own, exists[:, None])
    tl.store(x_edges + THRESHOLD, threshold, doubtful)
    append(unproven, counters + UNPROVEN, ids, doubtful)


def prove(
    search: Search,
    leaders: Array,
    order: Array | None = None,
    bounds: Bounds = NO_BOUNDS,
    contested: Array | None = None,
) -> Array:
    """Store the winners, and return a list of unproven rows whose length is in the counters.

    With shortlists, a row whose rivals are all on its own goes to `contested` instead.
    """
    parts, _, count = leaders.shape
    unproven = cp.empty(count, np.int64)
    _prove(
        ceil_div(count, BLOCK.value),
        *(search.labels, unproven, search.counters, leaders, search.x.edges, search.y.edges),
        *(order, *bounds, contested, count, parts, search.y.length),
        FORM=form_of(search.rows),
        PRODUCT=search.metric.product,
    )
    return unproven
