"""Sums between sparse rows, at a cost for each column that a pair shares and none for the others.

A pair's sum is its two rows' own sums, plus a correction for each shared column. The corrections
are tallied in fixed point, in a unit that the pair alone decides, so their order changes no bit.
Pairs whose digits would not survive that are listed, to be merged.
"""

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend import sparse
from distgpu.backend.gpu.arithmetic import as_bits, from_bits, jitted
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, append
from distgpu.backend.gpu.sparse_merge import Pairs
from distgpu.backend.gpu.sparse_postings import (
    POSTINGS,
    Meetings,
    open_share,
    postings_of,
    shares_of,
)
from distgpu.backend.gpu.sparse_sums import Sum, entries, norm_of, raised, without_means
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows

TILE, STRETCH = tl.constexpr(256), tl.constexpr(2048)
"""A warp settles so many entries of a row at once, and so many in all."""

STEPS = tl.constexpr(2.0**55)
"""In a unit. A tally holds twice its steps, and is odd if it is not to be trusted."""
LEAST_FLOAT32, LEAST_FLOAT64 = tl.constexpr(2.0**-31), tl.constexpr(2.0**-20)
"""The smallest product, in units, that keeps 24 or 35 bits."""
MOST_CANCELLED = tl.constexpr(sparse.MOST_CANCELLED)
HIGHEST_ORDER = tl.constexpr(sparse.HIGHEST_ORDER)


