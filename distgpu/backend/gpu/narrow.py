"""Matrices of products or squared differences of narrow float32 rows, summed in registers.

For so few columns, tensor cores lose more digits than a plain sum, and many more pairs cancel.
"""

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.ending import as_kernel, kernel_function, kernel_numbers
from distgpu.backend.gpu.launch import Kernel
from distgpu.backend.gpu.patches import (
    Patch,
    check_finite,
    patch_places,
    patch_tile,
    store_patch,
    turned,
    vector_for,
)
from distgpu.backend.gpu.reference import boosts_for
from distgpu.backend.gpu.rows import form_of, load_rows, tile_slots
from distgpu.backend.gpu.sketch import new_counters, require_finite
from distgpu.backend.gpu.transfer import moment
from distgpu.backend.metrics import Finish, Metric
from distgpu.backend.precision import FLOAT32
from distgpu.backend.protocol import Array, Rows

PRODUCT_WIDTH, DIFFERENCE_WIDTH = 10, 8
FEW_OTHERS, FEW_OTHERS_WIDTH = 128, 32
"""Against so few others, wider differences are summed too: centring, staging and mending them
would take about as long, and three more launches."""
FEW_PAIRS = 1 << 20
"""Up to so many, reading the rows as they lie is quicker than two more launches to turn them."""

_LARGE = Patch(4, 4, down=8, registers=64)
_SMALL = Patch(4, 2)


@triton.jit
def _add_up(
    x: tl.tensor,
    y: tl.tensor,
    boosts: tl.tensor,
    WIDTH: tl.constexpr,
    PRODUCT: tl.constexpr,
    TURNED: tl.constexpr,
) -> tl.tensor:
    """In two or more runs, which lose less than one long sum unless it is very short."""
    RUN: tl.constexpr = WIDTH if WIDTH <= 5 else min((WIDTH + 1) // 2, 8)
    zeros = tl.full((x.shape[0], y.shape[1], x.shape[2], y.shape[3]), 0, tl.float32)
    sums = zeros
    for first in tl.static_range(0, WIDTH, RUN):
        run = zeros
        for column in tl.static_range(first, min(first + RUN, WIDTH)):
            left = tl.load(x + column * (x.numel if TURNED else 1)).to(tl.float32)
            right = tl.load(y + column * (y.numel if TURNED else 1)).to(tl.float32)
            if not PRODUCT:
                left = left - right if boosts is None else (left - right) * boosts
                right = left
            run = tl.fma(left, right, run)
        sums = sums + run if first else run
    return sums


@triton.jit
def _check_rows(
    counters: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    ids, _ = tile_slots(first // ROWS, count, ROWS)
    check_finite(counters, load_rows(values, None, ids, tl.arange(0, FORM.lanes), FORM))


@Kernel
def _sum_narrow(
    out: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    FINISH: tl.constexpr,
    PATCH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With `counters`, the rows are as they were given, and yet to be checked."""
    TURNED: tl.constexpr = counters is None
    length = length // STEP * STEP  # unchanged, but now known to allow wide stores
    x_first, y_first, height, left = patch_tile(count, length, PATCH)
    i, j = patch_places(PATCH)
    if TURNED:
        x, y = x + x_first * FORM.width + i, y + y_first * FORM.width + j
    else:
        _check_rows(counters, x, x_first, count, PATCH.tile_rows, FORM)
        _check_rows(counters, y, y_first, length, PATCH.tile_others, FORM)
        x += (x_first + tl.minimum(i, height - 1)) * FORM.width
        y += (y_first + tl.minimum(j, left - 1)) * FORM.width

    sums = _add_up(x, y, None, tl.constexpr(FORM.width), METRIC.product, TURNED)
    if METRIC.product:
        values = sums
    else:
        fits = (sums >= FORM.precision.tiny) & (sums < FORM.precision.largest)
        if tl.min(fits.to(tl.int32)) > 0:
            values = tl.sqrt(sums) if METRIC.root else sums
        else:
            boosts, undo = boosts_for(sums, FORM)
            sums = _add_up(x, y, boosts, tl.constexpr(FORM.width), False, TURNED)
            values = tl.sqrt(sums) * undo if METRIC.root else sums * undo * undo
    values = as_kernel(values, (gamma, coef0, degree), FINISH)
    store_patch(out + x_first * length + y_first, values, length, height, left, PATCH, STEP)


def is_narrow(others: Rows, metric: Metric) -> bool:
    """It decides an entry's bits, and so must not depend on the number of rows."""
    length, width = others.values.shape
    if others.precision != FLOAT32 or metric.unit_rows:
        return False
    if metric.product:
        return width <= PRODUCT_WIDTH
    return width <= (FEW_OTHERS_WIDTH if length <= FEW_OTHERS else DIFFERENCE_WIDTH)


def narrow_matrix(rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> Array:
    (count, width), length, counters = rows.values.shape, len(others.values), new_counters()
    patch, step, is_checked = _SMALL, 1, None
    if count * length <= FEW_PAIRS:
        sides = counters, rows.values, others.values
    else:
        if 2 * length > _LARGE.tile_others:
            patch, step = _LARGE, vector_for(length)
        x = turned(rows, patch.rows, patch.down, width, counters)
        sides = None, x, turned(others, patch.others, patch.across, width, counters, step)
        is_checked = moment()
    out = cp.empty((count, length), FLOAT32.dtype)
    _sum_narrow(
        patch.programs(count, length),
        *(out, *sides, count, length, *kernel_numbers(finish, FLOAT32)),
        FORM=form_of(rows),
        METRIC=metric,
        FINISH=kernel_function(finish, FLOAT32),
        PATCH=patch,
        STEP=step,
        **patch.options,
    )
    require_finite(counters, after=is_checked)
    return out
