"""Whole matrices between sparse rows. Each thread merges the columns of one pair.

A pair that shares no column needs no merge: its sum is that of its two rows' own sums.
"""

import math
from typing import Any, NamedTuple

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend import sparse
from distgpu.backend.gpu.arithmetic import as_bits, from_bits, jitted, positive_power
from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.reference import _root
from distgpu.backend.gpu.rows import INFINITY, append, listed, tile_slots
from distgpu.backend.gpu.sum_terms import LARGEST_ORDER, _quotient
from distgpu.backend.metrics import Finish, Terms
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows

RUN, LANES = tl.constexpr(sparse.RUN), tl.constexpr(WARP)
MARKED_ENTRIES, LISTED_PAIRS = tl.constexpr(16), tl.constexpr(2048)
APART_ROWS, APART_OTHERS = tl.constexpr(8), tl.constexpr(256)
PAST_THE_END = tl.constexpr((1 << 63) - 1)
ANY_ORDER = 0
"""As a kernel's `NORM`, one that is not 1, 2 or infinity, and so is an argument."""


class _Side(NamedTuple):
    """One side's arrays, and the row that each thread has of it."""

    columns: tl.tensor
    entries: tl.tensor
    runs: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    fill: tl.tensor


@Kernel
def _mark(
    meets: tl.tensor,
    x_ids: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    posted: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
) -> None:
    """Mark the pairs that share a column. Writes that race all write 1."""
    entries, _ = tile_slots(tl.program_id(0), count, MARKED_ENTRIES)
    row = meets + tl.load(x_ids + entries)[:, None] * length
    first, last = tl.load(firsts + entries), tl.load(lasts + entries)
    for step in range(0, tl.max(last - first), LANES):
        postings = first[:, None] + step + tl.arange(0, LANES)[None, :]
        exists = postings < last[:, None]
        tl.store(row + tl.load(posted + postings, exists, 0), 1, exists)


@Kernel
def _list(pairs: tl.tensor, n_pairs: tl.tensor, meets: tl.tensor, count: tl.tensor) -> None:
    slots = tl.cast(tl.program_id(0), tl.int64) * LISTED_PAIRS + tl.arange(0, LISTED_PAIRS)
    append(pairs, n_pairs, slots, tl.load(meets + slots, slots < count, 0) != 0)


