"""Sparse rows, and the array code for them that both backends share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from distgpu.backend.metrics import SHRINK, Terms
from distgpu.backend.precision import precision_for
from distgpu.backend.terms import Real

Array: TypeAlias = Any
"""As in the protocol, which imports this file."""

RUN = 128
"""So many entries of a row are summed ahead, and a pair that shares none of them takes the sum."""

MOST_CANCELLED = 8
"""A tallied sum may be this many times smaller than its rows' own sums, which costs three bits."""
HIGHEST_ORDER = 6
"""Of a norm that is tallied. Its tally can reach 2^p units, and a GPU's fixed point holds 128."""

ENTRY_BYTES, ROW_BYTES, PAIR_BYTES = 96, 128, 80
"""The most memory that checking, viewing and comparing sparse rows takes, for each of these."""


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row i has the entries from `starts[i]` to `stops[i]`, by rising column. Indices are int64."""

    starts: Array
    stops: Array
    columns: Array
    values: Array
    owners: Array
    """The row that each entry is in."""
    width: int
    shortest: int
    longest: int
    """Bounds on the rows' lengths, which the host knows without waiting for the device."""
    fills: Array | None = None
    """Each row's value in its other columns, if that is not 0."""
    means: Array | None = None
    """Each row's mean, if it is still to be taken out of a sum of squared gaps."""
    posted_columns: Array | None = None
    posted_rows: Array | None = None
    posted_values: Array | None = None
    """The entries by column. They tell which pairs of rows share one."""

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    def moved(self, move: Callable[[Array], Array]) -> "SparseRows":
        arrays = {name: value for name, value in vars(self).items() if hasattr(value, "dtype")}
        return replace(self, **{name: move(array) for name, array in arrays.items()})


def owners(xp: ModuleType, stops: Array, entries: Array) -> Array:
    """The row that each of these entries is in."""
    return xp.searchsorted(stops, entries, side="right")


def counts_before(xp: ModuleType, flags: Array) -> Array:
    """How many flags are set before each position, and in all."""
    counts = xp.zeros(len(flags) + 1, np.int64)
    counts[1:] = xp.cumsum(flags)
    return counts


def only(xp: ModuleType, rows: SparseRows, is_kept: Array) -> SparseRows:
    before = counts_before(xp, is_kept)
    kept = xp.flatnonzero(is_kept)
    entries = rows.columns[kept], rows.values[kept], rows.owners[kept]
    bounds = before[rows.starts], before[rows.stops]
    return SparseRows(*bounds, *entries, rows.width, 0, rows.longest, means=rows.means)


def picked(rows: SparseRows, ids: Array) -> SparseRows:
    """These rows, fit only to be merged: they share the entries of all, and have no postings."""
    fills, means = (None if own is None else own[ids] for own in (rows.fills, rows.means))
    bounds, entries = (rows.starts[ids], rows.stops[ids]), (rows.columns, rows.values, rows.owners)
    return SparseRows(*bounds, *entries, rows.width, rows.shortest, rows.longest, fills, means)


def empty_row(xp: ModuleType, like: SparseRows) -> SparseRows:
    zero = xp.zeros(1, np.int64)
    return SparseRows(zero, zero, zero[:0], like.values[:0], zero[:0], like.width, 0, 0)


def scaled(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    """A `Finish` that spares a second pass over the matrix."""
    return value * gamma


def of_zeros(function: Callable[..., Any]) -> float:
    """What a column adds that neither row has."""
    with np.errstate(all="ignore"):
        return float(function(0.0, 0.0))


def runs_of(xp: ModuleType, rows: SparseRows) -> SparseRows:
    """Each run as a row, at its first entry's number // RUN. Rows in between are never used.

    Runs count from their row's start, so that no cut of the rows changes a sum's bits.
    """
    inside = xp.arange(RUN - 1, max(len(rows.values), RUN - 1), RUN)
    ids = owners(xp, rows.stops, inside)
    starts = inside - (inside - rows.starts[ids]) % RUN
    stops = xp.minimum(starts + RUN, rows.stops[ids])
    return replace(rows, starts=starts, stops=stops, shortest=0, longest=RUN)


def with_postings(xp: ModuleType, rows: SparseRows) -> SparseRows:
    order = xp.argsort(rows.columns)
    return replace(
        rows,
        posted_columns=rows.columns[order],
        posted_rows=rows.owners[order],
        posted_values=rows.values[order],
    )


def in_range(
    xp: ModuleType, matrix: Callable[..., Array], rows: SparseRows, others: SparseRows, terms: Terms
) -> Array:
    """`matrix(rows, others)`, with the quotients that overflow made NaN taken again."""
    out = matrix(rows, others)
    if terms.divisor is None or terms.of_sets:
        return out
    with np.errstate(over="ignore"):
        size = float(xp.abs(rows.values).sum() + xp.abs(others.values).sum())
    if size < precision_for(out.dtype).largest:
        return out
    return xp.where(xp.isnan(out), matrix(_shrunk(rows), _shrunk(others)), out)


def _shrunk(rows: SparseRows) -> SparseRows:
    posted = None if rows.posted_values is None else rows.posted_values * SHRINK
    return replace(rows, values=rows.values * SHRINK, posted_values=posted)


def posting_ranges(xp: ModuleType, rows: SparseRows, others: SparseRows) -> list[Array]:
    """For each entry of `rows`, where its column starts and stops in the others' postings."""
    return [
        xp.searchsorted(others.posted_columns, rows.columns, side) for side in ("left", "right")
    ]
