"""Whole matrices of the metrics that are no matrix product, summed in tiles of registers."""

import math
from dataclasses import dataclass

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend import metrics
from distgpu.backend.gpu.arithmetic import as_bits, from_bits, jitted, positive_power, share_power
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.ending import LARGEST_ORDER, finished
from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div
from distgpu.backend.gpu.overlaps import from_overlaps
from distgpu.backend.gpu.rows import INFINITY, tile_slots
from distgpu.backend.gpu.tiles import HOPPER
from distgpu.backend.metrics import Terms
from distgpu.backend.precision import FLOAT32
from distgpu.backend.protocol import Array, Rows
from distgpu.backend.terms import entropy_to_mean, relative_entropy, relative_gap

THREADS = tl.constexpr(256)
RUN = tl.constexpr(16)
"""So many terms are added plainly, and the sums of such runs with compensation."""
TURNED_COLUMNS = tl.constexpr(32)
SHRINK = tl.constexpr(metrics.SHRINK)


@dataclass(frozen=True)
class Patch:
    """The pairs that one thread sums, and how many columns it loads at once."""

    rows: int
    others: int
    unrolled: int
    down: int = 16
    """A program's threads form a rectangle of this height."""

    @property
    def across(self) -> int:
        return THREADS.value // self.down


_HOPPER, _SAFE, _COSTLY = Patch(8, 4, 8), Patch(4, 4, 4), Patch(4, 4, 1)
_COSTLY_TERMS = (entropy_to_mean, relative_entropy, relative_gap)
"""With these, loads are a small part of the work, and a large patch only compiles slowly."""
_LOW, _NARROW, THIN = Patch(4, 1, 4, down=1), Patch(1, 4, 4, down=THREADS.value), 24
"""For a matrix with so few rows or columns that a square tile would be mostly padding."""
MOST_PADDING = THREADS.value


