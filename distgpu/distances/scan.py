"""Batches of queries, each of which meets all the rows of a table, in legs between snapshots."""

import time
from collections.abc import Iterator
from itertools import chain
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import Distance, View
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.distances import views
from distgpu.distances.neighbours import Search, as_results, merged
from distgpu.runtime import progress
from distgpu.runtime.batches import MODULUS, Batch, Batches
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input, Origin, load
from distgpu.runtime.table import Table

LEG_END_SECONDS = 0.5
"""What ending a leg is taken to cost. It counts against the snapshots' share of the time."""
CPU_PIECE_FLOPS = 1e12
"""A leg ends between pieces, and a whole block could take a CPU hours."""

Runs: TypeAlias = list[tuple[int, int]]
"""The start and the stop of runs of rows, in order."""


class Task(NamedTuple):
    search: Search
    view: View

    @property
    def _distance(self) -> Distance:
        return Distance(self.search.measure, self.view)

    def viewed(self, block: Block) -> Array:
        values, precision = block.rows.values, self.search.precision
        return views.viewed(block.backend, values, self._distance, precision, block.origin)

    def whole(self, side: Input) -> Array:
        return views.whole(side, self._distance, self.search.precision)

    def results(self, best: Neighbours) -> tuple[Array, Array]:
        return as_results(self.search.measure, best)


class Scanned(NamedTuple):
    run_id: str
    finished: Array | None = None
    """A row for each `Batch` that has been handed in."""
    queries_digest: int = 0
    data_digest: int = 0
    """Of the rows that the first batch has met, so that hashing takes no pass of its own."""
    met: Array | None = None
    """The runs of rows that the present batch has met, and in which it has found the next two."""
    costs: Array | None = None
    ids: Array | None = None
    done: bool = False


class _Found(NamedTuple):
    met: Runs
    digest: int
    best: Neighbours | None


def scan(task: Task, table: Table, batches: Batches) -> tuple[list[Batch], None]:
    scanner, fresh = _Scanner(task, table, batches), Scanned(batches.run_id)
    return _finished(table.iterate(Scanned, lambda: fresh, scanner.leg, scanner.verified)), None


