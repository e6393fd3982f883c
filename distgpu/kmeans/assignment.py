"""A shard's labels and totals for some centres, mended from those for the last centres."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Drift, Rows
from distgpu.kmeans.sums import Scales, Totals, scaled_weights
from distgpu.runtime.shard import Shard

MOVER_SHARE = 8
"""One centre in this many, those that moved most, is scored again each round."""
MOVER_CLUSTERS = 384
"""With fewer, reading a row to score some centres costs about as much as scoring them all."""


class Assignment:
    """Scratch: what it returns depends on the centres alone, and never on earlier ones."""

    def __init__(self, shard: Shard, n_clusters: int) -> None:
        # No reference to the shard: a cycle would keep its memory until the collector runs.
        self._backend, self._rows, self._metric = shard.backend, shard.rows, shard.job.metric
        self._tracker = shard.backend.track(shard.rows, shard.job.metric, n_clusters)
        self._centres: Rows | None = None
        self._distances: Array | None = None
        self._totals: Totals | None = None
        self._totalled: Array | None = None
        self.given: Array = None
        self.labels: Array = None

    def follow(self, centres: Rows) -> None:
        drift = None
        if self._centres is not None and self._tracker.skips_rows:
            distances = self._backend.pair_distances(centres, self._centres, None, EUCLIDEAN)
            if not (moved := to_host(distances)).any():
                return
            drift = self._drift(distances, moved)
        self.labels = self._tracker.assign(centres, drift)
        self._centres, self._distances = centres, None

    def _drift(self, distances: Array, moved: np.ndarray) -> Drift:
        count = len(moved) // MOVER_SHARE if len(moved) >= MOVER_CLUSTERS else 0
        order = np.argpartition(-moved, count)
        rest = int(order[count])
        return Drift(distances, self._backend.asarray(order[:count]), distances[rest : rest + 1])

    def distances(self) -> Array:
        if self._distances is None:
            assert self._centres is not None
            pairs = self._rows, self._centres, self.labels
            self._distances = self._backend.pair_distances(*pairs, self._metric)
        return self._distances

    def totals(self, scales: Scales, weights: Array | None, n_clusters: int) -> Totals:
        """Only rows that changed their label are added again, which integer sums make exact."""
        if self._totals is None:
            self._totals = scales.no_totals(self._backend, n_clusters)
        moves = self._backend.list_moves(self.labels, self._totalled, n_clusters)
        scales.accumulate(self._backend, self._totals, self._rows, weights, moves)
        self._totalled = self.labels
        return self._totals.copy()


@contextmanager
def assigned(shard: Shard, centres: Array) -> Iterator[Assignment]:
    """Borrow the shard's assignment, so that a failed or concurrent task never sees half of one."""
    assignment = shard.scratch.pop("assignment", None) or Assignment(shard, len(centres))
    if centres is not assignment.given:
        assignment.follow(shard.prepare(centres))
        assignment.given = centres
    yield assignment
    shard.scratch["assignment"] = assignment


def total_clusters(shard: Shard, centres: Array, scales: Scales) -> Totals:
    with assigned(shard, centres) as assignment:
        weights = scaled_weights(shard, scales.weight_exponent)
        return assignment.totals(scales, weights, len(centres))


def measure_rows(shard: Shard, centres: Array) -> Array:
    with assigned(shard, centres) as assignment:
        return assignment.distances()


def label_rows(shard: Shard, centres: Array) -> tuple[Array, Array]:
    with assigned(shard, centres) as assignment:
        return assignment.labels, assignment.distances()
