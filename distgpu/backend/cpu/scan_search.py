"""Exact k nearest by a plain pass over the others: for a few queries, or in short lists."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing
from distgpu.backend.cpu.device import blocks, borrowing, side_by_side
from distgpu.backend.cpu.finite import require_finite
from distgpu.backend.cpu.merge_lists import merge_lists, offer
from distgpu.backend.inverted import Inverted
from distgpu.backend.lists import Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import Neighbours

MOST_QUERIES, MOST_NEIGHBOURS = 8, 128
"""With more, a screen's product repays the copy that it takes."""
NARROW, SHORT = 128, 512
"""Up to this width and this length, an inverted list is too small for a product to pay."""


def pays(rows: Rows, k: int) -> bool:
    return len(rows.values) <= MOST_QUERIES and k <= MOST_NEIGHBOURS


@borrowing
def _scan(best: Lists, pairing: Pairing, start: int, stop: int) -> bool:
    is_finite = True
    for other in range(start, stop):
        for row in range(len(pairing.x)):
            is_finite &= offer(best.costs[row], best.entries[row], pairing, row, other)[1]
    return is_finite


def top_k(rows: Rows, others: Rows, k: int, metric: Metric) -> Neighbours:
    count, (length, width) = len(rows.values), others.values.shape

    def scan(start: int, stop: int) -> Neighbours:
        own = Lists.empty(np, (count, k), rows.precision.dtype)
        if not _scan(own, Pairing.of(rows, others, metric), start, stop):
            require_finite(rows, others.take(slice(start, stop)))
        return own.neighbours(np)

    best = Lists.empty(np, (count, k), rows.precision.dtype)
    for found in side_by_side(scan, blocks(length, width, least=64 * k)):
        merge_lists(best, np.arange(count), found)
    return best.neighbours(np)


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
                    offer(best.costs[row], best.entries[row], pairing, row, other)


def in_lists(
    lists: Inverted, queries: np.ndarray, probes: np.ndarray, k: int, metric: Metric
) -> Neighbours:
    precision, (count, width) = lists.decoder.precision, queries.shape

    def scan(start: int, stop: int) -> Neighbours:
        sides = Rows(queries[start:stop], precision), Rows(lists.codes, precision)
        best = Lists.empty(np, (stop - start, k), precision.dtype)
        _scan_lists(
            best, Pairing.of(*sides, metric), probes[start:stop], lists.edges, lists.allowed
        )
        return best.neighbours(np)

    work = width * probes.shape[1] * len(lists.codes) // len(lists.edges)
    return Neighbours.stacked(np, side_by_side(scan, blocks(count, work // 8 + 1)))


def is_decided(found: Neighbours, rows: Rows, others: Rows, metric: Metric) -> bool:
    """Not if a k-th cost under- or overflowed. Far rows then tie with near, but not in a screen."""
    last = abs(found.costs[:, -1])
    return all(
        not metric.product and (others.values[found.ids[row]] == rows.values[row]).all()
        for row in np.flatnonzero((last < np.finfo(last.dtype).tiny) | (last == np.inf))
    )