@Kernel
def _turn(
    panels: tl.tensor, values: tl.tensor, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Store each tile of rows column by column, so that threads side by side read side by side."""
    parts = tl.cdiv(width, TURNED_COLUMNS)
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    ids, _ = tile_slots(tile, count, ROWS)
    columns = part * TURNED_COLUMNS + tl.arange(0, TURNED_COLUMNS)[None, :]
    loaded = tl.load(values + ids[:, None] * width + columns, columns < width)
    places = (tile * width + columns) * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(panels + places, loaded.to(panels.dtype.element_ty), columns < width)


@triton.jit
def _pair(x: tl.tensor, y: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(x + column * x.numel), tl.load(y + column * y.numel)


@triton.jit
def _add_up(
    x: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    zeros: tl.tensor,
    inverses: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    UNROLLED: tl.constexpr,
    ROOT: tl.constexpr,
    SCALE: tl.constexpr = None,
) -> tl.tensor:
    """With `inverses`, each term is first scaled by those and raised to the `order`."""
    totals, run = zeros, zeros
    for first in range(0, width, RUN):
        for column in tl.range(first, tl.minimum(width, first + RUN), loop_unroll_factor=UNROLLED):
            x_values, y_values = _pair(x, y, column)
            if SCALE is not None:
                x_values, y_values = x_values * SCALE, y_values * SCALE
            terms = TERM(x_values, y_values)
            if ROOT:  # which would magnify what a card's division leaves of equal values' term
                terms = tl.where(x_values == y_values, 0.0, terms)
            if inverses is not None:
                terms = share_power(tl.minimum(terms * inverses, 1.0), order)
            run += terms
        sums = totals + run
        # What this addition lost starts the next run.
        run = tl.where(sums < INFINITY, run - (sums - totals), 0.0)
        totals = sums
    return totals


@Kernel
def _sum_terms(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    DIVISOR: tl.constexpr,
    LARGEST: tl.constexpr,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    PATCH: tl.constexpr,
) -> None:
    """Triton deals a tile's last two axes to threads, so the first two are each thread's patch."""
    REAL: tl.constexpr = out.dtype.element_ty
    ROWS: tl.constexpr = PATCH.down * PATCH.rows
    OTHERS: tl.constexpr = PATCH.across * PATCH.others
    across = tl.cdiv(length, OTHERS)
    x_first, y_first = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * OTHERS
    x_threads, y_threads = tl.arange(0, PATCH.down), tl.arange(0, PATCH.across)
    i = tl.arange(0, PATCH.rows)[:, None, None, None] * PATCH.down + x_threads[None, None, :, None]
    j = (
        tl.arange(0, PATCH.others)[None, :, None, None] * PATCH.across
        + y_threads[None, None, None, :]
    )
    x, y, width = x + x_first * width + i, y + y_first * width + j, width.to(tl.int32)
    zeros = tl.full((PATCH.rows, PATCH.others, PATCH.down, PATCH.across), 0, REAL)

    if LARGEST:
        result = zeros
        for column in tl.range(0, width, loop_unroll_factor=PATCH.unrolled):
            x_values, y_values = _pair(x, y, column)
            result = tl.maximum(result, TERM(x_values, y_values))
        if order is not None:
            # Powers are taken of shares of the largest term, so that none over- or underflows.
            # A subnormal one may have no inverse, so the least normal number stands in for it.
            least = tl.full((1,), 2.0**-1022 if tl.float64 == REAL else 2.0**-126, REAL)
            p, inverses = from_bits(order, REAL), 1 / tl.maximum(result, least)
            totals = _add_up(x, y, width, zeros, inverses, p, TERM, PATCH.unrolled, False)
            half = positive_power(totals, 0.5 / p)
            norms = tl.where(result < least, least, result) * half * half
            result = tl.where(norms > result, norms, result)
    else:
        result = _add_up(x, y, width, zeros, None, None, TERM, PATCH.unrolled, ROOT)
    divisors = None
    if DIVISOR is not None:
        divisors = _add_up(x, y, width, zeros, None, None, DIVISOR, PATCH.unrolled, False)
    result = finished(result, divisors, width, MEAN, ROOT)
    if DIVISOR is not None and tl.max((result != result).to(tl.int32)) > 0:
        sums = _add_up(x, y, width, zeros, None, None, TERM, 1, ROOT, SHRINK)
        divisors = _add_up(x, y, width, zeros, None, None, DIVISOR, 1, False, SHRINK)
        result = tl.where(result != result, finished(sums, divisors, width, MEAN, ROOT), result)
    x_ids, y_ids = x_first + i, y_first + j
    tl.store(out + x_ids * length + y_ids, result, (x_ids < count) & (y_ids < length))


def _panels(rows: Rows, tile_rows: int) -> Array:
    count, width = rows.values.shape
    panels = cp.empty((ceil_div(count, tile_rows), width, tile_rows), rows.precision.dtype)
    programs = len(panels) * ceil_div(width, TURNED_COLUMNS.value)
    _turn(programs, panels, rows.values, count, width, ROWS=tile_rows)
    return panels


def sum_terms(rows: Rows, others: Rows, terms: Terms) -> Array:
    (count, width), length, precision = rows.values.shape, len(others.values), rows.precision
    has_powers = terms.norm not in (1, math.inf)
    if terms.of_sets:
        return from_overlaps(rows, others, terms)
    if min(count, length) <= THIN:
        patch = _LOW if count < length else _NARROW
    elif has_powers or terms.term in _COSTLY_TERMS or precision != FLOAT32:
        patch = _COSTLY
    else:
        patch = _HOPPER if current_card().architecture == HOPPER else _SAFE
    x, y = _panels(rows, patch.down * patch.rows), _panels(others, patch.across * patch.others)
    out = cp.empty((count, length), precision.dtype)
    _sum_terms(
        len(x) * len(y),
        *(out, x, y, count, length, width),
        as_bits(min(terms.norm, LARGEST_ORDER), precision) if has_powers else None,
        TERM=jitted(terms.term),
        DIVISOR=terms.divisor and jitted(terms.divisor),
        LARGEST=terms.norm != 1,
        MEAN=terms.mean,
        ROOT=terms.root,
        PATCH=patch,
        num_warps=THREADS.value // WARP,
    )
    return out
