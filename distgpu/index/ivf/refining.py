"""Rank what a search found by its exact distances, from the rows that the index was given."""

from collections.abc import Sequence
from operator import add
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.backend.select import backend_holding
from distgpu.index.contents import NOBODY, Found
from distgpu.index.ivf.quantizer import Quantizer
from distgpu.index.ivf.scanning import Hits, best_hits
from distgpu.index.ivf.sources import Source, add_digests, no_digests, run_rows
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Home, Input, load
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import run
from distgpu.runtime.table import Table

PAIR_BYTES = 64


def refined(
    quantizer: Quantizer, sources: Sequence[Source], queries: Array, found: Found, k: int
) -> Found:
    """The k best of what was found, by their exact distances and then the earlier row."""
    backend, metric = backend_holding(found.rows), quantizer.metric
    xp, order = backend.xp, backend.xp.argsort(found.rows.ravel())
    rows, costs = found.rows.ravel()[order], xp.full(found.rows.size, np.inf, found.costs.dtype)
    firsts = np.cumsum([0, *(source.length for source in sources)])
    cuts = to_host(xp.searchsorted(rows, xp.asarray(firsts))).tolist()
    for source, first, start, stop in zip(sources, firsts.tolist(), cuts, cuts[1:], strict=False):
        if start < stop:
            asking = order[start:stop] // found.rows.shape[1]
            distances = _measure(quantizer, source, queries, asking, rows[start:stop] - first)
            costs[order[start:stop]] = backend.asarray(-distances if metric.product else distances)
    keys = xp.where(found.rows < 0, NOBODY, found.rows)
    return best_hits(backend, k, Hits(costs.reshape(keys.shape), keys, found.ids)).found(backend)


def verified(quantizer: Quantizer, source: Source) -> Input:
    """A source's rows, once all are known to be unchanged. Measuring a row checks its whole run."""
    width = quantizer.centres.shape[1]
    firsts = np.arange(0, source.length, run_rows(width))
    query = np.ones((1, width), quantizer.precision.dtype)
    _measure(quantizer, source, query, np.zeros_like(firsts), firsts)
    return source.opened()


def _measure(
    quantizer: Quantizer, source: Source, queries: Array, asking: Array, rows: Array
) -> np.ndarray:
    """The distance from query `asking[i]` to row `rows[i]`. The rows rise."""
    given, size = source.opened(), 3 * queries.nbytes + PAIR_BYTES * len(rows)
    work = Work(1, (), size, method="within room", row_copies=1)
    job = Job(given, quantizer.metric, quantizer.precision, work)
    pairs = [a if given.home is Home.DEVICE else to_host(a) for a in (queries, asking, rows)]
    (distances, runs, digests), _ = run(job, _measure_table, *pairs)
    source.require_unchanged(runs, digests)
    return distances


def _measure_table(table: Table, queries: Array, asking: Array, rows: Array) -> tuple[Any, None]:
    """It reads only the runs that have these rows, and hashes those."""
    backend, xp, step = table.backend, table.backend.xp, run_rows(table.width)
    asking, rows = backend.asarray(asking), backend.asarray(rows)
    prepared = backend.prepare(load(queries, backend), table.metric, table.precision)
    digests = no_digests(table.n_rows, table.width)
    cuts = to_host(xp.searchsorted(rows, xp.arange(len(digests) + 1) * step))
    runs = np.flatnonzero(np.diff(cuts))
    adjacent = np.split(runs, np.flatnonzero(np.diff(runs) > 1) + 1)
    spans = [(int(own[0]) * step, int(own[-1] + 1) * step) for own in adjacent]

    def distances_in(piece: Block) -> list[np.ndarray]:
        add_digests(piece, digests)
        ends = xp.searchsorted(rows, xp.asarray([piece.start, piece.start + len(piece)]))
        own = slice(*to_host(ends).tolist())
        if own.start == own.stop:
            return []
        places = rows[own] - piece.start
        distances = backend.pair_distances(prepared, piece.rows, places, table.metric, asking[own])
        return [to_host(distances)]

    def own_parts() -> list[np.ndarray]:
        pieces = table.pieces(spans, table.n_rows)
        return [part for piece in pieces for part in piece.run(distances_in)]

    distances = np.concatenate(table.peers.fold(own_parts, add))
    return (distances, runs, table.peers.fold(lambda: digests, add)), None
