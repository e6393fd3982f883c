"""Whole matrices of the metrics that are no matrix product, summed in tiles of registers."""

import math

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend import metrics
from distgpu.backend.gpu.arithmetic import as_bits, from_bits, jitted, positive_power, share_power
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.ending import LARGEST_ORDER, finished
from distgpu.backend.gpu.fitted import fitted
from distgpu.backend.gpu.launch import Kernel
from distgpu.backend.gpu.overlaps import from_overlaps
from distgpu.backend.gpu.patches import (
    THREADS,
    Patch,
    check_finite,
    patch_places,
    patch_tile,
    store_patch,
    turned,
    vector_for,
)
from distgpu.backend.gpu.rows import INFINITY
from distgpu.backend.gpu.sketch import new_counters, require_finite
from distgpu.backend.gpu.tiles import HOPPER
from distgpu.backend.metrics import Terms
from distgpu.backend.precision import FLOAT32, Precision
from distgpu.backend.protocol import THIN, Array, Rows
from distgpu.backend.terms import entropy_to_mean, relative_entropy, relative_gap

RUN = tl.constexpr(16)
"""So many terms are added plainly, and the sums of such runs with compensation."""
SHRINK = tl.constexpr(metrics.SHRINK)
WHOLE_ORDERS = range(3, 9)
"""These powers take fewer cycles as products than as a logarithm and an exponential."""
UNSCALED = tl.constexpr(2.0**80)
"""A sum of powers within this factor of 1 has lost nothing to the ends of the range."""

_SAFE, _COSTLY = Patch(4, 4, 4), Patch(4, 4, 1)
_HOPPER, _HOPPER_TWOFOLD = Patch(8, 4, 8, registers=128), Patch(4, 4, 8, registers=128)
"""For one sum, and for two or for powers."""
_HOPPER_COSTLY = {
    entropy_to_mean: Patch(8, 4, 2, registers=128),
    relative_gap: Patch(8, 4, 2, registers=128),
    relative_entropy: Patch(8, 8, 1),  # whose logarithms are shared by a patch's row or column
}
"""With these terms, loads are a small part of the work, and unrolling them only compiles slowly."""
_LOW, _NARROW = Patch(4, 1, 16, down=1), Patch(1, 4, 16, down=THREADS)
"""For a matrix with so few rows or columns that a square tile would be mostly padding.

Turning its long side would take longer than the sums, so that is read as it lies.
"""


@triton.jit
def _pointers(
    values: tl.tensor,
    first: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    PATCH: tl.constexpr,
) -> tl.tensor:
    """To a tile's first column: in a patch's four axes if it is turned, and otherwise in two."""
    if (places.shape[0] * places.shape[1] == 1) & (places.numel == PATCH.down * PATCH.across):
        pointers = (
            values + tl.minimum(first + tl.arange(0, places.numel), count - 1)[:, None] * width
        )
    else:
        pointers = values + first * (tl.cdiv(width, PATCH.unrolled) * PATCH.unrolled) + places
    return pointers


@triton.jit
def _columns(
    pointers: tl.tensor, first: tl.tensor, sides: tl.tuple, REAL: tl.constexpr, PATCH: tl.constexpr
) -> tl.tuple:
    """The next few columns of one side. Those past the width are zeros, which add nothing."""
    found: tl.tuple = ()
    if len(pointers.shape) == 4:
        pointers += first * pointers.numel
        for column in tl.static_range(tl.constexpr(PATCH.unrolled)):
            found += (tl.load(pointers + column * pointers.numel),)
    else:
        columns = first + tl.arange(0, PATCH.unrolled)[None, :]
        found = _split(tl.load(pointers + columns, columns < sides[2], 0).to(REAL), PATCH)
        spoiled = found[0]
        for column in tl.static_range(1, len(found)):
            spoiled = tl.fma(found[column], 0.0, spoiled)
        check_finite(sides[3], spoiled)
    return found


@triton.jit
def _split(tile: tl.tensor, PATCH: tl.constexpr) -> tl.tuple:
    """Of a tile with a row for each thread."""
    if tile.shape[1] == 1:
        found = (tl.reshape(tile, (1, 1, PATCH.down, PATCH.across)),)
    else:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        early, late = tl.split(tl.permute(halves, (0, 2, 1)))
        found = _split(early, PATCH) + _split(late, PATCH)
    return found


