"""From a sample of the others, a score that each row's k nearest must all reach."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.bisection import crew_for, kth_cost
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, Form, tile_slots
from distgpu.backend.gpu.scores import Others, hold, scores_at
from distgpu.backend.gpu.screen import LANES, limited
from distgpu.backend.gpu.sketch import (
    CENTRE_EDGE,
    DOUBT,
    HUGE,
    REACH,
    ROW_EDGE,
    SQUARE,
    THRESHOLD,
    Sketch,
    threshold_for,
)
from distgpu.backend.gpu.tiles import Tiles
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array

LANES_A_NEIGHBOUR = 4
"""With so many lanes, few of a row's best share one."""


@Kernel
def _sample(
    costs: tl.tensor,
    x: tl.tensor,
    x_edges: tl.tensor,
    y: tl.tensor,
    y_edges: tl.tensor,
    y_units: tl.tensor,
    frame: tl.tensor,
    counters: tl.tensor,
    limits: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    spans: tl.tensor,
    stride: tl.tensor,
    TILES: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """Of every `stride`-th tile of the others, each lane's best lower bound, negated."""
    span, spans = (tl.program_id(0) % spans).to(tl.int32), spans.to(tl.int32)
    slots, exists = tile_slots(tl.program_id(0) // spans, count, TILES.rows)
    held, edge = hold(x, x_edges, slots, TILES, ROUNDING)
    if limits is not None:
        own_limits = tl.load(limits + slots).to(tl.int32)
        length = tl.max(own_limits)
    part, edge = tl.arange(0, CENTRE_EDGE)[None, :], edge.to(tl.float32)
    edge = tl.where(part == REACH, edge * (-1 - 2.0**-5), tl.where(part == DOUBT, -1.0, edge))
    edge, step = edge.to(tl.bfloat16), stride.to(tl.int32) * TILES.centres
    best = tl.full((TILES.rows, LANES), -INFINITY, tl.float32)
    for start in range(span * step, length.to(tl.int32), spans * step):
        scores = scores_at(
            held, edge, y, y_edges, y_units, frame, counters, start, length, TILES, ROUNDING
        )
        if limits is not None:
            scores = limited(scores, start, own_limits)
        scores = tl.reshape(scores, (TILES.rows, TILES.centres // LANES, LANES))
        best = tl.maximum(best, tl.max(scores, 1))
    starts = costs + (slots * spans + span) * LANES
    tl.store(starts[:, None] + tl.arange(0, LANES)[None, :], -best, exists[:, None])


@triton.jit
def kth_threshold(
    costs: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    row_edge: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """From negated lower bounds on the scores of distinct others. Padding never reaches it."""
    k, squares = k.to(tl.int32), tl.load(row_edge + SQUARE)
    cost, _ = kth_cost(costs, count, k, k + k // 16, CHUNK)
    threshold, _ = threshold_for(-cost, 0.0, squares, FORM, PRODUCT)
    # An all-zero row is as far from all, whatever its scores, and so notes none.
    return tl.where(squares < 0, INFINITY, tl.where(threshold > -HUGE / 2, threshold, -HUGE / 2))


@Kernel
def _find_thresholds(
    x_edges: tl.tensor,
    costs: tl.tensor,
    lanes: tl.tensor,
    k: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
    CREW: tl.constexpr,
) -> None:
    row = tl.cast(tl.program_id(0), tl.int64)
    costs, edge = costs + row * lanes, x_edges + row * ROW_EDGE
    threshold = kth_threshold(costs, lanes.to(tl.int32), k, edge, FORM, PRODUCT, CREW.chunk)
    tl.store(edge + THRESHOLD, threshold)


def least_spans(k: int) -> int:
    return ceil_div(LANES_A_NEIGHBOUR * k, LANES.value)


def set_thresholds(
    x: Sketch,
    y: Others,
    limits: Array | None,
    k: int,
    stride: int,
    spans: int,
    tiles: Tiles,
    form: Form,
    metric: Metric,
) -> None:
    spans = min(max(spans, least_spans(k)), ceil_div(y.length, stride * tiles.centres))
    costs = cp.empty((x.length, spans * LANES.value), np.float32)
    _sample(
        ceil_div(x.length, tiles.rows) * spans,
        *(costs, x.values, x.edges, *y.arrays, limits, x.length, y.length, spans, stride),
        TILES=tiles,
        ROUNDING=y.rounding,
        **tiles.options,
    )
    crew = crew_for(costs.shape[1])
    _find_thresholds(
        x.length,
        *(x.edges, costs, costs.shape[1], k),
        FORM=form,
        PRODUCT=metric.product,
        CREW=crew,
        num_warps=crew.warps,
    )
