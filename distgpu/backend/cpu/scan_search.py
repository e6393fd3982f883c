"""Exact k nearest by a plain pass over the others: for a few queries, or in short lists."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing, cost_span, pair_cost
from distgpu.backend.cpu.device import blocks, borrowing, side_by_side
from distgpu.backend.cpu.finite import require_finite
from distgpu.backend.cpu.merge_lists import insert, merge_lists
from distgpu.backend.inverted import Inverted
from distgpu.backend.lists import EMPTY, Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import Neighbours

MOST_QUERIES, MOST_NEIGHBOURS = 8, 128
"""With more, a screen's product repays the copy that it takes."""
NARROW, SHORT = 128, 512
"""Up to this width and this length, an inverted list is too small for a product to pay."""


def pays(rows: Rows, k: int) -> bool:
    return len(rows.values) <= MOST_QUERIES and k <= MOST_NEIGHBOURS


def _no_best(count: int, k: int, precision: Precision) -> Lists:
    return Lists(np.full((count, k), np.inf, precision.dtype), np.full((count, k), EMPTY))


def _neighbours(best: Lists) -> Neighbours:
    return Neighbours(best.costs, np.where(best.entries == EMPTY, -1, best.entries >> 1))


@borrowing(forceinline=True)
def _offer(best: Lists, pairing: Pairing, row: int, other: int) -> bool:
    """Returns False if the cost is not finite, as none is that a NaN or an infinity reaches."""
    if cost_span(pairing, row, other)[0] > best.costs[row, -1]:
        return True
    cost = pair_cost(pairing, row, other)
    insert(best.costs[row], best.entries[row], cost, other)
    return np.isfinite(cost)


@borrowing
def _scan(best: Lists, pairing: Pairing, start: int, stop: int) -> bool:
    is_finite = True
    for other in range(start, stop):
        for row in range(len(pairing.x)):
            is_finite &= _offer(best, pairing, row, other)
    return is_finite


def top_k(rows: Rows, others: Rows, k: int, metric: Metric) -> Neighbours:
    count, (length, width) = len(rows.values), others.values.shape

    def scan(start: int, stop: int) -> Neighbours:
        own = _no_best(count, k, rows.precision)
        if not _scan(own, Pairing.of(rows, others, metric), start, stop):
            require_finite(rows, others.take(slice(start, stop)))
        return _neighbours(own)

    best = _no_best(count, k, rows.precision)
    for found in side_by_side(scan, blocks(length, width, least=64 * k)):
        merge_lists(best, np.arange(count), found)
    return _neighbours(best)


def pays_in_lists(lists: Inverted, probes: np.ndarray, k: int) -> bool:
    """If the entries are plain rows, in lists that are small or that few queries share."""
    decoder = lists.decoder
    is_plain = decoder.books is None and lists.codes.dtype == decoder.precision.dtype
    is_lone = probes.size <= 2 * len(decoder.centres)
    is_short = lists.codes.shape[1] <= NARROW and lists.longest[0] <= SHORT
    return is_plain and k <= MOST_NEIGHBOURS and (is_lone or is_short)


@borrowing
def _scan_lists(
    best: Lists, pairing: Pairing, probes: np.ndarray, edges: np.ndarray, allowed: np.ndarray | None
) -> None:
    for row in range(len(probes)):
        for label in probes[row]:
            for other in range(edges[label], edges[label + 1]):
                if allowed is None or allowed[other]:
                    _offer(best, pairing, row, other)


def in_lists(
    lists: Inverted, queries: np.ndarray, probes: np.ndarray, k: int, metric: Metric
) -> Neighbours:
    precision, (count, width) = lists.decoder.precision, queries.shape

    def scan(start: int, stop: int) -> Neighbours:
        sides = Rows(queries[start:stop], precision), Rows(lists.codes, precision)
        best, pairing = _no_best(stop - start, k, precision), Pairing.of(*sides, metric)
        _scan_lists(best, pairing, probes[start:stop], lists.edges, lists.allowed)
        return _neighbours(best)

    work = width * probes.shape[1] * len(lists.codes) // len(lists.edges)
    return Neighbours.stacked(np, side_by_side(scan, blocks(count, work // 8 + 1)))


def is_decided(found: Neighbours, rows: Rows, others: Rows, metric: Metric) -> bool:
    """Not if a k-th cost under- or overflowed. Far rows then tie with near, but not in a screen."""
    last = abs(found.costs[:, -1])
    return all(
        not metric.product and (others.values[found.ids[row]] == rows.values[row]).all()
        for row in np.flatnonzero((last < np.finfo(last.dtype).tiny) | (last == np.inf))
    )
