"""Whole matrices from tensor-core products, with the entries that those cannot settle measured."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits, jitted
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.halves import gain_of, inverse_power, stage
from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.matrix_tiles import matrix_tiles
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import append, form_of
from distgpu.backend.gpu.sketch import UNPROVEN, find_frame, new_counters, require_finite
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
    down, across = tl.cdiv(count, TILES.rows), tl.cdiv(length, TILES.strip).to(tl.int32)
    first, place = (
        tl.program_id(0) // (across * TILES.band) * TILES.band,
        tl.program_id(0) % (across * TILES.band),
    )
    height = tl.minimum(down - first, TILES.band).to(tl.int32)
    x_tile, y_tile = first + place % height, place // height
    return x_tile.to(tl.int64) * TILES.rows, y_tile.to(tl.int64) * TILES.strip


@triton.jit
def _load_run(pointers: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    high = tl.load(pointers)
    return high, tl.load(pointers + TILES.width) if TILES.parts == 2 else high


@triton.jit
def _add_run(x: tl.tuple, y: tl.tuple, run: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    if TILES.parts == 2:
        # The small products come first, while the sum is too small to truncate them.
        run = tl.dot(x[1], y[0].T, run)
        run = tl.dot(x[0], y[1].T, run)
    return tl.dot(x[0], y[0].T, run, input_precision="ieee", out_dtype=run.dtype)


@triton.jit
def _products(
    held: tl.tuple, x: tl.tensor, y: tl.tensor, FORM: tl.constexpr, TILES: tl.constexpr
) -> tl.tensor:
    zeros = tl.full((TILES.rows, TILES.others), 0, FORM.real)
    totals, carries = zeros, zeros
    if TILES.steps > 1:
        for index in tl.static_range(len(held)):
            run = _add_run(held[index], _load_run(y + index * TILES.depth, TILES), zeros, TILES)
            totals = tl.fma(run, 1.0, totals) if index else run
    else:
        for first in range(0, TILES.width, TILES.depth):
            x_run, y_run = _load_run(x + first, TILES), _load_run(y + first, TILES)
            if TILES.parts == 1 or TILES.width == TILES.depth:
                totals = _add_run(x_run, y_run, totals, TILES)
            elif TILES.width <= PLAIN_RUNS * TILES.depth:
                # Triton would turn a plain addition into the tensor cores' own.
                totals = tl.fma(_add_run(x_run, y_run, zeros, TILES), 1.0, totals)
            else:
                run = _add_run(x_run, y_run, carries, TILES)
                sums = totals + run
                totals, carries = sums, run - (sums - totals)
    return totals


@triton.jit
def _by_thread(products: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Tensor cores give a thread two columns of each eight. This puts two such pairs side by side,
    and leaves the axes that threads share for last, so that a store moves nothing between them."""
    PASSES: tl.constexpr = TILES.rows // (16 * TILES.warps)
    GROUPS: tl.constexpr = TILES.others // 16
    products = tl.reshape(products, (PASSES, TILES.warps, 2, 8, GROUPS, 2, 4, 2))
    products = tl.permute(products, (0, 2, 4, 1, 3, 6, 5, 7))
    return tl.reshape(products, (2 * PASSES, GROUPS, 8 * TILES.warps, 16))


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
    counters: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    x: tl.tensor,
    x_all_sizes: tl.tensor,
    x_all_undo: tl.tensor,
    y: tl.tensor,
    y_all_sizes: tl.tensor,
    y_all_undo: tl.tensor,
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
    STRIDE: tl.constexpr = TILES.parts * TILES.width
    columns, others = tl.arange(0, TILES.depth)[None, :], tl.arange(0, TILES.others)
    if TILES.direct:
        halves = tl.arange(0, TILES.rows // (8 * TILES.warps))[:, None, None, None]
        threads = tl.arange(0, 8 * TILES.warps)[None, None, :, None]
        i = (halves // 2 * TILES.warps + threads // 8) * 16 + halves % 2 * 8 + threads % 8
        j = (
            tl.arange(0, TILES.others // 16)[None, :, None, None] * 16
            + tl.arange(0, 16)[None, None, None, :]
        )
        others = others & -15 | (others & 6) << 1 | (others & 8) >> 2
    else:
        i, j = tl.arange(0, TILES.rows)[:, None], others[None, :]
    x = x + x_first * STRIDE + (tl.arange(0, TILES.rows)[:, None] * STRIDE + columns)
    y = y + y_first * STRIDE + (others[:, None] * STRIDE + columns)
    held: tuple = ()
    if TILES.steps > 1:
        for index in tl.static_range(tl.constexpr(TILES.width // TILES.depth)):
            held += (_load_run(x + index * TILES.depth, TILES),)
    x_sizes, x_undo = tl.load(x_all_sizes + x_first + i), tl.load(x_all_undo + x_first + i)
    y_all_sizes, y_all_undo = y_all_sizes + y_first, y_all_undo + y_first
    starts, exists = (x_first + i) * length + y_first, i < count - x_first
    left = tl.minimum(length - y_first, TILES.strip).to(tl.int32)
    UNSIGNED: tl.constexpr = tl.uint64 if FORM.bits == tl.int64 else tl.uint32
    highest = tl.full(i.shape, 0, UNSIGNED)
    if frame is not None and TILES.parts == 2:
        undo = inverse_power(gain_of(frame))

    for first in range(0, left if TILES.steps > 1 else 1, TILES.others):
        values = _products(held, x, y + first * STRIDE, FORM, TILES)
        if TILES.direct:
            values = _by_thread(values, TILES)
        sizes = x_sizes + tl.load(y_all_sizes + first + j)
        is_sure = ~(tl.abs(values) < sizes)
        if TILES.parts == 2:
            values *= x_undo * tl.load(y_all_undo + first + j)
        if not METRIC.product:
            values = tl.fma(values, -2.0, sizes)
            is_sure = values > tl.fma(sizes, TRUSTED, FORM.precision.tiny)
            values = tl.sqrt(values) if METRIC.root else values * METRIC.factor
            if frame is not None and TILES.parts == 2:
                values = values * undo if METRIC.root else values * undo * undo
            if METRIC.unit_rows:
                values, is_sure = tl.where(sizes < 0, 1.0, values), is_sure | (sizes < 0)
        bits = tl.where(is_sure, values.to(FORM.bits, bitcast=True), UNSURE)
        # Without a sign they are the largest, which takes the fewest instructions to find.
        unsigned = bits.to(UNSIGNED, bitcast=True)
        if TILES.direct:
            highest = tl.maximum(
                highest, tl.max(tl.max(unsigned, 1, keep_dims=True), 3, keep_dims=True)
            )
        else:
            highest = tl.maximum(highest, tl.max(unsigned, 1, keep_dims=True))
        values = _finished(bits.to(FORM.real, bitcast=True), gamma, coef0, degree, FINISH)
        if TILES.direct:
            lines = tl.arange(0, TILES.rows * TILES.others // 16)[:, None]
            t, g, h = (
                lines % (8 * TILES.warps),
                lines // (8 * TILES.warps) % (TILES.others // 16),
                lines // (TILES.warps * TILES.others // 2),
            )
            i2 = (h // 2 * TILES.warps + t // 8) * 16 + h % 2 * 8 + t % 8
            j2 = first + g * 16 + tl.arange(0, 16)[None, :]
            tl.store(
                out + ((x_first + i2) * length + y_first) + j2,
                tl.reshape(values, j2.shape),
                (i2 < count - x_first) & (j2 < left),
                cache_modifier=TILES.cache,
            )
        else:
            tl.store(
                out + starts + (first + j),
                values,
                exists & (first + j < left),
                cache_modifier=TILES.cache,
            )

    has_unsure = exists & (highest.to(FORM.bits, bitcast=True) == UNSURE)
    if tl.max(has_unsure.to(tl.int32)) > 0:
        append(
            strips,
            counters + UNPROVEN,
            tl.reshape(starts, (TILES.rows,)),
            tl.reshape(has_unsure, (TILES.rows,)),
        )


@Kernel
def _mend(
    out: tl.tensor,
    strips: tl.tensor,
    counters: tl.tensor,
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
    for item in range(
        tl.program_id(0).to(tl.int64), tl.load(counters + UNPROVEN), tl.num_programs(0)
    ):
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
    frame, counters = find_frame(others) if is_centred else (None, new_counters())
    x = stage(rows, frame, counters, tiles, metric)
    y = x if rows is others else stage(others, frame, counters, tiles, metric)

    across = ceil_div(length, tiles.strip)
    out, strips = cp.empty((count, length), precision.dtype), cp.empty(count * across, np.int64)
    numbers = [as_bits(number, precision) for number in finish[1:]] if finish else [None] * 3
    constants = {"FORM": form, "METRIC": metric, "FINISH": finish and jitted(finish.function)}
    _multiply(
        ceil_div(count, tiles.rows) * across,
        *(out, strips, counters, count, length, *numbers, *x, *y, frame),
        TILES=tiles,
        TRUSTED=_trusted(rows, metric),
        STEP=1 if length % VECTOR else VECTOR,
        **constants,
        **tiles.options,
    )
    _mend(
        warp_programs(len(strips)),
        *(out, strips, counters, length, *numbers),
        *(rows.values, rows.units, others.values, others.units),
        STRIP=tiles.strip,
        BATCH=form.warp_rows,
        **constants,
        num_warps=1,
    )
    require_finite(counters)
    return out
