"""Assign rows to centres, and total each cluster. A resident block redoes only what changed."""

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Drift, Moves, Rows
from distgpu.kmeans.means import Means
from distgpu.kmeans.sums import Scales, Totals
from distgpu.runtime.block import Block
from distgpu.runtime.table import Table

MOVER_SHARE = 8
"""One centre in this many, those that moved most, is scored again each round."""
MOVER_CLUSTERS = 384
"""With fewer, reading a row to score some centres costs about as much as scoring them all."""


class Assignment:
    """A resident block's labels, kept from round to round. They depend on the centres alone."""

    def __init__(self, block: Block, n_clusters: int) -> None:
        # No reference to the block: a cycle would keep its memory until the collector runs.
        self._backend, self._n_clusters = block.backend, n_clusters
        self._tracker = block.backend.track(block.rows, block.metric, n_clusters)
        self._centres: Rows | None = None
        self._given: Array = None
        """The centres that the labels are for, or None if they are for an estimate."""
        self._totalled: Array | None = None
        self.labels: Array = None

    @classmethod
    def of(cls, block: Block, centres: Array) -> "Assignment":
        assert block.scratch is not None
        if (assignment := block.scratch.get("assignment")) is None:
            assignment = block.scratch["assignment"] = cls(block, len(centres))
        if centres is not assignment._given:
            assignment._follow(block.prepare(centres))
            assignment._given = centres
        return assignment

    def anticipate(self, estimate: Rows) -> None:
        """Search for an estimate of the next centres, which leaves little to do for those."""
        if self._tracker.skips_rows:
            self._follow(estimate)
            self._given = None

    def moves(self) -> Moves:
        """What changed since the last call. Integer sums make adding only that exact."""
        moves = self._backend.list_moves(self.labels, self._totalled, self._n_clusters)
        self._totalled = self.labels
        return moves

    def _follow(self, centres: Rows) -> None:
        drift = None
        if self._centres is not None and self._tracker.skips_rows:
            distances = self._backend.pair_distances(centres, self._centres, None, EUCLIDEAN)
            if not (moved := to_host(distances)).any():
                return
            drift = self._drift(distances, moved)
        self.labels, self._centres = self._tracker.assign(centres, drift), centres

    def _drift(self, distances: Array, moved: np.ndarray) -> Drift:
        has_movers = len(moved) >= MOVER_CLUSTERS and self._given is not None
        count = len(moved) // MOVER_SHARE * has_movers
        order = np.argpartition(-moved, count)
        rest = int(order[count])
        return Drift(distances, self._backend.asarray(order[:count]), distances[rest : rest + 1])


def label_rows(block: Block, centres: Array) -> tuple[Array, Array]:
    """Each row's nearest centre, and its distance."""
    backend, prepared = block.backend, block.prepare(centres)
    if not block.scratch:
        return backend.nearest(block.rows, prepared, block.metric, "auto")[::-1]
    labels = Assignment.of(block, centres).labels
    return labels, backend.pair_distances(block.rows, prepared, labels, block.metric)


class Tally:
    """One worker's totals, from round to round, and the means that all the workers' totals give."""

    def __init__(self, table: Table, scales: Scales, n_clusters: int) -> None:
        self._table, self.scales, self._n_clusters = table, scales, n_clusters
        self._resident: Totals | None = None
        self.means = Means(table, scales, n_clusters)

    def at(self, centres: Array) -> Totals:
        """The totals of the clusters around these centres: read-only, until the next call."""
        backend, scales, count = self._table.backend, self.scales, self._n_clusters
        totals = resident = self._resident = self._resident or scales.no_totals(backend, count)

        def add(block: Block) -> None:
            nonlocal totals
            if block.scratch is None:  # such blocks come last
                totals = resident.copy() if totals is resident else totals
                moves = backend.list_moves(label_rows(block, centres)[0], None, count)
            else:
                moves = Assignment.of(block, centres).moves()
            scales.add(block, totals, moves)

        for _ in self._table.each(add):
            pass
        return totals

    def anticipate(self, estimate: Array) -> None:
        for block in self._table.resident:
            assert block.scratch is not None
            block.scratch["assignment"].anticipate(block.prepare(estimate))
