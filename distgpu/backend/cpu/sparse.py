"""Whole matrices between sparse rows, summed in float64.

A pair's sum is its two rows' own sums, plus a correction for each shared column, by rising column.
Pairs whose digits would not survive that are merged.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import compiled, one_a_thread, side_by_side
from distgpu.backend.cpu.sum_terms import finished, with_term
from distgpu.backend.metrics import Finish, Terms
from distgpu.backend.precision import FLOAT32
from distgpu.backend.sparse import (
    HIGHEST_ORDER,
    MOST_CANCELLED,
    RUN,
    SparseRows,
    empty_row,
    in_range,
    of_zeros,
    posting_ranges,
    runs_of,
)
from distgpu.backend.terms import gap

TILE_PAIRS, MERGED_OTHERS = 1 << 16, 1024
"""A tile that is tallied spans all the others, as a column's postings do."""
MOST_CANCELLED_FLOAT32 = 1 << 16
"""Float64 sums have 29 bits more than such rows need."""
PAST_THE_END = np.iinfo(np.int64).max


class _Side(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    fills: np.ndarray
    runs: np.ndarray
    """What each run adds where the other row has nothing. Empty if runs cannot be used."""


class _Postings(NamedTuple):
    """Where each of the rows' entries finds its column among the others' entries, and those."""

    firsts: np.ndarray
    lasts: np.ndarray
    rows: np.ndarray
    values: np.ndarray


term = gap
"""Each copy of a loop has its own."""


def _merge(
    x: _Side, y: _Side, x_ids: np.ndarray, y_ids: np.ndarray, norm: float, width: int, run: int
) -> np.ndarray:
    """Each listed pair's sum. The columns of `width` that neither row has are counted too."""
    x_starts, x_stops, x_columns, x_values, x_fills, x_runs = x
    y_starts, y_stops, y_columns, y_values, y_fills, y_runs = y
    totals = np.empty(len(x_ids))
    for pair in range(len(totals)):
        x_id, y_id = x_ids[pair], y_ids[pair]
        x_stop, y_stop, x_fill, y_fill = x_stops[x_id], y_stops[y_id], x_fills[x_id], y_fills[y_id]
        total, largest, seen = 0.0, 0.0, 0
        # Powers are taken of shares of the largest term, which a first pass finds.
        for takes_powers in range(1 if norm == 1 or norm == np.inf else 2):
            i = x_run = x_starts[x_id]
            j = y_run = y_starts[y_id]
            while i < x_stop or j < y_stop:
                a = x_columns[i] if i < x_stop else PAST_THE_END
                b = y_columns[j] if j < y_stop else PAST_THE_END
                x_run, y_run = x_run + run * (i > x_run), y_run + run * (j > y_run)
                if i == x_run and i + run <= x_stop and len(x_runs) and x_columns[i + run - 1] < b:
                    value, i, seen = x_runs[i // run], i + run, seen + run
                elif (
                    j == y_run and j + run <= y_stop and len(y_runs) and y_columns[j + run - 1] < a
                ):
                    value, j, seen = y_runs[j // run], j + run, seen + run
                else:
                    value = term(
                        x_values[i] if a <= b else x_fill, y_values[j] if b <= a else y_fill
                    )
                    i, j, seen = i + (a <= b), j + (b <= a), seen + 1
                if norm == 1:
                    total += value
                elif takes_powers:
                    share = value / largest
                    total += share * share if norm == 2 else share**norm
                else:
                    largest = max(largest, value)
        if norm == 1:
            totals[pair] = total + (width - seen) * term(x_fill, y_fill) if seen < width else total
        else:
            totals[pair] = largest * (total ** (1 / norm) if 0 < largest < np.inf else 1.0)
    return totals


def _tally(
    x: _Side,
    x_alone: np.ndarray,
    y_alone: np.ndarray,
    postings: _Postings,
    x_start: int,
    norm: float,
    is_tallied: bool,
    tallies: np.ndarray,
) -> None:
    """Add up the corrections. One that cannot be trusted is NaN."""
    for place in range(len(tallies)):
        row, tally = x_start + place, tallies[place]
        for entry in range(x.starts[row], x.stops[row]):
            own = slice(postings.firsts[entry], postings.lasts[entry])
            value, others, values = x.values[entry], postings.rows[own], postings.values[own]
            x_only = term(value, 0.0)
            for posting in range(len(others)):
                # An unsigned index needs no check for a negative one.
                other, y = np.uint64(others[posting]), values[posting]
                both, y_only = term(value, y), term(0.0, y)
                if norm == 1:
                    tally[other] += both - (x_only + y_only - term(0.0, 0.0))
                    continue
                largest = max(x_alone[row], y_alone[other])
                if is_tallied and largest < np.inf:
                    inverse = 1 / largest
                    a, b, c = both * inverse, x_only * inverse, y_only * inverse
                    tally[other] += (
                        a * a - (b * b + c * c) if norm == 2 else a**norm - (b**norm + c**norm)
                    )
                elif not (norm == np.inf and both <= largest and max(x_only, y_only) < largest):
                    tally[other] = np.nan


@compiled
def _settle(
    x_alone: np.ndarray,
    y_alone: np.ndarray,
    x_unstored: np.ndarray,
    y_lengths: np.ndarray,
    zeros_term: float,
    norm: float,
    most_cancelled: float,
    tallies: np.ndarray,
) -> int:
    """Overwrite the tallies with their sums, or with NaN if in doubt. Returns how many are."""
    doubts = 0
    for row in range(len(tallies)):
        totals, x, unstored = tallies[row], x_alone[row], x_unstored[row]
        for other in range(len(totals)):
            tally, y = totals[other], y_alone[other]
            if norm == 1:
                apart = x + y
                if zeros_term:
                    apart += (unstored - y_lengths[other]) * zeros_term
                result = total = apart + tally
            else:
                result, share = max(x, y), min(x, y) / max(x, y)
                apart = 1 + (share * share if norm == 2 else share**norm)
                total = apart + tally
                factor = np.sqrt(total) if norm == 2 else total ** (1 / norm)
                result *= factor if (result > 0) & (result < np.inf) else 1.0
            is_kept = (apart <= abs(total) * most_cancelled) & (abs(total) < np.inf)
            is_sure = (tally == 0) | (is_kept & (result == result))
            totals[other] = result if is_sure else np.nan
            doubts += not is_sure
    return doubts


def _side(rows: SparseRows) -> _Side:
    fills = np.zeros(len(rows)) if rows.fills is None else rows.fills.astype(float)
    return _Side(rows.starts, rows.stops, rows.columns, rows.values, fills, np.empty(0))


class _Sums:
    """One function's sums between two sets of rows."""

    def __init__(
        self,
        rows: SparseRows,
        others: SparseRows,
        function: Callable[..., float],
        norm: float,
        most_cancelled: float,
    ) -> None:
        self._merge, self._tally = with_term(_merge, function), with_term(_tally, function)
        self._norm, self._width, self._most_cancelled = norm, rows.width, most_cancelled
        self._x, self._y, self._nothing = _side(rows), _side(others), _side(empty_row(np, rows))
        if rows.fills is None and others.fills is None:
            self._x = self._x._replace(runs=self._alone(_side(runs_of(np, rows)), True))
            self._y = self._y._replace(runs=self._alone(_side(runs_of(np, others)), False))
        if others.posted_rows is not None:
            self._x_alone, self._y_alone = self._alone(self._x, True), self._alone(self._y, False)
            self._x_unstored, self._y_lengths = rows.width - rows.lengths, others.lengths
            self._of_zeros = of_zeros(function)

    def _alone(self, side: _Side, is_first: bool) -> np.ndarray:
        ids = np.arange(len(side.starts))
        if is_first:
            return self._merge(side, self._nothing, ids, ids * 0, self._norm, 0, RUN)
        return self._merge(self._nothing, side, ids * 0, ids, self._norm, 0, RUN)

    def fill(self, out: np.ndarray, x_start: int, y_start: int, postings: _Postings | None) -> None:
        """The sums of the tile that starts at these rows."""
        if postings is None:
            places = np.arange(out.size)
        else:
            ids, norm = slice(x_start, x_start + len(out)), self._norm
            alone, is_tallied = (self._x_alone, self._y_alone), 1 <= norm <= HIGHEST_ORDER
            out.fill(0)
            self._tally(self._x, *alone, postings, x_start, norm, is_tallied, out)
            own = self._x_alone[ids], self._y_alone, self._x_unstored[ids], self._y_lengths
            if not _settle(*own, self._of_zeros, norm, self._most_cancelled, out):
                return
            places = np.flatnonzero(np.isnan(out))
        i, j = np.divmod(places, out.shape[1])
        i += x_start
        j += y_start
        out.ravel()[places] = self._merge(self._x, self._y, i, j, self._norm, self._width, RUN)


def _matrix(
    terms: Terms, finish: Finish | None, rows: SparseRows, others: SparseRows
) -> np.ndarray:
    out = np.empty((len(rows), len(others)), rows.values.dtype)
    most_cancelled = MOST_CANCELLED_FLOAT32 if out.dtype == FLOAT32.dtype else MOST_CANCELLED
    rows, others = (replace(side, values=side.values.astype(float)) for side in (rows, others))
    postings, columns = None, min(len(others), MERGED_OTHERS)
    if others.posted_rows is not None and others.posted_values is not None:
        firsts, lasts = posting_ranges(np, rows, others)
        postings = _Postings(firsts, lasts, others.posted_rows, others.posted_values.astype(float))
        columns = len(others)
    height = -(-TILE_PAIRS // columns)
    totals = _Sums(rows, others, terms.term, terms.norm, most_cancelled)
    divisors = terms.divisor and _Sums(rows, others, terms.divisor, terms.norm, most_cancelled)
    buffers = one_a_thread(lambda: np.empty((2, min(len(rows), height) * columns)))

    def measure(x_start: int, y_start: int) -> None:
        part = out[x_start : x_start + height, y_start : y_start + columns]
        found, below = (buffer[: part.size].reshape(part.shape) for buffer in buffers())
        totals.fill(found, x_start, y_start, postings)
        if divisors is not None:
            divisors.fill(below, x_start, y_start, postings)
        if rows.means is not None and others.means is not None:
            x_means, y_means = rows.means[x_start:][: len(part)], others.means[y_start:][:columns]
            found -= rows.width * np.square(x_means.astype(float)[:, None] - y_means)
            np.maximum(found, 0, out=found)
        with np.errstate(all="ignore"):
            values = finished(terms, found, None if divisors is None else below, rows.width)
            part[...] = values if finish is None else finish.function(values, *finish[1:])

    starts = range(0, len(rows), height), range(0, len(others), columns)
    side_by_side(measure, [(x, y) for x in starts[0] for y in starts[1]])
    return out


def sparse_terms(
    rows: SparseRows, others: SparseRows, terms: Terms, finish: Finish | None
) -> np.ndarray:
    return in_range(np, partial(_matrix, terms, finish), rows, others, terms)
