"""Whole matrices between sparse rows: tallied from the columns' postings, and merged in doubt."""

import math
from functools import partial

import cupy as cp

from distgpu.backend.gpu.sparse_copies import once_for_copies
from distgpu.backend.gpu.sparse_largest import largest_gaps
from distgpu.backend.gpu.sparse_merge import Merger
from distgpu.backend.gpu.sparse_postings import Meetings
from distgpu.backend.gpu.sparse_sums import Sum
from distgpu.backend.gpu.sparse_tally import tallied
from distgpu.backend.metrics import Finish, Terms
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows, in_range
from distgpu.backend.terms import gap, not_both, product

_PRODUCTS = (product, not_both)
"""Their corrections are bounded by the rows' norms, and any other term's by the rows' own sums."""


def _add_up(rows: SparseRows, others: SparseRows, meetings: Meetings | None, wanted: Sum) -> Array:
    merger, norms = Merger(rows, others, wanted), None
    if meetings is None:
        return merger.everything()
    if wanted.terms.term in _PRODUCTS:
        norms = Merger(rows, others, Sum(Terms(gap, norm=2.0), wanted.precision)).alone()
    if wanted.norm == math.inf:
        alone = None if meetings.are_many else merger.alone()
        out, doubts = largest_gaps(rows, others, meetings, alone)
    else:
        out, doubts = tallied(rows, others, meetings, wanted, merger.alone(), norms)
    merger.mend(out, doubts)
    return out


def _matrix(
    terms: Terms,
    finish: Finish | None,
    rows: SparseRows,
    others: SparseRows,
    seeks_copies: bool = True,
) -> Array:
    meetings = None if others.posted_rows is None else Meetings.of(rows, others)
    if seeks_copies and meetings and meetings.are_many:
        out = once_for_copies(partial(_matrix, terms, finish, seeks_copies=False), rows, others)
        if out is not None:
            return out
    facts = precision_for(rows.values.dtype), rows.width
    divisors = terms.divisor and _add_up(rows, others, meetings, Sum(Terms(terms.divisor), *facts))
    means = (None, None) if others.means is None else (rows.means, others.means)
    return _add_up(rows, others, meetings, Sum(terms, *facts, divisors, finish, means))


def sparse_terms(
    rows: SparseRows, others: SparseRows, terms: Terms, finish: Finish | None
) -> Array:
    return in_range(cp, partial(_matrix, terms, finish), rows, others, terms)