@triton.jit
def _raised(term: tl.tensor, largest: tl.tensor, order: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """Powers are taken of shares of the largest term, so that none over- or underflows."""
    share = _quotient(term, largest)
    return share * share if NORM == 2 else positive_power(share, from_bits(order, share.dtype))


@triton.jit
def _norm(total: tl.tensor, largest: tl.tensor, order: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == 2:
        result = largest * _root(total)
    else:
        half = positive_power(total, 0.5 / from_bits(order, total.dtype))
        result = largest * half * half
    return tl.where((largest > 0) & (largest < INFINITY), result, largest)


@triton.jit
def _finished(
    result: tl.tensor,
    divisors: tl.tensor,
    places: tl.tensor,
    width: tl.tensor,
    numbers: tl.tuple,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    FINISH: tl.constexpr,
) -> tl.tensor:
    REAL: tl.constexpr = result.dtype
    if divisors is not None:
        result = tl.where(result == 0, 0.0, _quotient(result, tl.load(divisors + places)))
    if MEAN:
        result = _quotient(result, tl.full(result.shape, 0, REAL) + width.to(REAL))
    if ROOT:
        result = _root(tl.maximum(result, 0.0))
    if FINISH is not None:
        gamma, coef0 = from_bits(numbers[0], REAL), from_bits(numbers[1], REAL)
        result = FINISH(result, gamma, coef0, from_bits(numbers[2], REAL))
    return result


@triton.jit
def _column_at(side: _Side, entry: tl.tensor, has_moved: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Threads read far apart, so those that have not moved read nothing."""
    exists = entry < side.stop
    return tl.load(side.columns + entry, exists & has_moved, tl.where(exists, last, PAST_THE_END))


@triton.jit
def _step(
    side: _Side,
    entry: tl.tensor,
    column: tl.tensor,
    other_column: tl.tensor,
    has_runs: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """One row's value in the pair's next column, or its run's sum, and how far that takes it."""
    columns, values, runs, start, stop, fill = side
    is_next = (column <= other_column) & (entry < stop)
    is_at_run = is_next & ((entry - start) & (RUN - 1) == 0) & (entry + RUN <= stop) & has_runs
    skips = tl.load(columns + entry + (RUN - 1), is_at_run, PAST_THE_END) < other_column
    taken = tl.where(skips, RUN, is_next.to(tl.int32))
    value = tl.load(values + entry, is_next, fill)
    return value, tl.load(runs + entry // RUN, skips, 0.0), skips, taken


@triton.jit
def _walk(
    x: _Side,
    y: _Side,
    has_runs: tl.tensor,
    largest: tl.tensor,
    order: tl.tensor,
    TERM: tl.constexpr,
    NORM: tl.constexpr,
    ROOT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's largest term or compensated sum, and how many columns either row has."""
    total, carry = tl.full((LANES,), 0, x.fill.dtype), tl.full((LANES,), 0, x.fill.dtype)
    i, j, seen = x.start, y.start, tl.full((LANES,), 0, tl.int64)
    a = tl.load(x.columns + i, i < x.stop, PAST_THE_END)
    b = tl.load(y.columns + j, j < y.stop, PAST_THE_END)
    while tl.max(((i < x.stop) | (j < y.stop)).to(tl.int32)) > 0:
        x_value, x_run, x_skips, x_taken = _step(x, i, a, b, has_runs)
        y_value, y_run, y_skips, y_taken = _step(y, j, b, a, has_runs)
        term, taken = TERM(x_value, y_value).to(total.dtype), tl.maximum(x_taken, y_taken)
        if ROOT:  # which would magnify what a card's division leaves of equal values' term
            term = tl.where(x_value == y_value, 0.0, term)
        term = tl.where(x_skips, x_run, tl.where(y_skips, y_run, term))
        if NORM == INFINITY:
            after = tl.maximum(total, term)
        else:
            if NORM != 1:
                term = _raised(term, largest, order, NORM)
            term -= carry
            after = total + term
            carry = tl.where(tl.abs(after) < INFINITY, (after - total) - term, 0.0)
        # A pair that has ended stays as it is, so its bits do not depend on its neighbours.
        total = tl.where(taken > 0, after, total)
        i, j, seen = i + x_taken, j + y_taken, seen + taken
        a, b = _column_at(x, i, x_taken > 0, a), _column_at(y, j, y_taken > 0, b)
    return total, seen


@Kernel
def _merge(
    out: tl.tensor,
    pairs: tl.tensor,
    n_pairs: tl.tensor,
    x_starts: tl.tensor,
    x_stops: tl.tensor,
    x_columns: tl.tensor,
    x_values: tl.tensor,
    x_fills: tl.tensor,
    x_runs: tl.tensor,
    y_starts: tl.tensor,
    y_stops: tl.tensor,
    y_columns: tl.tensor,
    y_values: tl.tensor,
    y_fills: tl.tensor,
    y_runs: tl.tensor,
    has_runs: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    divisors: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    TERM: tl.constexpr,
    NORM: tl.constexpr,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    FINISH: tl.constexpr,
) -> None:
    """The listed pairs, or with no list all `n_pairs`. Columns that neither row has count too."""
    count, skipping = n_pairs if pairs is None else tl.load(n_pairs), has_runs != 0
    for tile in range(
        tl.cast(tl.program_id(0), tl.int64), tl.cdiv(count, LANES), tl.num_programs(0)
    ):
        slots, exists = tile_slots(tile, count, LANES)
        places = listed(pairs, slots)
        i, j = places // length, places % length
        x_fill, y_fill = tl.load(x_fills + i), tl.load(y_fills + j)
        x = _Side(x_columns, x_values, x_runs, tl.load(x_starts + i), tl.load(x_stops + i), x_fill)
        y = _Side(y_columns, y_values, y_runs, tl.load(y_starts + j), tl.load(y_stops + j), y_fill)
        if NORM == 1:
            result, seen = _walk(x, y, skipping, None, order, TERM, NORM, ROOT)
            rest = (width - seen).to(result.dtype) * TERM(x_fill, y_fill)
            result = tl.where(seen < width, result + rest, result)
        else:
            result, seen = _walk(x, y, skipping, None, order, TERM, INFINITY, ROOT)
            if NORM != INFINITY:
                total, seen = _walk(x, y, skipping, result, order, TERM, NORM, ROOT)
                result = _norm(total, result, order, NORM)
        numbers = gamma, coef0, degree
        result = _finished(result, divisors, places, width, numbers, MEAN, ROOT, FINISH)
        tl.store(out + places, result, exists)


@Kernel
def _apart(
    out: tl.tensor,
    x_alone: tl.tensor,
    x_lengths: tl.tensor,
    y_alone: tl.tensor,
    y_lengths: tl.tensor,
    of_zeros: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    divisors: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    NORM: tl.constexpr,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    FINISH: tl.constexpr,
) -> None:
    """Every pair as if it shared no column."""
    across = tl.cdiv(length, APART_OTHERS)
    i, x_exists = tile_slots(tl.program_id(0) // across, count, APART_ROWS)
    j, y_exists = tile_slots(tl.program_id(0) % across, length, APART_OTHERS)
    x, y = tl.load(x_alone + i)[:, None], tl.load(y_alone + j)[None, :]
    if NORM == 1:
        result = x + y
        if of_zeros is not None:
            rest = (width - tl.load(x_lengths + i))[:, None] - tl.load(y_lengths + j)[None, :]
            result += rest.to(x.dtype) * from_bits(of_zeros, x.dtype)
    else:
        result = tl.maximum(x, y)
        if NORM != INFINITY:
            result = _norm(_raised(tl.minimum(x, y), result, order, NORM) + 1, result, order, NORM)
    places, numbers = i[:, None] * length + j[None, :], (gamma, coef0, degree)
    result = _finished(result, divisors, places, width, numbers, MEAN, ROOT, FINISH)
    tl.store(out + places, result, x_exists[:, None] & y_exists[None, :])


def _meeting(rows: SparseRows, others: SparseRows) -> tuple[Array, Array]:
    """The pairs that share a column, as places in the matrix, and their number on the device."""
    size, entries = len(rows) * len(others), len(rows.values)
    meets, pairs, count = cp.zeros(size, cp.uint8), cp.empty(size, cp.int64), cp.zeros(1, cp.int64)
    _mark(
        ceil_div(entries, MARKED_ENTRIES.value),
        *(meets, sparse.entry_rows(cp, rows), *sparse.posting_ranges(cp, rows, others)),
        *(others.posted_rows, entries, len(others)),
    )
    _list(ceil_div(size, LISTED_PAIRS.value), pairs, count, meets, size)
    return pairs, count


def _arrays(rows: SparseRows, runs: Array | None) -> tuple[Array, ...]:
    """Arrays stand in for what is missing, so that fewer kernels are compiled."""
    fills = cp.zeros(len(rows), rows.values.dtype) if rows.fills is None else rows.fills
    return (
        rows.starts,
        rows.stops,
        rows.columns,
        rows.values,
        fills,
        fills if runs is None else runs,
    )


def _add_up(
    rows: SparseRows,
    others: SparseRows,
    meeting: tuple[Array, Array] | None,
    terms: Terms,
    divisors: Array | None = None,
    finish: Finish | None = None,
) -> Array:
    precision, nothing = precision_for(rows.values.dtype), sparse.empty_row(cp, rows)
    order = as_bits(min(terms.norm, LARGEST_ORDER), precision)
    norm = terms.norm if terms.norm in (1, 2, math.inf) else ANY_ORDER
    numbers = [as_bits(number, precision) for number in (finish[1:] if finish else (0, 0, 0))]
    # The last arguments and constants of a kernel, for distances and for bare sums.
    whole = (rows.width, order, divisors, *numbers), (terms.mean, terms.root, finish)
    bare = (0, order, None, 0, 0, 0), (False, False, None)

    def constants(mean: bool, root: bool, finish: Finish | None) -> dict[str, Any]:
        return {"NORM": norm, "MEAN": mean, "ROOT": root, "FINISH": finish and jitted(finish[0])}

    def merge(
        x: SparseRows,
        y: SparseRows,
        runs: tuple[Array, Array] | None = None,
        ending: Any = bare,
        into: tuple[Array, Array, Array] | None = None,
    ) -> Array:
        size = len(x) * len(y)
        out, pairs, count = into or (cp.empty((len(x), len(y)), precision.dtype), None, size)
        _merge(
            warp_programs(ceil_div(size, WARP)),
            *(out, pairs, count, *_arrays(x, runs and runs[0]), *_arrays(y, runs and runs[1])),
            *(int(runs is not None), len(y), *ending[0]),
            TERM=jitted(terms.term),
            **constants(*ending[1]),
            num_warps=1,
        )
        return out

    runs = None
    if rows.fills is None and others.fills is None:
        runs = merge(sparse.runs_of(cp, rows), nothing), merge(nothing, sparse.runs_of(cp, others))
    if meeting is None:
        return merge(rows, others, runs, whole)
    out, of_zeros = cp.empty((len(rows), len(others)), precision.dtype), sparse.of_zeros(terms.term)
    _apart(
        ceil_div(len(rows), APART_ROWS.value) * ceil_div(len(others), APART_OTHERS.value),
        *(out, merge(rows, nothing, runs), rows.lengths),
        *(merge(nothing, others, runs), others.lengths),
        as_bits(of_zeros, precision) if of_zeros else None,
        *(len(rows), len(others), *whole[0]),
        **constants(*whole[1]),
    )
    return merge(rows, others, runs, whole, (out, *meeting))


def sparse_terms(
    rows: SparseRows, others: SparseRows, terms: Terms, finish: Finish | None
) -> Array:
    meeting = None if others.posted_rows is None else _meeting(rows, others)
    divisors = terms.divisor and _add_up(rows, others, meeting, Terms(terms.divisor))
    return _add_up(rows, others, meeting, terms, divisors, finish)