@triton.jit
def _unit(x_size: tl.tensor, y_size: tl.tensor, PRODUCT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A power of two above half of any plain sum's corrections, and its inverse.

    If one of them is not positive, the other is out of range.
    """
    bound = x_size * y_size if PRODUCT else x_size + y_size
    if bound.dtype == tl.float64:
        bits = bound.to(tl.int64, bitcast=True) & (0x7FF << 52)
        inverse = (0x7FE << 52) - bits
    else:
        bits = bound.to(tl.int32, bitcast=True) & (0xFF << 23)
        inverse = (0xFE << 23) - bits
    return from_bits(bits, bound.dtype), from_bits(inverse, bound.dtype)


@triton.jit
def _correction(
    x: tl.tensor,
    y: tl.tensor,
    x_size: tl.tensor,
    y_size: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    NORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What sharing a column adds to a pair's sum, in its units, and whether that can be tallied."""
    REAL: tl.constexpr = y.dtype
    zeros = tl.full(y.shape, 0, REAL)
    both = TERM(zeros + x, y).to(REAL)
    x_only, y_only = TERM(zeros + x, zeros).to(REAL), TERM(zeros, y).to(REAL)
    if NORM == 1:
        unit, inverse = _unit(x_size, y_size, PRODUCT)
        units = (both - (x_only + y_only - TERM(zeros, zeros))) * inverse
        is_sound = (unit > 0) & (inverse > 0)
        if PRODUCT:  # whose sum may be far below its unit
            is_sound &= tl.abs(units) >= (LEAST_FLOAT64 if tl.float64 == REAL else LEAST_FLOAT32)
    else:
        largest = tl.maximum(x_size, y_size)
        apart = raised(x_only, largest, order, NORM) + raised(y_only, largest, order, NORM)
        units, p = raised(both, largest, order, NORM) - apart, from_bits(order, REAL)
        is_sound = (largest < INFINITY) & (p >= 1) & (p <= HIGHEST_ORDER)
    return units, is_sound & (tl.abs(units) < INFINITY)


@Kernel
def _tally(
    tallies: tl.tensor,
    x_ids: tl.tensor,
    x_values: tl.tensor,
    x_sizes: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    ends: tl.tensor,
    y_ids: tl.tensor,
    y_values: tl.tensor,
    y_sizes: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    NORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    for share in range(tl.program_id(0).to(tl.int64), shares_of(ends, count), tl.num_programs(0)):
        done, stop, entry = open_share(share, ends, count)
        while done < stop:
            i, x = tl.load(x_ids + entry), tl.load(x_values + entry)
            x_size = tl.load(x_sizes + i)
            first, last, done = postings_of(entry, done, stop, (firsts, lasts, ends))
            for posting in range(first, last, POSTINGS):
                postings = posting + tl.arange(0, POSTINGS)
                exists = postings < last
                j, y = tl.load(y_ids + postings, exists, 0), tl.load(y_values + postings, exists, 1)
                y_size, places = tl.load(y_sizes + j), tallies + i * length + j
                units, is_sound = _correction(x, y, x_size, y_size, order, TERM, NORM, PRODUCT)
                steps = (tl.where(is_sound, units, 0.0) * STEPS).to(tl.int64)
                tl.atomic_add(places, steps * 2, exists & (steps != 0), sem="relaxed")
                tl.atomic_or(places, 1, exists & ~is_sound, sem="relaxed")
            entry += 1


@Kernel
def _settle(
    out: tl.tensor,
    doubts: tl.tensor,
    n_doubts: tl.tensor,
    tallies: tl.tensor,
    x_alone: tl.tensor,
    y_alone: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    x_lengths: tl.tensor,
    y_lengths: tl.tensor,
    of_zeros: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    divisors: tl.tensor,
    x_means: tl.tensor,
    y_means: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    NORM: tl.constexpr,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    FINISH: tl.constexpr,
) -> None:
    """Write every entry from its tally, and list those in doubt."""
    across, program = tl.cdiv(length, STRETCH), tl.cast(tl.program_id(0), tl.int64)
    i, start = program // across, program % across * STRETCH
    x, lanes = tl.load(x_alone + i), tl.arange(0, TILE)
    for first in range(start, tl.minimum(start + STRETCH, length), TILE):
        # Adding the lanes last leaves one address for a thread to compute.
        exists, place = lanes < tl.minimum(length - first, TILE).to(tl.int32), i * length + first
        tally = tl.load(tallies + place + lanes, exists, 0)
        y = tl.load(y_alone + first + lanes, exists, 1.0)
        units, is_in_doubt = tally.to(x.dtype) * (0.5 / STEPS), (tally & 1) != 0
        if NORM == 1:
            apart = x + y
            if of_zeros is not None:
                y_length = tl.load(y_lengths + first + lanes, exists, 0)
                rest = width - tl.load(x_lengths + i) - y_length
                apart += rest.to(x.dtype) * from_bits(of_zeros, x.dtype)
            if x_norms is None:
                unit, _ = _unit(x, y, False)
            else:
                y_norm = tl.load(y_norms + first + lanes, exists, 1.0)
                unit, _ = _unit(tl.load(x_norms + i), y_norm, True)
            total = tl.where(tally == 0, apart, apart + units * unit)
            result = total
        else:
            largest = tl.maximum(x, y)
            apart = raised(tl.minimum(x, y), largest, order, NORM) + 1
            total = apart + units
            result = norm_of(total, largest, order, NORM)
        is_in_doubt |= apart > tl.abs(total) * MOST_CANCELLED
        if x_means is not None:
            gaps = tl.load(x_means + i) - tl.load(y_means + first + lanes, exists, 0.0)
            result = without_means(result, gaps, width)
        below = None if divisors is None else tl.load(divisors + place + lanes, exists, 1.0)
        result = entries(result, below, width, (gamma, coef0, degree), MEAN, ROOT, FINISH)
        tl.store(out + place + lanes, result, exists)
        if tl.max(is_in_doubt.to(tl.int32)) > 0:
            append(doubts, n_doubts, place + lanes, is_in_doubt & exists)


def tallied(
    rows: SparseRows,
    others: SparseRows,
    meetings: Meetings,
    wanted: Sum,
    alone: tuple[Array, Array],
    norms: tuple[Array, Array] | None,
) -> tuple[Array, Pairs]:
    """The matrix, and where it may be wrong. Sums of products need their rows' Euclidean norms."""
    shape, count = (len(rows), len(others)), len(rows.values)
    tallies, (x_sizes, y_sizes) = cp.zeros(shape, cp.int64), norms or alone
    if count:
        _tally(
            meetings.programs(len(others)),
            *(tallies, rows.owners, rows.values, x_sizes, *meetings[:-1]),
            *(others.posted_rows, others.posted_values, y_sizes, count, len(others), wanted.order),
            TERM=jitted(wanted.terms.term),
            NORM=wanted.norm,
            PRODUCT=norms is not None,
            num_warps=1,
        )
    unstored: tuple[Array, ...] = None, None, None
    if of_zeros := sparse.of_zeros(wanted.terms.term):
        unstored = rows.lengths, others.lengths, as_bits(of_zeros, wanted.precision)
    out, doubts = cp.empty(shape, wanted.precision.dtype), Pairs.empty(tallies.size)
    _settle(
        len(rows) * ceil_div(len(others), STRETCH.value),
        *(out, *doubts, tallies, *alone, *(norms or (None, None)), *unstored, *shape),
        *wanted.last_arguments(),
        **wanted.constants(),
        num_warps=1,
    )
    return out, doubts
