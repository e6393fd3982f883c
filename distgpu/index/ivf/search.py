"""Search entries where they are: on this process's device, or streamed through the workers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.inverted import MOST_ENTRIES, Decoder, Inverted
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array
from distgpu.backend.select import backend_holding, get_backend
from distgpu.backend.selection import PAIR_BYTES
from distgpu.index.contents import Found, Wish
from distgpu.index.ivf.entries import Entries, run_edges
from distgpu.index.ivf.quantizer import Probed, Quantizer
from distgpu.index.ivf.scanning import NOBODY, Hits, Piece, best_hits
from distgpu.index.ivf.sources import Source, measure
from distgpu.runtime.block import Block
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import report_here, run
from distgpu.runtime.residence import scratch_room
from distgpu.runtime.settings import memory_limit
from distgpu.runtime.table import Table

STREAMED_ROOM = 1 << 30
BRIDGED_BYTES = 16 << 20
"""Probed lists that lie closer than this are scanned as one piece."""


def search(
    quantizer: Quantizer, parts: Mapping[Entries, Piece | None], queries: Array, wish: Wish
) -> Found:
    """Each part comes with its piece on this process's device, or with None to be streamed."""
    backend, hits = get_backend("cpu"), []
    if pieces := [piece for piece in parts.values() if piece]:
        coder, n_probes = pieces[0].coder, min(wish.n_probes, len(quantizer.centres))
        wanted = max(piece.lists.scanning_bytes(n_probes, wish.k) for piece in pieces)
        backend, room = coder.backend, scratch_room(coder.backend, wanted * len(queries))
        report_here(backend)
        probed = coder.probe(backend.asarray(queries), n_probes, room)
        allow = None if wish.allow is None else backend.asarray(wish.allow)
        if len(parts) == 1:
            return pieces[0].allowing(allow).found(probed, wish.k, room)
        hits = [piece.allowing(allow).hits(probed, wish.k, room) for piece in pieces]
    hits += [_streamed(quantizer, part, queries, wish) for part in parts if not parts[part]]
    return best_hits(backend, wish.k, hits).found(backend)


def streaming_job(
    quantizer: Quantizer, entries: Entries, count: int, wish: Wish
) -> tuple[Job, int]:
    """For so many queries. With it comes the room that its scans have."""
    codes, *keys = entries.inputs
    (n_lists, width), precision = quantizer.centres.shape, quantizer.precision
    n_probes, size = min(wish.n_probes, n_lists), precision.dtype.itemsize
    longest = np.sort(entries.sizes.max(axis=0))[::-1].cumsum()
    lists = Inverted(Decoder(quantizer.centres, None, precision, 1), None, None, longest)
    one = lists.scanning_bytes(n_probes, 2 * wish.k)
    room = int(min(count * one + 4 * quantizer.nbytes, STREAMED_ROOM, memory_limit() / 8))
    held = count * (4 * width * size + PAIR_BYTES * (4 * wish.k + n_probes))
    held += 3 * quantizer.nbytes + 64 * n_lists + (0 if wish.allow is None else wish.allow.nbytes)
    met = max(1, count * n_probes * width // (n_lists * codes.shape[1]))
    # An entry's id, its row and whether it is allowed, counted in copies of its code.
    copies = -(-PAIR_BYTES // (size * codes.shape[1]))
    work = Work(met, (), held + max(room, one), method="within room", row_copies=copies)
    return Job(codes, EUCLIDEAN, precision, work, None, tuple(keys)), room


def _streamed(quantizer: Quantizer, entries: Entries, queries: Array, wish: Wish) -> Hits:
    job, room = streaming_job(quantizer, entries, len(queries), wish)
    task = quantizer, entries.sizes, to_host(queries), wish._replace(source=None), room
    return run(job, _scan_table, *task)[0]


def _scan_table(
    table: Table,
    quantizer: Quantizer,
    sizes: np.ndarray,
    queries: np.ndarray,
    wish: Wish,
    room: int,
) -> tuple[Any, None]:
    backend, coder, k = table.backend, quantizer.on(table.backend), wish.k

    def probe() -> list[np.ndarray]:
        return list(map(to_host, coder.probe(backend.asarray(queries), wish.n_probes, room)))

    placed, probes = table.peers.once(probe)
    probed = Probed(backend.asarray(placed), backend.asarray(probes))
    allow = None if wish.allow is None else backend.asarray(wish.allow)
    best = Hits.none(backend, len(queries), k, queries.dtype)
    runs = list(run_edges(sizes))
    wanted = np.union1d(probes, np.arange(len(quantizer.centres), quantizer.n_labels))
    gap = BRIDGED_BYTES // table.width

    for block in table.pieces(
        [s for edges in runs for s in _spans(edges, wanted, gap)], MOST_ENTRIES
    ):
        piece = Piece.of(coder, _entries_in(table, block, runs)).allowing(allow)
        (own_sizes,) = piece.entries.sizes
        is_met = (own_sizes[probes] > 0).any(axis=1) | own_sizes[len(quantizer.centres) :].any()
        if len(asking := backend.asarray(np.flatnonzero(is_met))):
            parts = (
                Hits(*(array[asking] for array in best)),
                piece.hits(probed.take(asking), k, room),
            )
            for array, part in zip(best, best_hits(backend, k, parts), strict=True):
                array[asking] = part

    def joined(*parts: Hits) -> Hits:
        return Hits(*map(to_host, best_hits(backend, k, parts)))

    whole = table.peers.fold(lambda: Hits(*map(to_host, best)), joined)
    return None if table.peers.rank else whole, None


def _spans(edges: np.ndarray, wanted: np.ndarray, gap: int) -> list[tuple[int, int]]:
    starts, stops = edges[wanted], edges[wanted + 1]
    cuts = np.flatnonzero(starts[1:] - stops[:-1] > gap)
    return list(zip(starts[[0, *(cuts + 1)]].tolist(), stops[[*cuts, -1]].tolist(), strict=True))


def _entries_in(table: Table, block: Block, runs: Sequence[np.ndarray]) -> Entries:
    own = range(block.start, block.start + len(block))
    edges = next(edges for edges in runs if edges[-1] > own.start)
    sizes = np.diff(edges.clip(own.start, own.stop))
    return Entries.of([block.values, *table.companions(own)], sizes[None])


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
            pairs = order[start:stop] // found.rows.shape[1], rows[start:stop] - first
            distances = measure(source, queries, *pairs, metric, quantizer.precision)
            costs[order[start:stop]] = backend.asarray(-distances if metric.product else distances)
    keys = xp.where(found.rows < 0, NOBODY, found.rows)
    return best_hits(backend, k, [Hits(costs.reshape(keys.shape), keys, found.ids)]).found(backend)
