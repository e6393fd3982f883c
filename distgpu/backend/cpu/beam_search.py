"""Walk a graph index from its entry towards each query, level by level."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing, costs_between
from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.cpu.merge_lists import _insert
from distgpu.backend.links import Links
from distgpu.backend.lists import EMPTY, Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows

SEEN_SLOTS = 1 << 13
"""Rows that were measured are remembered by their low bits. Forgetting one only costs time."""
LEAST_QUERIES = 16


@compiled
def _walk(beam: Lists, pairing: Pairing, query: int, links: Links, level: int, probes: int) -> None:
    """Follow the links of the best row that has not had its turn, until the first `probes` have."""
    seen, fresh = (
        np.full(SEEN_SLOTS if probes > 1 else 1, -1),
        np.empty(links.base.shape[1], np.int64),
    )
    only, place = np.zeros(1, np.int64), 0
    while place < probes:
        if not beam.entries[0, place] & 1:
            place += 1
            continue
        beam.entries[0, place] -= 1
        row, count, place = beam.entries[0, place] >> 1, 0, 0
        for other in links.upper[links.places[row] + level - 1] if level else links.base[row]:
            if other >= 0 and seen[other & len(seen) - 1] != other:
                seen[other & len(seen) - 1] = fresh[count] = other
                count += 1
        ids = fresh[:count]
        costs = costs_between(pairing, query, ids)
        _insert(beam.costs, beam.entries, only, costs.reshape(1, count), ids.reshape(1, count))


@compiled
def _search(beams: Lists, pairing: Pairing, queries: np.ndarray, links: Links, probes: int) -> None:
    entry = np.full(1, links.entry)
    for query in queries:
        beam = Lists(beams.costs[query : query + 1], beams.entries[query : query + 1])
        best = Lists(costs_between(pairing, query, entry).reshape(1, 1), 2 * entry.reshape(1, 1))
        for level in range(links.top, 0, -1):
            best.entries[0, 0] += 1
            _walk(best, pairing, query, links, level, np.int64(1))
        beam.costs[0, 0], beam.entries[0, 0] = best.costs[0, 0], best.entries[0, 0] + 1
        _walk(beam, pairing, query, links, np.int64(0), probes)


def beam_search(
    queries: Rows, rows: Rows, links: Links, width: int, probes: int, metric: Metric
) -> Lists:
    shape, pairing = (len(queries.values), width), Pairing.of(queries, rows, metric)
    beams = Lists(np.full(shape, np.inf, rows.precision.dtype), np.full(shape, EMPTY))
    side_by_side(
        lambda start, stop: _search(beams, pairing, np.arange(start, stop), links, probes),
        blocks(shape[0], probes * links.base.shape[1] * rows.values.shape[1], LEAST_QUERIES),
    )
    return beams
