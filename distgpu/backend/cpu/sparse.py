"""Whole matrices between sparse rows, summed in float64 by merging each pair's columns."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import compiled, side_by_side
from distgpu.backend.cpu.sum_terms import finished, with_term
from distgpu.backend.metrics import Finish, Terms
from distgpu.backend.sparse import RUN, SparseRows, empty_row, of_zeros, posting_ranges, runs_of
from distgpu.backend.terms import gap

TILE_ROWS, TILE_OTHERS = 64, 1024
PAST_THE_END = np.iinfo(np.int64).max


class _Side(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    fills: np.ndarray
    runs: np.ndarray
    """What each run adds where the other row has nothing. Empty if runs cannot be used."""


term = gap
"""Each copy of `_merge` has its own."""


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


@compiled
def _mark(
    meets: np.ndarray, stops: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, posted: np.ndarray
) -> None:
    for row in range(len(stops)):
        for entry in range(stops[row - 1] if row else 0, stops[row]):
            for posting in range(firsts[entry], lasts[entry]):
                meets[row, posted[posting]] = True


def _side(rows: SparseRows) -> _Side:
    fills = np.zeros(len(rows)) if rows.fills is None else rows.fills.astype(float)
    return _Side(rows.starts, rows.stops, rows.columns, rows.values, fills, np.empty(0))


class _Sums:
    """One function's sums between two sets of rows."""

    def __init__(
        self, rows: SparseRows, others: SparseRows, function: Callable[..., float], norm: float
    ) -> None:
        self._merge, self._norm, self._width = with_term(_merge, function), norm, rows.width
        self._x, self._y, self._nothing = _side(rows), _side(others), _side(empty_row(np, rows))
        if rows.fills is None and others.fills is None:
            self._x = self._x._replace(runs=self._alone(_side(runs_of(np, rows)), True))
            self._y = self._y._replace(runs=self._alone(_side(runs_of(np, others)), False))
        if others.posted_rows is not None:
            self._x_alone, self._y_alone = self._alone(self._x, True), self._alone(self._y, False)
            self._x_lengths, self._y_lengths = rows.lengths, others.lengths
            self._of_zeros = of_zeros(function)

    def _alone(self, side: _Side, is_first: bool) -> np.ndarray:
        ids = np.arange(len(side.starts))
        if is_first:
            return self._merge(side, self._nothing, ids, ids * 0, self._norm, 0, RUN)
        return self._merge(self._nothing, side, ids * 0, ids, self._norm, 0, RUN)

    def merged(self, x_ids: np.ndarray, y_ids: np.ndarray) -> np.ndarray:
        return self._merge(self._x, self._y, x_ids, y_ids, self._norm, self._width, RUN)

    def apart(self, x_ids: slice, y_ids: slice) -> np.ndarray:
        """The sums of pairs that share no column."""
        x, y = self._x_alone[x_ids, None], self._y_alone[y_ids]
        if self._norm == 1:
            rest = self._width - self._x_lengths[x_ids, None] - self._y_lengths[y_ids]
            return x + y + rest * self._of_zeros
        largest = np.maximum(x, y)
        factors = (1 + (np.minimum(x, y) / largest) ** self._norm) ** (1 / self._norm)
        return np.where((largest > 0) & (largest < np.inf), largest * factors, largest)


def sparse_terms(
    rows: SparseRows, others: SparseRows, terms: Terms, finish: Finish | None
) -> np.ndarray:
    out = np.empty((len(rows), len(others)), rows.values.dtype)
    rows, others = (replace(side, values=side.values.astype(float)) for side in (rows, others))
    meets = np.full(out.shape, others.posted_rows is None)
    if others.posted_rows is not None:
        _mark(meets, rows.stops, *posting_ranges(np, rows, others), others.posted_rows)
    totals = _Sums(rows, others, terms.term, terms.norm)
    divisors = terms.divisor and _Sums(rows, others, terms.divisor, terms.norm)

    def measure(x_start: int, y_start: int) -> None:
        tile = slice(x_start, x_start + TILE_ROWS), slice(y_start, y_start + TILE_OTHERS)
        i, j = np.nonzero(meets[tile])

        def add_up(sums: _Sums) -> np.ndarray:
            found = np.empty(out[tile].shape) if len(i) == out[tile].size else sums.apart(*tile)
            found[i, j] = sums.merged(i + x_start, j + y_start)
            return found

        with np.errstate(all="ignore"):
            below = None if divisors is None else add_up(divisors)
            values = finished(terms, add_up(totals), below, rows.width)
            out[tile] = values if finish is None else finish.function(values, *finish[1:])

    starts = range(0, len(rows), TILE_ROWS), range(0, len(others), TILE_OTHERS)
    side_by_side(measure, [(x, y) for x in starts[0] for y in starts[1]])
    return out
