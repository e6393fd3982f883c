"""Matrices and neighbours between sparse rows: each metric as a sum over a pair's columns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from distgpu.backend import terms
from distgpu.backend.metrics import Distance, Finish, Metric, Terms, View
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import backend_holding
from distgpu.backend.selection import LEAST_BYTES, Neighbours
from distgpu.backend.sparse import (
    PAIR_BYTES,
    SparseRows,
    counts_before,
    empty_row,
    only,
    picked,
    scaled,
)
from distgpu.distances.neighbours import as_results, is_product, merged
from distgpu.distances.views import as_shares, require_distributions
from distgpu.runtime.inputs import Input, Origin
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.runtime.sparse_inputs import SparseInput
from distgpu.runtime.sparse_jobs import (
    Comparison,
    compare_sparse,
    compare_sparse_lazily,
    empty_results,
    held_parts,
    search_sparse_lazily,
)

MERGING_BYTES = 1 << 30
MOST_FILLED = 1 / 8
"""Of the columns of a row left uncentred. Its mean then adds at most 1/7 to its squared length."""
_SUM, _LARGEST = Terms(terms.plus), Terms(terms.gap, norm=float("inf"))
_LENGTH = Terms(terms.squared_gap, root=True)


def sparse_matrix(
    rows: SparseInput | Input,
    others: SparseInput,
    distance: Distance,
    finish: Finish | None,
    lazily: bool,
) -> Any:
    dtype = precision_for(rows.dtype, others.dtype).dtype
    comparison = Comparison(
        partial(_viewed, distance),
        partial(_matrix, distance, finish),
        (dtype,),
        others.shape[0],
        PAIR_BYTES,
        "Pass out=PATH, which writes it to Zarr block by block.",
        backend_setting(),
        memory_limit(),
    )
    if lazily or isinstance(rows, Input):
        return compare_sparse_lazily(rows, others, comparison)[0]
    return compare_sparse(rows, others, comparison)[0]


def sparse_knn(
    queries: SparseInput | Input,
    data: SparseInput,
    k: int,
    distance: Distance,
    lazily: bool = False,
) -> tuple[Any, ...]:
    """The best `k` entries in each row of the matrix, and their columns."""
    comparison = Comparison(
        partial(_viewed, distance),
        partial(_neighbours, distance, k),
        (precision_for(queries.dtype, data.dtype).dtype, np.dtype(np.int64)),
        k,
        PAIR_BYTES + LEAST_BYTES,
        "Call knn with out=PATH, or lower k.",
        backend_setting(),
        memory_limit(),
    )
    if lazily or isinstance(queries, Input):
        search = partial(_search, comparison, distance, data.on_host())
        return search_sparse_lazily(queries, search, data.shape[0], comparison)
    return _search(comparison, distance, data, queries)


def _search(
    comparison: Comparison, distance: Distance, data: SparseInput, queries: SparseInput
) -> tuple[Array, Array]:
    k, parts = comparison.columns, held_parts(data, comparison)
    backend = backend_holding(queries.values)
    if len(parts) == 1:
        return as_results(distance.measure, Neighbours(*compare_sparse(queries, data, comparison)))

    def among(some: SparseInput, own: range) -> Neighbours:
        wanted = min(k, len(own))
        fewer = comparison._replace(compare=partial(_neighbours, distance, wanted), columns=wanted)
        costs, ids = compare_sparse(some, data.part(own), fewer)
        return Neighbours(costs, ids + own.start)

    count = queries.shape[0]
    best = Neighbours(*empty_results(queries, comparison))
    step = max(1, int(min(MERGING_BYTES, comparison.limit / 4)) // (PAIR_BYTES * k))
    for start in range(0, count, step):
        some = queries.part(range(start, min(start + step, count)))
        best.put(
            slice(start, start + step),
            reduce(partial(merged, backend, k), map(partial(among, some), parts)),
        )
    return as_results(distance.measure, best)


def _as_terms(measure: Metric | Terms) -> Terms:
    if isinstance(measure, Terms):
        return measure
    if measure.product:
        return Terms(terms.product)
    # A norm is scaled, so it holds where the squares would leave the type's range.
    return Terms(terms.gap, norm=2.0) if measure.root else Terms(terms.squared_gap)


def _has_unit_rows(distance: Distance) -> bool:
    return isinstance(distance.measure, Metric) and distance.measure.unit_rows


def _matrix(
    distance: Distance,
    finish: Finish | None,
    backend: Backend,
    rows: SparseRows,
    others: SparseRows,
) -> tuple[Array]:
    measure = distance.measure
    if not (isinstance(measure, Metric) and measure.unit_rows):
        return (backend.sparse_terms(rows, others, _as_terms(measure), finish),)
    finish = Finish(scaled, measure.factor, 0, 0)
    halved = partial(backend.sparse_terms, terms=_as_terms(measure), finish=finish)
    is_centred = distance.view is View.CENTRED
    matrix = _correlations(backend, halved, rows, others) if is_centred else halved(rows, others)
    for side, lines in (rows, matrix), (others, matrix.T):
        if not side.shortest:
            lines[backend.xp.flatnonzero(side.lengths == 0)] = 1
    return (matrix,)


def _is_dense(rows: SparseRows) -> Array:
    return rows.lengths > int(rows.width * MOST_FILLED)


def _correlations(
    backend: Backend, halved: Callable[..., Array], rows: SparseRows, others: SparseRows
) -> Array:
    """`halved` gives |x - y|^2 / 2 of the centred rows, and takes postings only without fills."""
    xp = backend.xp
    if max(rows.longest, others.longest) <= rows.width * MOST_FILLED:
        return halved(replace(rows, fills=None), replace(others, fills=None))
    is_dense = _is_dense(rows)
    matrix = halved(only(xp, rows, ~is_dense[rows.owners]), replace(others, fills=None))
    # With fills, what a column adds depends on both rows even where only one has it.
    for i, j in (
        (xp.flatnonzero(is_dense), xp.arange(len(others))),
        (xp.flatnonzero(~is_dense), xp.flatnonzero(_is_dense(others))),
    ):
        if len(i) and len(j):
            matrix[i[:, None], j] = halved(picked(rows, i), picked(others, j))
    return matrix


def _neighbours(
    distance: Distance, k: int, backend: Backend, rows: SparseRows, others: SparseRows
) -> tuple[Array, Array]:
    (matrix,) = _matrix(distance, None, backend, rows, others)
    is_negated = is_product(distance.measure)
    return backend.least(backend.xp.negative(matrix, matrix) if is_negated else matrix, k)


def _viewed(distance: Distance, backend: Backend, rows: SparseRows, origin: Origin) -> SparseRows:
    """As `views.viewed`, and scaled to length 1 if need be. A row with no direction is empty."""
    xp, view = backend.xp, distance.view
    if view is View.NONZERO:
        return replace(rows, values=xp.ones_like(rows.values))
    if view is View.AS_IS and not _has_unit_rows(distance):
        return rows
    if view is View.CENTRED and rows.longest == rows.width:
        rows = _without_constant_rows(backend, rows)
    ids, nothing = rows.owners, empty_row(xp, rows)

    def reduced(rows: SparseRows, how: Terms) -> Array:
        return backend.sparse_terms(rows, nothing, how, None)[:, 0]

    if view in (View.SHARES, View.ROOT_SHARES) and (not rows.shortest or (rows.values < 0).any()):
        require_distributions(_any(backend, rows, rows.values < 0), rows.lengths == 0, origin)
    # A power of two changes no digit, and keeps the sums in range.
    rows = replace(rows, values=xp.ldexp(rows.values, -xp.frexp(reduced(rows, _LARGEST))[1][ids]))
    if not _has_unit_rows(distance):
        return replace(rows, values=as_shares(backend, rows.values, reduced(rows, _SUM)[ids], view))
    uncentred = rows.values
    if view is View.CENTRED:
        rows = replace(rows, fills=xp.zeros(len(rows), rows.values.dtype))
        for _ in range(2):  # the second time takes out the first mean's rounding
            rows = _by_row(xp.subtract, rows, reduced(rows, _SUM) / rows.width)
    lengths = reduced(rows, _LENGTH)
    if rows.fills is not None:
        # Fills rule out the postings, so only rows whose means would cost digits stay centred.
        is_dense = _is_dense(rows)
        values = xp.where(is_dense[ids], rows.values, uncentred)
        rows = replace(
            rows, values=values, fills=rows.fills * is_dense, means=-rows.fills * ~is_dense
        )
    return _by_row(xp.divide, rows, lengths if rows.shortest else lengths + (lengths == 0))


def _by_row(operation: Callable[..., Array], rows: SparseRows, operands: Array) -> SparseRows:
    values = operation(rows.values, operands[rows.owners])
    fills, means = (
        None if own is None else operation(own, operands) for own in (rows.fills, rows.means)
    )
    return replace(rows, values=values, fills=fills, means=means)


def _any(backend: Backend, rows: SparseRows, flags: Array) -> Array:
    """Whether each row has a flagged entry."""
    before = counts_before(backend.xp, flags)
    return before[rows.stops] > before[rows.starts]


def _without_constant_rows(backend: Backend, rows: SparseRows) -> SparseRows:
    ids = rows.owners
    varies = _any(backend, rows, rows.values != rows.values[rows.starts[ids]])
    return only(backend.xp, rows, (varies | (rows.lengths < rows.width))[ids])
