"""Decide which of the screen's winners are proven, and list the other rows."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, Form, append, listed, tile_slots
from distgpu.backend.gpu.screen import LANES, read_leaders
from distgpu.backend.gpu.sketch import (
    CENTRE_EDGE,
    DOUBT,
    ERROR,
    FAILED,
    REACH,
    ROW_EDGE,
    SQUARE,
    THRESHOLD,
    UNPROVEN,
    Sketch,
    square_error,
)
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array

BLOCK = tl.constexpr(512)


@triton.jit
def at_least(scores: tl.tensor, squares: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The shortest distance that upper bounds on scores allow."""
    return tl.sqrt(tl.maximum(squares * (1 - square_error(FORM)) - 2 * scores, 0.0))


@Kernel
def _prove(
    labels: tl.tensor,
    bounds: tl.tensor,
    unproven: tl.tensor,
    counters: tl.tensor,
    leaders: tl.tensor,
    x_edges: tl.tensor,
    y_edges: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    spans: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    slots, exists = tile_slots(tl.program_id(0), count, BLOCK)
    ids = listed(order, slots)
    best, second, label = read_leaders(leaders, slots, spans)
    x_edges += ids * ROW_EDGE
    errors, squares = tl.load(x_edges + ERROR), tl.load(x_edges + SQUARE)
    # An all-zero row is as far from every centre, and after a NaN no score means anything.
    settled = (squares < 0) | (tl.load(counters + FAILED) != 0)
    # After a tie the screen knows only a run of lanes that holds a winner.
    tied = ~settled & (second == best)
    label = tl.where(settled, 0, tl.where(tied, label & -LANES, label))

    if y_edges.dtype.element_ty == tl.bfloat16:
        reaches, doubts = tl.zeros_like(best), tl.zeros_like(best)
        for lane in range(tl.max(tl.where(tied, LANES, 1))):
            edge = y_edges + (label + tl.where(tied, lane, 0)) * CENTRE_EDGE
            reaches = tl.maximum(reaches, tl.load(edge + REACH).to(tl.float32))
            doubts = tl.maximum(doubts, tl.load(edge + DOUBT).to(tl.float32))
        errors = 2.01 * errors * reaches + doubts
    threshold = tl.where(squares < INFINITY, best - errors - tl.abs(best) * 2.0**-21, -INFINITY)
    if not PRODUCT:
        # A rival within the reference's own rounding could still tie, or win.
        farthest = squares * (1 + square_error(FORM)) - 2 * threshold
        threshold -= farthest * FORM.precision.error
    proven = settled | (second < threshold)

    tl.store(labels + ids, label, exists)
    tl.store(x_edges + THRESHOLD, threshold, exists & ~proven)
    append(unproven, counters + UNPROVEN, ids, exists & ~proven)
    if bounds is not None:
        lower = at_least(tl.where(proven, second, best), squares, FORM)
        tl.store(bounds + 2 * ids, tl.where(settled, 0.0, tl.sqrt(farthest)), exists)
        tl.store(bounds + 2 * ids + 1, lower, exists)


def prove(
    labels: Array,
    leaders: Array,
    rows: Sketch,
    centres: Sketch,
    counters: Array,
    form: Form,
    metric: Metric,
    order: Array | None = None,
    bounds: Array | None = None,
) -> Array:
    """Store the winners, and return a list of unproven rows whose length is in the counters.

    `bounds` gets an upper bound on each row's distance to its centre, and a lower one to the rest.
    """
    count, spans, _ = leaders.shape
    unproven = cp.empty(count, np.int64)
    arrays = labels, bounds, unproven, counters, leaders, rows.edges, centres.edges, order
    _prove(ceil_div(count, BLOCK.value), *arrays, count, spans, FORM=form, PRODUCT=metric.product)
    return unproven
