"""Sums between sparse rows, by merging each pair's columns. Nothing cancels, and it is slow."""

from typing import NamedTuple

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend import sparse
from distgpu.backend.gpu.arithmetic import jitted
from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.rows import INFINITY, append, listed, tile_slots
from distgpu.backend.gpu.sparse_sums import (
    Sum,
    entries,
    first_at_least,
    norm_of,
    raised,
    without_means,
)
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows

LONG_ROW, PIECES = 16_384, 256
"""A thread merges one pair, but a pair with so long a row is cut into pieces for so many."""

RUN = tl.constexpr(sparse.RUN)
PAST_THE_END = tl.constexpr((1 << 63) - 1)


class Pairs(NamedTuple):
    """Places in a matrix, and their number in an array of one."""

    places: Array
    length: Array

    @classmethod
    def empty(cls, room: int) -> "Pairs":
        return cls(cp.empty(room, cp.int64), cp.zeros(1, cp.int64))


class _Side(NamedTuple):
    """One side's arrays, and the entries that each thread has of it."""

    columns: tl.tensor
    entries: tl.tensor
    runs: tl.tensor
    row_start: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    fill: tl.tensor


@triton.jit
def _between(side: _Side, start: tl.tensor, stop: tl.tensor) -> _Side:
    return _Side(side.columns, side.entries, side.runs, side.row_start, start, stop, side.fill)