class _Scanner:
    def __init__(self, task: Task, table: Table, batches: Batches) -> None:
        self._task, self._table, self._batches, self._backend = task, table, batches, table.backend
        self._queries: Array = None
        self._origin = Origin(batches.name)
        self._pieces: Iterator[Block] = iter(())

    def leg(self, state: Scanned) -> Scanned:
        table, finished, met = self._table, _finished(state), _listed(state.met)
        start, count = finished[-1].stop if finished else 0, len(self._batches.rows)
        if self._queries is None:
            self._begin(start, min(start + table.work.vectors, count), met)
        stop = start + len(self._queries)
        found = table.peers.fold(lambda: self._search(hashes=not finished), self._join)
        best = found.best
        assert best is not None
        if met:
            earlier = Neighbours(state.costs, state.ids)
            # The legs of several workers meet the rows out of order.
            best = merged(self._backend, self._task.search.k, earlier, best, any_order=True)
        met = _joined(met + found.met)
        own = self._queries_digest(self._queries, start)
        data_digest = (state.data_digest + found.digest) % MODULUS
        n_met = sum(end - first for first, end in met)
        answered = start + (stop - start) * n_met // table.n_rows
        progress.report(progress.Advanced("queries", answered, count))
        if n_met < table.n_rows:
            return Scanned(state.run_id, state.finished, own, data_digest, np.array(met), *best)
        self._queries = None
        finished.append(Batch(start, stop, own, data_digest))
        self._batches.hand_in(table, finished, self._task.results(best))
        return Scanned(state.run_id, np.array(finished), 0, data_digest, done=stop == count)

    def verified(self, state: Scanned) -> Scanned:
        """A snapshot holds only if what it comes from is as it was."""
        table, batches, finished = self._table, self._batches, _finished(state)
        start, is_own = finished[-1].stop if finished else 0, state.run_id == batches.run_id
        if state.costs is not None and len(state.costs) > table.work.vectors:
            # Its batch was sized for a higher memory limit.
            state = Scanned(state.run_id, state.finished, 0, state.data_digest * bool(finished))
        holds = is_own or all(map(self._has_same_queries, finished))
        if holds and state.costs is not None:
            self._begin(start, start + len(state.costs), _listed(state.met))
            holds = self._queries_digest(self._queries, start) == state.queries_digest
        # Within a run, reading a lone pass's rows again could cost as much as starting it again.
        if holds and (finished or not is_own):
            hashed = self._pieces_of([(0, table.n_rows)] if finished else _listed(state.met))
            digest = table.peers.fold(lambda: sum(map(self._piece_digest, hashed)), add)
            holds = digest % MODULUS == state.data_digest
        if holds:
            return state._replace(run_id=batches.run_id)
        if is_own:
            raise batches.changed()
        self._queries = None
        return Scanned(batches.run_id)

    def _has_same_queries(self, batch: Batch) -> bool:
        step = self._table.work.vectors
        parts = ((row, min(row + step, batch.stop)) for row in range(batch.start, batch.stop, step))
        digests = (self._queries_digest(self._read(*part), part[0]) for part in parts)
        return sum(digests) % MODULUS == batch.queries_digest

    def _begin(self, start: int, stop: int, met: Runs) -> None:
        self._queries = self._read(start, stop)
        self._origin = self._origin._replace(first_row=self._batches.rows[start])
        self._pieces = self._pieces_of(_gaps(met, self._table.n_rows))

    def _read(self, start: int, stop: int) -> Array:
        table, rows = self._table, range(start, stop)
        queries = table.peers.once(lambda: self._task.whole(self._batches.part(table, rows)))
        return load(queries, self._backend)

    def _pieces_of(self, runs: Runs) -> Iterator[Block]:
        table = self._table
        on_cpu, flops = self._backend.xp is np, 2 * table.width * table.work.vectors
        return table.pieces(runs, max(1, int(CPU_PIECE_FLOPS / flops)) if on_cpu else table.n_rows)

    def _search(self, hashes: bool) -> _Found:
        found = _Found([], 0, None)
        end = time.monotonic() + LEG_END_SECONDS / self._table.snapshot_share
        for piece in self._pieces:
            best = piece.run(self._best_in)
            met = [(piece.start, piece.start + len(piece))]
            found = self._join(found, _Found(met, self._piece_digest(piece) if hashes else 0, best))
            if time.monotonic() > end:
                break
        return found

    def _best_in(self, piece: Block) -> Neighbours:
        task, backend = self._task, self._backend
        with self._origin.naming(backend, self._queries):
            return task.search.best(backend, self._queries, task.viewed(piece), piece.start)

    def _join(self, earlier: _Found, later: _Found) -> _Found:
        if earlier.best is None or later.best is None:
            return later if earlier.best is None else earlier
        best = self._task.search.merge(self._backend, earlier.best, later.best)
        return _Found(earlier.met + later.met, earlier.digest + later.digest, best)

    def _piece_digest(self, piece: Block) -> int:
        return self._digest(piece.rows.values, piece.start)

    def _queries_digest(self, queries: Array, start: int) -> int:
        return self._digest(queries, self._batches.rows[start])

    def _digest(self, values: Array, first_row: int) -> int:
        if not self._batches.is_hashed:
            return 0
        return self._backend.digest(values, first_row * self._table.width) % MODULUS


def _finished(state: Scanned) -> list[Batch]:
    return list(map(Batch._make, _listed(state.finished)))


def _listed(array: Array | None) -> Runs:
    return [] if array is None else list(map(tuple, to_host(array).tolist()))


def _joined(runs: Runs) -> Runs:
    starts, stops = map(set, zip(*runs, strict=True))
    return list(zip(sorted(starts - stops), sorted(stops - starts), strict=True))


def _gaps(runs: Runs, length: int) -> Runs:
    edges = [0, *chain.from_iterable(runs), length]
    return [run for run in zip(edges[::2], edges[1::2], strict=True) if run[0] < run[1]]
