"""Whole matrices from tensor-core products, with the entries that those cannot settle measured."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.ending import as_kernel, kernel_function, kernel_numbers
from distgpu.backend.gpu.halves import gain_of, inverse_power, restage, stage, unpacked
from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.lines import as_lines, dealt, line_places, store_lines
from distgpu.backend.gpu.matrix_tiles import matrix_tiles
from distgpu.backend.gpu.narrow import is_narrow, narrow_matrix
from distgpu.backend.gpu.patches import vector_for
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import append, form_of, lowest_bit
from distgpu.backend.gpu.sketch import UNPROVEN, find_frame, new_counters, require_finite
from distgpu.backend.gpu.split_product import PLAIN_RUNS, hold_runs, products, tile_at
from distgpu.backend.gpu.transfer import moment
from distgpu.backend.metrics import Finish, Metric
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Array, Rows

BAND = tl.constexpr(16)
"""So many tiles of rows pass the others together, and share them in the L2 cache."""
UNSURE = tl.constexpr(-1)
"""The bits of an entry that is yet to be measured: a NaN, which a finish passes on."""
MENDED = tl.constexpr(128)
"""The most entries of a row that are listed together. A shorter strip is listed whole."""


@triton.jit
def _locate(
    count: tl.tensor, length: tl.tensor, strip: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and first other."""
    down, across = tl.cdiv(count, TILES.rows), tl.cdiv(length, strip).to(tl.int32)
    first, place = (
        tl.program_id(0) // (across * BAND) * BAND,
        tl.program_id(0) % (across * BAND),
    )
    height = tl.minimum(down - first, BAND).to(tl.int32)
    x_tile, y_tile = first + place % height, place // height
    return x_tile.to(tl.int64) * TILES.rows, y_tile.to(tl.int64) * strip