@triton.jit
def _cut(x: _Side, y: _Side, pieces: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where these pieces start in both rows. The longer row is cut evenly, between its runs."""
    x_length, y_length = x.stop - x.start, y.stop - y.start
    length, is_x = tl.maximum(x_length, y_length), x_length >= y_length
    offsets = pieces * tl.cdiv(length, pieces.numel * RUN) * RUN
    columns = tl.load(x.columns + x.start + offsets, is_x & (offsets < length), PAST_THE_END)
    columns = tl.load(y.columns + y.start + offsets, ~is_x & (offsets < length), columns)
    columns, longest = tl.where(pieces == 0, 0, columns), tl.max(length)
    return (
        first_at_least(x.columns, x.start, x.stop, columns, longest),
        first_at_least(y.columns, y.start, y.stop, columns, longest),
    )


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
    columns, values, runs, row_start, _, stop, fill = side
    is_next = (column <= other_column) & (entry < stop)
    is_at_run = is_next & ((entry - row_start) & (RUN - 1) == 0) & (entry + RUN <= stop) & has_runs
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
    IN_PIECES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's largest term or compensated sum, and how many columns either row has."""
    zeros = tl.full(x.fill.shape, 0, x.fill.dtype)
    total, carry, i, j, seen = zeros, zeros, x.start, y.start, tl.full(zeros.shape, 0, tl.int64)
    a = tl.load(x.columns + i, i < x.stop, PAST_THE_END)
    b = tl.load(y.columns + j, j < y.stop, PAST_THE_END)
    while tl.max((((i < x.stop) | (j < y.stop)) & (total < INFINITY)).to(tl.int32)) > 0:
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
                term = raised(term, largest, order, NORM)
            term -= carry
            after = total + term
            carry = tl.where(tl.abs(after) < INFINITY, (after - total) - term, 0.0)
        # A pair that has ended stays as it is, so its bits do not depend on its neighbours.
        total = tl.where((taken > 0) & (total < INFINITY), after, total)
        i, j, seen = i + x_taken, j + y_taken, seen + taken
        a, b = _column_at(x, i, x_taken > 0, a), _column_at(y, j, y_taken > 0, b)
    if IN_PIECES:
        total = zeros + (tl.max(total) if NORM == INFINITY else tl.sum(total))
        seen = tl.full(zeros.shape, 0, tl.int64) + tl.sum(seen)
    return total, seen


@Kernel
def _merge(
    out: tl.tensor,
    pairs: tl.tensor,
    n_pairs: tl.tensor,
    long_pairs: tl.tensor,
    n_long_pairs: tl.tensor,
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
    has_x_fills: tl.tensor,
    has_y_fills: tl.tensor,
    long_row: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    divisors: tl.tensor,
    x_means: tl.tensor,
    y_means: tl.tensor,
    gamma: tl.tensor,
    coef0: tl.tensor,
    degree: tl.tensor,
    TERM: tl.constexpr,
    NORM: tl.constexpr,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    FINISH: tl.constexpr,
    LANES: tl.constexpr,
    IN_PIECES: tl.constexpr,
) -> None:
    """The listed pairs, or with no list all `n_pairs`. It may leave some to `long_pairs`."""
    count, skipping = n_pairs if pairs is None else tl.load(n_pairs), has_runs != 0
    tiles, lanes = count if IN_PIECES else tl.cdiv(count, LANES), tl.arange(0, LANES)
    for tile in range(tl.cast(tl.program_id(0), tl.int64), tiles, tl.num_programs(0)):
        if IN_PIECES:
            slots, exists = tl.full((LANES,), 0, tl.int64) + tile, lanes == 0
        else:
            slots, exists = tile_slots(tile, count, LANES)
        places = listed(pairs, slots)
        i, j = places // length, places % length
        x_start, x_stop = tl.load(x_starts + i), tl.load(x_stops + i)
        y_start, y_stop = tl.load(y_starts + j), tl.load(y_stops + j)
        x_fill = tl.load(x_fills + i, has_x_fills != 0, 0.0)
        y_fill = tl.load(y_fills + j, has_y_fills != 0, 0.0)
        if long_pairs is not None:
            is_long = tl.maximum(x_stop - x_start, y_stop - y_start) >= long_row
            if tl.max(is_long.to(tl.int32)) > 0:
                append(long_pairs, n_long_pairs, places, is_long & exists)
            x_stop, y_stop = tl.where(is_long, x_start, x_stop), tl.where(is_long, y_start, y_stop)
            exists &= ~is_long
        x = _Side(x_columns, x_values, x_runs, x_start, x_start, x_stop, x_fill)
        y = _Side(y_columns, y_values, y_runs, y_start, y_start, y_stop, y_fill)
        if IN_PIECES:
            x_start, y_start = _cut(x, y, lanes)
            x_stop, y_stop = _cut(x, y, lanes + 1)
            x, y = _between(x, x_start, x_stop), _between(y, y_start, y_stop)
        if NORM == 1:
            result, seen = _walk(x, y, skipping, None, order, TERM, NORM, ROOT, IN_PIECES)
            rest = (width - seen).to(result.dtype) * TERM(x_fill, y_fill)
            result = tl.where(seen < width, result + rest, result)
        else:
            result, seen = _walk(x, y, skipping, None, order, TERM, INFINITY, ROOT, IN_PIECES)
            if NORM != INFINITY:
                total, seen = _walk(x, y, skipping, result, order, TERM, NORM, ROOT, IN_PIECES)
                result = norm_of(total, result, order, NORM)
        if x_means is not None:
            result = without_means(result, tl.load(x_means + i) - tl.load(y_means + j), width)
        below = None if divisors is None else tl.load(divisors + places)
        result = entries(result, below, width, (gamma, coef0, degree), MEAN, ROOT, FINISH)
        tl.store(out + places, result, exists)


class Merger:
    """Takes one sum between two sets of rows. It first sums their runs, if they have any."""

    def __init__(self, rows: SparseRows, others: SparseRows, wanted: Sum) -> None:
        self._rows, self._others, self._wanted = rows, others, wanted
        self._runs: tuple[Array, Array] | None = None
        has_fills = rows.fills is not None or others.fills is not None
        if max(rows.longest, others.longest) >= sparse.RUN and not has_fills:
            self._runs = self._each_alone(sparse.runs_of(cp, rows), sparse.runs_of(cp, others))

    def alone(self) -> tuple[Array, Array]:
        """What each row of either side adds up to where the other side has nothing."""
        return self._each_alone(self._rows, self._others)

    def everything(self) -> Array:
        return self._merged(self._rows, self._others, self._wanted)

    def mend(self, out: Array, pairs: Pairs) -> None:
        self._launch(out, pairs, self._rows, self._others, self._wanted)

    def _each_alone(self, x: SparseRows, y: SparseRows) -> tuple[Array, Array]:
        nothing, bare = sparse.empty_row(cp, x), self._wanted.bare()
        return self._merged(x, nothing, bare), self._merged(nothing, y, bare)

    def _merged(self, x: SparseRows, y: SparseRows, wanted: Sum) -> Array:
        out = cp.empty((len(x), len(y)), wanted.precision.dtype)
        self._launch(out, (None, out.size), x, y, wanted)
        return out

    def _launch(
        self, out: Array, pairs: tuple[Array, Array], x: SparseRows, y: SparseRows, wanted: Sum
    ) -> None:
        x_runs, y_runs = self._runs or (None, None)
        flags = [int(array is not None) for array in (x_runs, x.fills, y.fills)]
        arguments = *_arrays(x, x_runs), *_arrays(y, y_runs), *flags, LONG_ROW, len(y)

        def launch(taken: tuple[Array, Array], left: tuple[Array, Array], in_pieces: bool) -> None:
            lanes = PIECES if in_pieces else WARP
            _merge(
                warp_programs(out.size if in_pieces else ceil_div(out.size, lanes)),
                *(out, *taken, *left, *arguments, *wanted.last_arguments()),
                TERM=jitted(wanted.terms.term),
                **wanted.constants(),
                LANES=lanes,
                IN_PIECES=in_pieces,
                num_warps=lanes // WARP,
            )

        if max(x.longest, y.longest) < LONG_ROW:
            launch(pairs, (None, None), in_pieces=False)
        else:
            launch(pairs, long_pairs := Pairs.empty(out.size), in_pieces=False)
            launch(long_pairs, (None, None), in_pieces=True)


def _arrays(rows: SparseRows, runs: Array | None) -> tuple[Array, ...]:
    """The values stand in for what is missing, so that fewer kernels are compiled."""
    optional = (rows.values if array is None else array for array in (rows.fills, runs))
    return rows.starts, rows.stops, rows.columns, rows.values, *optional
