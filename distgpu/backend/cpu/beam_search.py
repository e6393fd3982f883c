"""Walk a graph index from its entry towards each query, level by level."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing, pair_cost
from distgpu.backend.cpu.device import blocks, borrowing, side_by_side
from distgpu.backend.cpu.merge_lists import insert, offer
from distgpu.backend.links import Links
from distgpu.backend.lists import Lists
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows

SEEN_SLOTS = 1 << 13
"""Rows that were measured are remembered by their low bits. Forgetting one only costs time."""
LEAST_QUERIES = 16


@borrowing
def _walk(
    beam: Lists,
    pairing: Pairing,
    query: int,
    links: Links,
    level: int,
    probes: int,
    seen: np.ndarray,
) -> None:
    """Follow the links of the best row that has not had its turn, until the first `probes` have."""
    costs, entries, place = beam.costs, beam.entries, 0
    seen[:] = -1
    while place < probes:
        if not entries[place] & 1:
            place += 1
            continue
        entries[place] -= 1
        row = entries[place] >> 1
        for link in links.upper[links.places[row] + level - 1] if level else links.base[row]:
            other = np.int64(link)
            if other >= 0 and seen[other & len(seen) - 1] != other:
                seen[other & len(seen) - 1] = other
                place = min(place, offer(costs, entries, pairing, query, other)[0])


@borrowing
def _search(
    beams: Lists, pairing: Pairing, queries: np.ndarray, links: Links, probes: int, seen: np.ndarray
) -> None:
    for query in queries:
        beam = Lists(beams.costs[query], beams.entries[query])
        best, entry = Lists(beam.costs[:1], beam.entries[:1]), np.int64(links.entry)
        insert(best.costs, best.entries, pair_cost(pairing, query, entry), entry)
        for level in range(links.top, 0, -1):
            _walk(best, pairing, query, links, level, np.int64(1), seen[:1])
            best.entries[0] += 1
        _walk(beam, pairing, query, links, np.int64(0), probes, seen)


def beam_search(
    queries: Rows, rows: Rows, links: Links, width: int, probes: int, metric: Metric
) -> Lists:
    shape = len(queries.values), width
    beams = Lists.empty(np, shape, rows.precision.dtype)

    def search(start: int, stop: int) -> None:
        pairing, seen = Pairing.of(queries, rows, metric), np.empty(SEEN_SLOTS, np.int32)
        _search(beams, pairing, np.arange(start, stop), links, probes, seen)

    work = probes * links.base.shape[1] * rows.values.shape[1]
    side_by_side(search, blocks(shape[0], work, LEAST_QUERIES))
    return beams