@triton.jit
def _largest(
    sides: tl.tuple, zeros: tl.tensor, TERM: tl.constexpr, PATCH: tl.constexpr
) -> tl.tensor:
    largest = zeros
    for first in range(0, sides[2], PATCH.unrolled):
        x = _columns(sides[0], first, sides, zeros.dtype, PATCH)
        y = _columns(sides[1], first, sides, zeros.dtype, PATCH)
        for column in tl.static_range(len(x)):
            largest = tl.maximum(largest, TERM(x[column], y[column]))
    return largest


@triton.jit
def _add_power(
    run: tl.tensor, share: tl.tensor, order: tl.tensor, WHOLE: tl.constexpr
) -> tl.tensor:
    if WHOLE:
        square = share * share
        power = share if WHOLE % 2 else square
        for _ in tl.static_range((WHOLE - 3) // 2):
            power *= square
        run = tl.fma(power, square, run)
    else:
        run += share_power(tl.minimum(share, 1.0), order)
    return run


@triton.jit
def _end_run(totals: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What the addition lost starts the next run."""
    sums = totals + run
    return sums, tl.where(sums < INFINITY, run - (sums - totals), 0.0)


@triton.jit
def _add_up(
    sides: tl.tuple,
    zeros: tl.tensor,
    inverses: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    DIVISOR: tl.constexpr,
    WHOLE: tl.constexpr,
    PATCH: tl.constexpr,
    SCALE: tl.constexpr = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Sums and their divisors. Terms are scaled by any `inverses`, and raised to any `order`."""
    totals, run, divisors, divisor_run = zeros, zeros, zeros, zeros
    for start in range(0, sides[2], RUN):
        for first in range(start, tl.minimum(sides[2], start + RUN), PATCH.unrolled):
            x = _columns(sides[0], first, sides, zeros.dtype, PATCH)
            y = _columns(sides[1], first, sides, zeros.dtype, PATCH)
            for column in tl.static_range(len(x)):
                left, right = x[column], y[column]
                if SCALE is not None:
                    left, right = left * SCALE, right * SCALE
                terms = TERM(left, right)
                if inverses is not None:
                    terms *= inverses
                run = run + terms if order is None else _add_power(run, terms, order, WHOLE)
                if DIVISOR is not None:
                    divisor_run += DIVISOR(left, right)
        totals, run = _end_run(totals, run)
        if DIVISOR is not None:
            divisors, divisor_run = _end_run(divisors, divisor_run)
    return totals, divisors


@triton.jit
def _scaled_norms(
    sides: tl.tuple,
    zeros: tl.tensor,
    p: tl.tensor,
    TERM: tl.constexpr,
    WHOLE: tl.constexpr,
    PATCH: tl.constexpr,
) -> tl.tensor:
    """Powers are taken of shares of the largest term, so that none over- or underflows."""
    largest = _largest(sides, zeros, TERM, PATCH)
    # A subnormal one may have no inverse, so the least normal number stands in for it.
    least = tl.full((1,), 2.0**-1022 if tl.float64 == zeros.dtype else 2.0**-126, zeros.dtype)
    totals, _ = _add_up(sides, zeros, 1 / tl.maximum(largest, least), p, TERM, None, WHOLE, PATCH)
    half = positive_power(totals, 0.5 / p)
    norms = tl.where(largest < least, least, largest) * half * half
    return tl.where(norms > largest, norms, largest)


@triton.jit
def _norms(
    sides: tl.tuple,
    zeros: tl.tensor,
    p: tl.tensor,
    TERM: tl.constexpr,
    WHOLE: tl.constexpr,
    PATCH: tl.constexpr,
) -> tl.tensor:
    """Whole powers lose nothing by their size, so they are scaled only if they leave the range."""
    if WHOLE:
        totals, _ = _add_up(sides, zeros, None, p, TERM, None, WHOLE, PATCH)
        norms = positive_power(totals, 1 / p)
        norms = tl.fma(totals / _add_power(zeros, norms, p, WHOLE) - 1, norms / p, norms)  # Newton
        fits = (totals > 1 / UNSCALED) & (totals < UNSCALED)
        if tl.min(fits.to(tl.int32)) == 0:
            norms = tl.where(fits, norms, _scaled_norms(sides, zeros, p, TERM, WHOLE, PATCH))
    else:
        norms = _scaled_norms(sides, zeros, p, TERM, WHOLE, PATCH)
    return norms


@Kernel
def _sum_terms(
    out: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    DIVISOR: tl.constexpr,
    LARGEST: tl.constexpr,
    WHOLE: tl.constexpr,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    PATCH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`sides` are pointers to both, the width, and for a thin matrix the counters."""
    REAL: tl.constexpr = out.dtype.element_ty
    width = (width // STEP * STEP).to(tl.int32)  # unchanged, but now known to allow wide loads
    x_first, y_first, height, left = patch_tile(count, length, PATCH)
    i, j = patch_places(PATCH)
    x = _pointers(x, x_first, i, count, width, PATCH)
    sides: tl.tuple = x, _pointers(y, y_first, j, length, width, PATCH), width
    if counters is not None:
        sides += (counters,)
    zeros = tl.full((PATCH.rows, PATCH.others, PATCH.down, PATCH.across), 0, REAL)

    if order is not None:
        result = _norms(sides, zeros, from_bits(order, REAL), TERM, WHOLE, PATCH)
    elif LARGEST:
        result = _largest(sides, zeros, TERM, PATCH)
    else:
        sums, below = _add_up(sides, zeros, None, None, TERM, DIVISOR, 0, PATCH)
        result = finished(sums, None if DIVISOR is None else below, width, MEAN, ROOT)
    if DIVISOR is not None and tl.max((result != result).to(tl.int32)) > 0:
        sums, below = _add_up(sides, zeros, None, None, TERM, DIVISOR, 0, PATCH, SHRINK)
        result = tl.where(result != result, finished(sums, below, width, MEAN, ROOT), result)
    store_patch(out + x_first * length + y_first, result, length, height, left, PATCH, 1)


def _patch_for(count: int, length: int, terms: Terms, precision: Precision) -> Patch:
    if min(count, length) <= THIN:
        return _LOW if count < length else _NARROW
    if precision != FLOAT32:
        return _COSTLY
    if current_card().architecture != HOPPER:
        return _COSTLY if terms.term in _HOPPER_COSTLY else _SAFE
    is_plain = terms.divisor is None and terms.norm in (1, math.inf)
    return _HOPPER_COSTLY.get(terms.term, _HOPPER if is_plain else _HOPPER_TWOFOLD)


def sum_terms(rows: Rows, others: Rows, terms: Terms) -> Array:
    (count, width), length, precision = rows.values.shape, len(others.values), rows.precision
    if terms.of_sets:
        return from_overlaps(rows, others, terms)
    patch, is_thin = _patch_for(count, length, terms, precision), min(count, length) <= THIN
    counters = new_counters() if is_thin else None
    padded = width + -width % patch.unrolled
    x, y = rows.values, others.values
    if patch is not _NARROW:
        x = turned(rows, patch.rows, patch.down, padded, counters)
    if patch is not _LOW:
        y = turned(others, patch.others, patch.across, padded, counters)
    out = cp.empty((count, length), precision.dtype)
    has_powers = terms.norm not in (1, math.inf)
    _sum_terms(
        patch.programs(count, length),
        *(out, counters, x, y, count, length, width),
        as_bits(min(terms.norm, LARGEST_ORDER), precision) if has_powers else None,
        TERM=fitted(terms.term, precision),
        DIVISOR=terms.divisor and jitted(terms.divisor),
        LARGEST=terms.norm != 1,
        WHOLE=int(terms.norm) if terms.norm in WHOLE_ORDERS else 0,
        MEAN=terms.mean,
        ROOT=terms.root,
        PATCH=patch,
        STEP=vector_for(width) if is_thin else 1,
        **patch.options,
    )
    if is_thin:
        require_finite(counters)
    return out
