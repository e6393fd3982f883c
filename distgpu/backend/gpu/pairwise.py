"""Whole matrices from tensor-core products, with the entries that those cannot settle measured."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits, jitted
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.halves import EDGE, SIZE, UNDO, gain_of, inverse_power, stage
from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.matrix_tiles import matrix_tiles
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import append, form_of
from distgpu.backend.gpu.sketch import find_frame, new_counters
from distgpu.backend.metrics import Finish, Metric
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Array, Rows

BAND = tl.constexpr(16)
"""So many tiles of rows pass the others together, and share them in the L2 cache."""
PLAIN_RUNS = tl.constexpr(16)
"""The sums of more runs than this are added with compensation."""
UNSURE = tl.constexpr(-1)
"""The bits of an entry that is yet to be measured: a NaN, which a finish passes on."""
VECTOR = 4


@triton.jit
def _locate(
    count: tl.tensor, length: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and first other."""
    down, across = tl.cdiv(count, TILES.rows), tl.cdiv(length, TILES.others).to(tl.int32)
    first, place = tl.program_id(0) // (across * BAND) * BAND, tl.program_id(0) % (across * BAND)
    height = tl.minimum(down - first, BAND).to(tl.int32)
    x_tile, y_tile = first + place % height, place // height
    return x_tile.to(tl.int64) * TILES.rows, y_tile.to(tl.int64) * TILES.others


