"""Matrices between sparse rows: each metric as a sum over the columns that a pair has."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from distgpu.backend import terms
from distgpu.backend.metrics import Distance, Finish, Metric, Terms, View
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.sparse import (
    SparseRows,
    counts_before,
    empty_row,
    entry_rows,
    only,
    with_postings,
)
from distgpu.distances.views import as_shares, require_distributions
from distgpu.runtime.inputs import Origin
from distgpu.runtime.sparse_inputs import SparseInput
from distgpu.runtime.sparse_jobs import Comparison, compare_sparse

_SUM, _LARGEST = Terms(terms.plus), Terms(terms.gap, norm=float("inf"))
_LENGTH = Terms(terms.squared_gap, root=True)


def sparse_matrix(
    rows: SparseInput, others: SparseInput, distance: Distance, finish: Finish | None, lazily: bool
) -> Any:
    comparison = Comparison(partial(_prepare, distance), partial(_compare, distance, finish))
    return compare_sparse(rows, others, comparison, lazily)


def _as_terms(measure: Metric | Terms) -> Terms:
    if isinstance(measure, Terms):
        return measure
    if measure.product:
        return Terms(terms.product)
    # A norm is scaled, so it holds where the squares would leave the type's range.
    return Terms(terms.gap, norm=2.0) if measure.root else Terms(terms.squared_gap)


def _has_unit_rows(distance: Distance) -> bool:
    return isinstance(distance.measure, Metric) and distance.measure.unit_rows


def _prepare(distance: Distance, backend: Backend, rows: SparseRows, origin: Origin) -> SparseRows:
    rows = _viewed(distance, backend, rows, origin)
    # With fills, what a column adds depends on both rows even where only one has it.
    return with_postings(backend.xp, rows) if rows.fills is None else rows


def _compare(
    distance: Distance,
    finish: Finish | None,
    backend: Backend,
    rows: SparseRows,
    origin: Origin,
    others: SparseRows,
) -> Array:
    rows, measure = _viewed(distance, backend, rows, origin), distance.measure
    matrix = backend.sparse_terms(rows, others, _as_terms(measure), finish)
    if isinstance(measure, Metric) and measure.unit_rows:
        matrix *= measure.factor
        matrix[rows.lengths == 0] = 1
        matrix[:, others.lengths == 0] = 1
    return matrix


def _viewed(distance: Distance, backend: Backend, rows: SparseRows, origin: Origin) -> SparseRows:
    """As `views.viewed`, and scaled to length 1 if need be. A row with no direction is empty."""
    xp, view = backend.xp, distance.view
    if view is View.NONZERO:
        return replace(rows, values=xp.ones_like(rows.values))
    if view is View.AS_IS and not _has_unit_rows(distance):
        return rows
    if view is View.CENTRED:
        rows = _without_constant_rows(backend, rows)
    ids, nothing = entry_rows(xp, rows), empty_row(xp, rows)

    def reduced(rows: SparseRows, how: Terms) -> Array:
        return backend.sparse_terms(rows, nothing, how, None)[:, 0]

    if view in (View.SHARES, View.ROOT_SHARES):
        require_distributions(_any(backend, rows, rows.values < 0), rows.lengths == 0, origin)
    # A power of two changes no digit, and keeps the sums in range.
    rows = replace(rows, values=xp.ldexp(rows.values, -xp.frexp(reduced(rows, _LARGEST))[1][ids]))
    if not _has_unit_rows(distance):
        return replace(rows, values=as_shares(backend, rows.values, reduced(rows, _SUM)[ids], view))
    if view is View.CENTRED:
        rows = replace(rows, fills=xp.zeros(len(rows), rows.values.dtype))
        for _ in range(2):  # the second time takes out the first mean's rounding
            rows = _by_row(xp.subtract, rows, ids, reduced(rows, _SUM) / rows.width)
    lengths = reduced(rows, _LENGTH)
    lengths[lengths == 0] = 1
    return _by_row(xp.divide, rows, ids, lengths)


def _by_row(
    operation: Callable[..., Array], rows: SparseRows, ids: Array, operands: Array
) -> SparseRows:
    fills = None if rows.fills is None else operation(rows.fills, operands)
    return replace(rows, values=operation(rows.values, operands[ids]), fills=fills)


def _any(backend: Backend, rows: SparseRows, flags: Array) -> Array:
    """Whether each row has a flagged entry."""
    before = counts_before(backend.xp, flags)
    return before[rows.stops] > before[rows.starts]


def _without_constant_rows(backend: Backend, rows: SparseRows) -> SparseRows:
    ids = entry_rows(backend.xp, rows)
    varies = _any(backend, rows, rows.values != rows.values[rows.starts[ids]])
    return only(backend.xp, rows, (varies | (rows.lengths < rows.width))[ids])
