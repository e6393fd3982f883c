"""Whole matrices of the metrics that are no matrix product, summed in float64 column by column."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from distgpu.backend.cpu import arithmetic
from distgpu.backend.cpu.device import compiled, one_a_thread, side_by_side
from distgpu.backend.cpu.finite import require_finite
from distgpu.backend.metrics import SHRINK, Terms
from distgpu.backend.protocol import THIN, Rows
from distgpu.backend.terms import fingerprint, gap, rebound

TILE_ROWS, TILE_OTHERS = 256, 128


@cache
def with_term(loop: Callable[..., Any], function: Callable[..., float]) -> Callable[..., Any]:
    """A compiled copy of a loop, whose global `term` is one of `backend.terms` on numbers."""
    copy = rebound(loop, {"term": arithmetic.on_numbers(function)})
    copy.__qualname__ = f"{loop.__name__}_{fingerprint(function, arithmetic)}"
    return compiled(copy)


term = gap
"""Each copy of `_add_up` has its own."""


def _add_up(x: np.ndarray, columns: np.ndarray, norm: float, totals: np.ndarray) -> None:
    """The other rows are transposed, so that every SIMD lane follows a pair of its own."""
    width, count = columns.shape
    largest = np.empty(count)
    for row in range(len(x)):
        total = totals[row]
        total[:], largest[:] = 0, 0
        for column in range(width):
            value, others = np.float64(x[row, column]), columns[column]
            if norm == 1:
                for other in range(count):
                    total[other] += term(value, np.float64(others[other]))
            else:
                for other in range(count):
                    largest[other] = max(largest[other], term(value, np.float64(others[other])))
        if norm == 1:
            continue
        # Powers are taken of shares of the largest term, so that none over- or underflows.
        for column in range(width if norm < np.inf else 0):
            value, others = np.float64(x[row, column]), columns[column]
            for other in range(count):
                part = term(value, np.float64(others[other]))
                total[other] += arithmetic.share_power(part, largest[other], norm)
        for other in range(count):
            is_scaled = 0 < largest[other] < np.inf
            total[other] = largest[other] * (total[other] ** (1 / norm) if is_scaled else 1.0)


def finished(
    terms: Terms, totals: np.ndarray, divisors: np.ndarray | None, width: int
) -> np.ndarray:
    """Distances from the sums of their terms, which they overwrite.

    A quotient is NaN if either of its sums overflowed.
    """
    with np.errstate(all="ignore"):
        if divisors is not None:
            if np.inf in (totals.max(), divisors.max()):
                divisors[np.maximum(totals, divisors) == np.inf] = np.nan
            np.divide(totals, divisors, out=totals, where=totals != 0)
        elif terms.root:
            np.sqrt(np.maximum(totals, 0, out=totals), out=totals)
        elif terms.mean:
            totals /= width
    return totals


@compiled
def _turn(values: np.ndarray, columns: np.ndarray) -> None:
    for column in range(len(columns)):
        for row in range(len(values)):
            columns[column, row] = values[row, column]


def sum_terms(rows: Rows, others: Rows, terms: Terms) -> np.ndarray:
    (count, width), length = rows.values.shape, len(others.values)
    if min(count, length) <= THIN:
        require_finite(rows, others)
    out = np.empty((count, length), rows.precision.dtype)
    most_others = min(length, TILE_OTHERS)
    turned = one_a_thread(lambda: np.empty(width * most_others, out.dtype))
    sums = one_a_thread(lambda: np.empty((2, min(count, TILE_ROWS) * most_others)))

    def measure(x_start: int, y_start: int) -> None:
        x = rows.values[x_start : x_start + TILE_ROWS]
        y = others.values[y_start : y_start + TILE_OTHERS]
        part = out[x_start : x_start + TILE_ROWS, y_start : y_start + TILE_OTHERS]
        _turn(y, columns := turned()[: y.size].reshape(width, -1))

        def add_up(x: np.ndarray, function: Callable[..., float], slot: int) -> np.ndarray:
            totals = sums()[slot, : part.size].reshape(part.shape)
            with_term(_add_up, function)(x, columns, terms.norm, totals)
            return totals

        def distances(x: np.ndarray) -> np.ndarray:
            divisors = None if terms.divisor is None else add_up(x, terms.divisor, 1)
            return finished(terms, add_up(x, terms.term, 0), divisors, width)

        with np.errstate(over="ignore"):
            part[...] = distances(x)
            if terms.divisor is not None and (overflowed := np.isnan(part)).any():
                columns *= SHRINK
                np.copyto(part, distances(x * SHRINK), where=overflowed)

    tiles = [(x, y) for x in range(0, count, TILE_ROWS) for y in range(0, length, TILE_OTHERS)]
    side_by_side(measure, tiles)
    return out