@triton.jit
def _add_run(x: tl.tensor, y: tl.tensor, run: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    x_high, y_high = tl.load(x), tl.load(y).T
    if TILES.parts == 2:
        # The small products come first, while the sum is too small to truncate them.
        run = tl.dot(tl.load(x + TILES.width), y_high, run)
        run = tl.dot(x_high, tl.load(y + TILES.width).T, run)
    return tl.dot(x_high, y_high, run, input_precision="ieee", out_dtype=run.dtype)


@triton.jit
def _products(
    x: tl.tensor,
    x_first: tl.tensor,
    y: tl.tensor,
    y_first: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    STRIDE: tl.constexpr = TILES.parts * TILES.width
    columns = tl.arange(0, TILES.depth)[None, :]
    x = x + x_first * STRIDE + (tl.arange(0, TILES.rows)[:, None] * STRIDE + columns)
    y = y + y_first * STRIDE + (tl.arange(0, TILES.others)[:, None] * STRIDE + columns)
    zeros = tl.full((TILES.rows, TILES.others), 0, FORM.real)
    totals, carries = zeros, zeros
    for first in range(0, TILES.width, TILES.depth):
        if TILES.parts == 1 or TILES.width == TILES.depth:
            totals = _add_run(x + first, y + first, totals, TILES)
        elif TILES.width <= PLAIN_RUNS * TILES.depth:
            # Triton would turn a plain addition into the tensor cores' own.
            totals = tl.fma(_add_run(x + first, y + first, zeros, TILES), 1.0, totals)
        else:
            run = _add_run(x + first, y + first, carries, TILES)
            sums = totals + run
            totals, carries = sums, run - (sums - totals)
    return totals


@triton.jit
def _finished(
    values: tl.tensor, gamma: tl.tensor, coef0: tl.tensor, degree: tl.tensor, FINISH: tl.constexpr
) -> tl.tensor:
    REAL: tl.constexpr = values.dtype
    if FINISH is not None:
        values = FINISH(
            values, from_bits(gamma, REAL), from_bits(coef0, REAL), from_bits(degree, REAL)
        )
    return values


@Kernel
def _multiply(
    out: tl.tensor,
    strips: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    x: tl.tensor,
    x_edges: tl.tensor,
    y: tl.tensor,
    y_edges: tl.tensor,
    frame: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    METRIC: tl.constexpr,
    FINISH: tl.constexpr,
    TRUSTED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Mark the unsure entries, and list the strips (one row of one tile) that hold any."""
    length = length // STEP * STEP  # unchanged, but now known to allow wide stores
    x_first, y_first = _locate(count, length, TILES)
    i, j = tl.arange(0, TILES.rows), tl.arange(0, TILES.others)
    values = _products(x, x_first, y, y_first, FORM, TILES)

    x_edges = x_edges + x_first * EDGE + i[:, None] * EDGE
    y_edges = y_edges + y_first * EDGE + j[None, :] * EDGE
    sizes = tl.load(x_edges + SIZE) + tl.load(y_edges + SIZE)
    is_sure = ~(tl.abs(values) < sizes)
    if TILES.parts == 2:
        values *= tl.load(x_edges + UNDO) * tl.load(y_edges + UNDO)
    if not METRIC.product:
        values = tl.fma(values, -2.0, sizes)
        is_sure = values > tl.fma(sizes, TRUSTED, FORM.precision.tiny)
        values = tl.sqrt(values) if METRIC.root else values * METRIC.factor
        if frame is not None and TILES.parts == 2:
            undo = inverse_power(gain_of(frame))
            values = values * undo if METRIC.root else values * undo * undo
    bits = tl.where(is_sure, values.to(FORM.bits, bitcast=True), UNSURE)
    # Without a sign they are the largest, which takes the fewest instructions to find.
    highest = tl.max(bits.to(tl.uint64 if FORM.bits == tl.int64 else tl.uint32, bitcast=True), 1)
    values = _finished(bits.to(FORM.real, bitcast=True), gamma, coef0, degree, FINISH)

    starts, exists = (x_first + i) * length + y_first, i < count - x_first
    inside = exists[:, None] & (j < length - y_first)[None, :]
    tl.store(out + starts[:, None] + j[None, :], values, inside)
    has_unsure = exists & (highest.to(FORM.bits, bitcast=True) == UNSURE)
    if tl.max(has_unsure.to(tl.int32)) > 0:
        append(strips, listed, starts, has_unsure)


@Kernel
def _mend(
    out: tl.tensor,
    strips: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    FINISH: tl.constexpr,
    STRIP: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Measure the marked entries of each listed strip directly, a batch at a time."""
    for item in range(tl.program_id(0).to(tl.int64), tl.load(listed), tl.num_programs(0)):
        start = tl.load(strips + item)
        row, first, places = start // length, start % length, tl.arange(0, STRIP)
        entries = tl.load(out + start + places, first + places < length, 0.0)
        marks = (entries != entries).to(tl.int32)
        ranks, total = tl.cumsum(marks), tl.sum(marks)
        for done in range(0, total, BATCH):
            wanted = done + tl.arange(0, BATCH)
            is_before = ranks[None, :] <= tl.minimum(wanted, total - 1)[:, None]
            y_ids = first + tl.sum(is_before.to(tl.int32), 1)
            x_ids = tl.full((BATCH,), 0, tl.int64) + row
            values = reference(x, x_units, x_ids, y, y_units, y_ids, FORM, METRIC)
            values = _finished(values, gamma, coef0, degree, FINISH)
            tl.store(out + row * length + y_ids, values, wanted < total)


def _trusted(rows: Rows, metric: Metric) -> float:
    """The share of two rows' squared lengths under which cancellation may cost too many digits."""
    if rows.precision == FLOAT64:
        return (rows.values.shape[1] + 4) * 2.0**-21
    # A cosine's bound is absolute, and a root halves a relative error.
    return 2.0**-12 if metric.unit_rows else 2.0**-6 if metric.root else 2.0**-5


def pairwise(rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> Array:
    (count, width), length, precision = rows.values.shape, len(others.values), rows.precision
    form, tiles = form_of(rows), matrix_tiles(current_card().architecture, width, metric, precision)
    # Centring could make unit rows longer, and a cosine's error grows with their lengths.
    is_centred = not (metric.product or metric.unit_rows)
    frame, listed = find_frame(others) if is_centred else (None, new_counters())
    x = stage(rows, frame, tiles, tiles.rows, metric)
    y = stage(others, frame, tiles, tiles.others, metric)

    across = ceil_div(length, tiles.others)
    out, strips = cp.empty((count, length), precision.dtype), cp.empty(count * across, np.int64)
    numbers = [as_bits(number, precision) for number in finish[1:]] if finish else [None] * 3
    constants = {"FORM": form, "METRIC": metric, "FINISH": finish and jitted(finish.function)}
    _multiply(
        ceil_div(count, tiles.rows) * across,
        *(out, strips, listed, count, length, *numbers, *x, *y, frame),
        TILES=tiles,
        TRUSTED=_trusted(rows, metric),
        STEP=1 if length % VECTOR else VECTOR,
        **constants,
        **tiles.options,
    )
    _mend(
        warp_programs(len(strips)),
        *(out, strips, listed, length, *numbers),
        *(rows.values, rows.units, others.values, others.units),
        STRIP=tiles.others,
        BATCH=form.warp_rows,
        **constants,
        num_warps=1,
    )
    return out
