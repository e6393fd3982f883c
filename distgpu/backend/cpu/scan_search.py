"""Exact k nearest for a few queries, in one pass over the others and with no copy of them."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing, cost_span, pair_cost
from distgpu.backend.cpu.device import blocks, borrowing, side_by_side
from distgpu.backend.cpu.finite import require_finite
from distgpu.backend.cpu.merge_lists import insert, merge_lists
from distgpu.backend.lists import EMPTY, Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import Neighbours

MOST_QUERIES, MOST_NEIGHBOURS = 8, 128
"""With more, a screen's product repays the copy that it takes."""


def pays(rows: Rows, k: int) -> bool:
    return len(rows.values) <= MOST_QUERIES and k <= MOST_NEIGHBOURS


@borrowing
def _scan(best: Lists, pairing: Pairing, start: int, stop: int) -> bool:
    """Returns whether all the costs were finite, as none is that a NaN or an infinity reaches."""
    is_finite = True
    for other in range(start, stop):
        for row in range(len(pairing.x)):
            if cost_span(pairing, row, other)[0] <= best.costs[row, -1]:
                cost = pair_cost(pairing, row, other)
                is_finite &= np.isfinite(cost)
                insert(best.costs[row], best.entries[row], cost, other)
    return is_finite


def top_k(rows: Rows, others: Rows, k: int, metric: Metric) -> Neighbours:
    shape = len(rows.values), k
    best = Lists(np.full(shape, np.inf, rows.precision.dtype), np.full(shape, EMPTY))

    def scan(start: int, stop: int) -> Neighbours:
        own = Lists(best.costs.copy(), best.entries.copy())
        if not _scan(own, Pairing.of(rows, others, metric), start, stop):
            require_finite(rows, others.take(slice(start, stop)))
        return Neighbours(own.costs, np.where(own.entries == EMPTY, -1, own.entries >> 1))

    length, width = others.values.shape
    for found in side_by_side(scan, blocks(length, width, least=64 * k)):
        merge_lists(best, np.arange(shape[0]), found)
    return Neighbours(best.costs, best.entries >> 1)


def is_decided(found: Neighbours, rows: Rows, others: Rows, metric: Metric) -> bool:
    """Not if a k-th cost under- or overflowed. Far rows then tie with near, but not in a screen."""
    last = abs(found.costs[:, -1])
    return all(
        not metric.product and (others.values[found.ids[row]] == rows.values[row]).all()
        for row in np.flatnonzero((last < np.finfo(last.dtype).tiny) | (last == np.inf))
    )
