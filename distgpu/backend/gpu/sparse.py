"""Whole matrices between sparse rows: tallied from the columns' postings, and merged in doubt."""

import cupy as cp

from distgpu.backend.gpu.sparse_merge import Merger
from distgpu.backend.gpu.sparse_sums import Sum
from distgpu.backend.gpu.sparse_tally import tallied
from distgpu.backend.metrics import Finish, Terms
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows, in_range
from distgpu.backend.terms import gap, not_both, product

_PRODUCTS = (product, not_both)
"""Their corrections are bounded by the rows' norms, and any other term's by the rows' own sums."""


def _add_up(rows: SparseRows, others: SparseRows, wanted: Sum) -> Array:
    merger, norms = Merger(rows, others, wanted), None
    if others.posted_rows is None:
        return merger.everything()
    if wanted.terms.term in _PRODUCTS:
        norms = Merger(rows, others, Sum(Terms(gap, norm=2.0), wanted.precision)).alone()
    out, doubts = tallied(rows, others, wanted, merger.alone(), norms)
    merger.mend(out, doubts)
    return out


def sparse_terms(
    rows: SparseRows, others: SparseRows, terms: Terms, finish: Finish | None
) -> Array:
    facts = precision_for(rows.values.dtype), rows.width

    def matrix(x: SparseRows, y: SparseRows) -> Array:
        divisors = terms.divisor and _add_up(x, y, Sum(Terms(terms.divisor), *facts))
        return _add_up(x, y, Sum(terms, *facts, divisors, finish))

    return in_range(cp, matrix, rows, others, terms)
