"""Search entries where they are: on this process's device, or streamed through the workers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.inverted import MOST_ENTRIES, Decoder, Inverted
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array
from distgpu.backend.select import get_backend
from distgpu.backend.selection import PAIR_BYTES
from distgpu.index.contents import Found, SearchOptions
from distgpu.index.ivf.entries import Entries, run_edges
from distgpu.index.ivf.quantizer import Probed, Quantizer
from distgpu.index.ivf.scanning import Hits, Piece, best_hits
from distgpu.neighbors.lists import best_of_workers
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
    quantizer: Quantizer,
    parts: Mapping[Entries, Piece | None],
    queries: Array,
    options: SearchOptions,
) -> Found:
    """Each part comes with its piece on this process's device, or with None to be streamed."""
    backend, hits = get_backend("cpu"), []
    if pieces := [piece for piece in parts.values() if piece]:
        coder, n_probes = pieces[0].coder, min(options.n_probes, len(quantizer.centres))
        wanted = max(piece.lists.scanning_bytes(n_probes, options.k) for piece in pieces)
        backend, room = coder.backend, scratch_room(coder.backend, wanted * len(queries))
        report_here(backend)
        probed = coder.probe(backend.asarray(queries), n_probes, room)
        allow = None if options.allow is None else backend.asarray(options.allow)
        if len(parts) == 1:
            return pieces[0].allowing(allow).found(probed, options.k, room)
        hits = [piece.allowing(allow).hits(probed, options.k, room) for piece in pieces]
    hits += [_streamed(quantizer, part, queries, options) for part in parts if not parts[part]]
    return best_hits(backend, options.k, *hits).found(backend)


def streaming_job(
    quantizer: Quantizer, entries: Entries, count: int, options: SearchOptions
) -> tuple[Job, int]:
    """The job that scans stored entries for `count` queries, and the room that its scans have."""
    codes, *keys = entries.inputs
    (n_lists, width), precision = quantizer.centres.shape, quantizer.precision
    n_probes, size = min(options.n_probes, n_lists), precision.dtype.itemsize
    longest = np.sort(entries.sizes.max(axis=0))[::-1].cumsum()
    lists = Inverted(Decoder(quantizer.centres, None, precision, 1), None, None, longest)
    one = lists.scanning_bytes(n_probes, 2 * options.k)
    room = int(min(count * one + 4 * quantizer.nbytes, STREAMED_ROOM, memory_limit() / 8))
    held = count * (4 * width * size + PAIR_BYTES * (4 * options.k + n_probes))
    held += (
        3 * quantizer.nbytes + 64 * n_lists + (0 if options.allow is None else options.allow.nbytes)
    )
    met = max(1, count * n_probes * width // (n_lists * codes.shape[1]))
    # An entry's id, its row and whether it is allowed, counted in copies of its code.
    copies = -(-PAIR_BYTES // (size * codes.shape[1]))
    work = Work(met, (), held + max(room, one), method="within room", row_copies=copies)
    return Job(codes, EUCLIDEAN, precision, work, None, tuple(keys)), room


def _streamed(
    quantizer: Quantizer, entries: Entries, queries: Array, options: SearchOptions
) -> Hits:
    job, room = streaming_job(quantizer, entries, len(queries), options)
    task = quantizer, entries.sizes, to_host(queries), options._replace(source=None), room
    return run(job, _scan_table, *task)[0]


def _scan_table(
    table: Table,
    quantizer: Quantizer,
    sizes: np.ndarray,
    queries: np.ndarray,
    options: SearchOptions,
    room: int,
) -> tuple[Any, None]:
    backend, coder, k = table.backend, quantizer.on(table.backend), options.k

    def probe() -> list[np.ndarray]:
        return list(map(to_host, coder.probe(backend.asarray(queries), options.n_probes, room)))

    placed, probes = table.peers.once(probe)
    probed = Probed(backend.asarray(placed), backend.asarray(probes))
    allow = None if options.allow is None else backend.asarray(options.allow)
    best = Hits.none(backend, len(queries), k, queries.dtype)
    runs = list(run_edges(sizes))
    wanted = np.union1d(probes, np.arange(len(quantizer.centres), quantizer.n_labels))
    gap = BRIDGED_BYTES // table.width
    spans = [span for edges in runs for span in _spans(edges, wanted, gap)]
    for block in table.pieces(spans, MOST_ENTRIES):
        piece = Piece.of(coder, _entries_in(table, block, runs)).allowing(allow)
        (own_sizes,) = piece.entries.sizes
        is_met = (own_sizes[probes] > 0).any(axis=1) | own_sizes[len(quantizer.centres) :].any()
        if len(asking := backend.asarray(np.flatnonzero(is_met))):
            known = Hits(*(array[asking] for array in best))
            better = best_hits(backend, k, known, piece.hits(probed.take(asking), k, room))
            for array, part in zip(best, better, strict=True):
                array[asking] = part

    whole = best_of_workers(backend, table.peers, best, partial(best_hits, backend, k))
    return None if table.peers.rank else whole, None


def _spans(edges: np.ndarray, wanted: np.ndarray, gap: int) -> list[tuple[int, int]]:
    """The stretches of one run that hold the wanted lists."""
    starts, stops = edges[wanted], edges[wanted + 1]
    cuts = np.flatnonzero(starts[1:] - stops[:-1] > gap)
    return list(zip(starts[[0, *(cuts + 1)]].tolist(), stops[[*cuts, -1]].tolist(), strict=True))


def _entries_in(table: Table, block: Block, runs: Sequence[np.ndarray]) -> Entries:
    own = range(block.start, block.start + len(block))
    edges = next(edges for edges in runs if edges[-1] > own.start)
    sizes = np.diff(edges.clip(own.start, own.stop))
    return Entries.of([block.values, *table.companions(own)], sizes[None])