@Kernel
def _multiply(
    out: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    steps: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    staged: tl.tensor,
    all_sizes: tl.tensor,
    all_extras: tl.tensor,
    y_start: tl.tensor,
    frame: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    METRIC: tl.constexpr,
    FINISH: tl.constexpr,
    TRUSTED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Mark the unsure entries, and list where in its strip (one row of a program) any are."""
    length = length // STEP * STEP  # unchanged, but now known to allow wide stores
    strip = steps.to(tl.int32) * TILES.others
    x_first, y_first = _locate(count, length, strip, TILES)
    i, j = line_places(TILES)
    y_slot = y_start // TILES.others * TILES.others + y_first  # known to be aligned, like that
    x = tile_at(staged, x_first, tl.arange(0, TILES.rows), TILES)
    y = tile_at(staged, y_slot, dealt(TILES), TILES)
    held = hold_runs(x, TILES) if TILES.steps > 1 else x
    x_sizes = tl.load(all_sizes + x_first + i)
    x_undo, x_rests = unpacked(tl.load(all_extras + x_first + i))
    corner, height = (
        x_first * length + y_first,
        tl.minimum(count - x_first, TILES.rows).to(tl.int32),
    )
    left = tl.minimum(length - y_first, strip).to(tl.int32)
    UNSIGNED: tl.constexpr = tl.uint64 if FORM.bits == tl.int64 else tl.uint32
    # A product hides the loads before it, but a compensated one has no registers for them.
    EARLY: tl.constexpr = TILES.is_split and TILES.width <= PLAIN_RUNS * TILES.depth
    unsure_parts = tl.full(i.shape, 0, tl.int32)
    if frame is not None and TILES.is_split:
        undo = inverse_power(gain_of(frame))

    for first in range(0, left if TILES.steps > 1 else 1, TILES.others):
        y_ids = y_slot + first + j
        if EARLY:
            y_sizes, y_extras = tl.load(all_sizes + y_ids), tl.load(all_extras + y_ids)
        values = products(held, y + first * (TILES.parts * TILES.width), FORM.real, TILES)
        if not EARLY:
            y_sizes, y_extras = tl.load(all_sizes + y_ids), tl.load(all_extras + y_ids)
        values, sizes = as_lines(values, TILES), x_sizes + y_sizes
        y_undo, y_rests = unpacked(y_extras)
        if METRIC.product:
            is_sure = ~(tl.abs(values) < sizes)
            if TILES.is_split:
                values *= x_undo * y_undo
        else:
            if TILES.is_split:
                values = sizes + tl.fma(values, x_undo * -2 * y_undo, x_rests + y_rests)
            else:
                values = tl.fma(values, -2.0, sizes)
            is_sure = values > tl.fma(sizes, TRUSTED, FORM.precision.tiny)
            values = tl.sqrt(values) if METRIC.root else values * METRIC.factor
            if frame is not None and TILES.is_split:
                values = values * undo if METRIC.root else values * undo * undo
            if METRIC.unit_rows:
                values, is_sure = tl.where(sizes < 0, 1.0, values), is_sure | (sizes < 0)
        bits = tl.where(is_sure, values.to(FORM.bits, bitcast=True), UNSURE)
        # Without a sign they are the largest, which takes the fewest instructions to find.
        unsigned = tl.max(bits.to(UNSIGNED, bitcast=True), 1, keep_dims=True)
        highest = tl.max(unsigned, 3, keep_dims=True).to(FORM.bits, bitcast=True)
        unsure_parts |= (highest == UNSURE).to(tl.int32) << tl.cast(first, tl.int32) // MENDED
        values = as_kernel(bits.to(FORM.real, bitcast=True), (gamma, coef0, degree), FINISH)
        store_lines(out + corner + first, values, length, height, left - first, TILES, STEP)

    unsure_parts = tl.ravel(tl.where(i < height, unsure_parts, 0))
    while tl.max(unsure_parts) > 0:
        starts = tl.ravel(corner + i * length) + lowest_bit(unsure_parts) * MENDED
        append(parts, counters + UNPROVEN, starts, unsure_parts != 0)
        unsure_parts &= unsure_parts - 1


@Kernel
def _mend(
    out: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    length: tl.tensor,
    strip: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    hashes: tl.tensor,
    y_start: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    FINISH: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Measure the marked entries of each listed part directly, a batch at a time."""
    items, places = tl.load(counters + UNPROVEN), tl.arange(0, MENDED)
    for item in range(tl.program_id(0).to(tl.int64), items, tl.num_programs(0)):
        start = tl.load(parts + item)
        row, first = start // length, start % length
        pointers = out + row * length + first + places
        entries = tl.load(pointers, (first + places < length) & (places < strip), 0.0)
        is_unsure = entries != entries
        if not METRIC.product:
            is_copy = is_unsure & (
                tl.load(hashes + y_start + first + places, is_unsure) == tl.load(hashes + row)
            )
            zeros = as_kernel(tl.full((MENDED,), 0, FORM.real), (gamma, coef0, degree), FINISH)
            tl.store(pointers, zeros, is_copy)
            is_unsure &= ~is_copy
        marks = is_unsure.to(tl.int32)
        ranks, total = tl.cumsum(marks), tl.sum(marks)
        for done in range(0, total, BATCH):
            wanted = done + tl.arange(0, BATCH)
            is_before = ranks[None, :] <= tl.minimum(wanted, total - 1)[:, None]
            y_ids = first + tl.sum(is_before.to(tl.int32), 1)
            x_ids = tl.full((BATCH,), 0, tl.int64) + row
            values = reference(x, x_units, x_ids, y, y_units, y_ids, FORM, METRIC)
            values = as_kernel(values, (gamma, coef0, degree), FINISH)
            tl.store(out + row * length + y_ids, values, wanted < total)


def _trusted(rows: Rows, metric: Metric) -> float:
    """The share of two rows' squared lengths under which cancellation may cost too many digits."""
    if rows.precision == FLOAT64:
        return (rows.values.shape[1] + 4) * 2.0**-21
    # A cosine's bound is absolute, and a root halves a relative error.
    return 2.0**-12 if metric.unit_rows else 2.0**-6 if metric.root else 2.0**-5


class _Product:
    """Some rows and the others, staged to be multiplied."""

    def __init__(self, rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> None:
        self._others, self._metric, self._finish = others, metric, finish
        self._card, width = current_card(), rows.values.shape[1]
        self._tiles = tiles = matrix_tiles(self._card.architecture, width, metric, rows.precision)
        # Centring could make unit rows longer, and a cosine's error grows with their lengths.
        is_centred = not (metric.product or metric.unit_rows)
        frame, counters = find_frame(others) if is_centred else (None, new_counters())
        self._staged, self._y_start = stage(rows, others, frame, counters, tiles, metric)
        self._frame, self.counters = frame, counters

    def replace(self, rows: Rows) -> None:
        """By no more rows than it began with."""
        self.counters = new_counters()
        restage(self._staged, rows, self._frame, self.counters, self._tiles, self._metric)

    def entries(self, rows: Rows) -> Array:
        """Once, of the rows that are staged."""
        others, metric, finish, tiles = self._others, self._metric, self._finish, self._tiles
        count, length, precision = len(rows.values), len(others.values), rows.precision
        form, steps = form_of(rows), tiles.steps_for(count, length, self._card.multiprocessors)
        strip = steps * tiles.others
        out = cp.empty((count, length), precision.dtype)
        parts = cp.empty(count * ceil_div(length, min(strip, MENDED.value)), np.int64)
        numbers = kernel_numbers(finish, precision)
        constants = {"FORM": form, "METRIC": metric, "FINISH": kernel_function(finish, precision)}
        _multiply(
            ceil_div(count, tiles.rows) * ceil_div(length, strip),
            *(out, parts, self.counters, count, length, steps, *numbers),
            *(*self._staged[:-1], self._y_start, self._frame),
            TILES=tiles,
            TRUSTED=_trusted(rows, metric),
            STEP=vector_for(length),
            **constants,
            **tiles.options,
        )
        _mend(
            warp_programs(len(parts)),
            *(out, parts, self.counters, length, strip, *numbers),
            *(rows.values, rows.units, others.values, others.units),
            *(self._staged.hashes, self._y_start),
            BATCH=form.warp_rows,
            **constants,
            num_warps=1,
        )
        return out


def pairwise(rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> Array:
    if is_narrow(others, metric):
        return narrow_matrix(rows, others, metric, finish)
    product = _Product(rows, others, metric, finish)
    is_staged = moment()
    out = product.entries(rows)
    require_finite(product.counters, after=is_staged)
    return out


class Gram:
    """All the rows are staged once, behind a place for those whose lines are asked for."""

    def __init__(self, rows: Rows, metric: Metric, finish: Finish | None, most: int) -> None:
        self._rows, self._given = rows, (rows, metric, finish)
        is_staged = not is_narrow(rows, metric)
        self._product = _Product(rows.take(slice(most)), *self._given) if is_staged else None

    def lines(self, ids: Array) -> Array:
        chosen = self._rows.take(ids)
        if self._product is None:
            return narrow_matrix(chosen, *self._given)
        self._product.replace(chosen)
        return self._product.entries(chosen)
