"""Mend clusters that a round left empty or too large."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.kmeans.assignment import assigned
from distgpu.kmeans.sums import Scales, Totals, scaled_weights
from distgpu.runtime.shard import Job, Shard
from distgpu.runtime.table import Handle, Table

SPLIT_ABOVE = 1.6
"""In mean sizes. Well under 2, since a cluster still grows when a neighbour is given up."""

SPLIT_STEP = 2.0**-6
REMOTE = 16
"""A centre this many times as far from the rest as a large cluster's is an outlier's."""


class FarRows(NamedTuple):
    """Rows by falling distance from their centres, and of equal ones the earlier first."""

    distances: np.ndarray
    labels: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    def first(self, count: int) -> "FarRows":
        order = np.argsort(-self.distances, kind="stable")[:count]
        return FarRows(*(field[order] for field in self))


def fill_empty_clusters(
    table: Table, centres: Handle, totals: Handle, scales: Scales, empty: np.ndarray
) -> Handle:
    """Move the rows farthest from their centres to the empty clusters, as scikit-learn does."""

    def merge(backend: Backend, parts: Sequence[FarRows]) -> FarRows:
        return FarRows(*map(np.concatenate, zip(*parts, strict=True))).first(len(empty))

    far = table.fold(_farthest, merge, centres, scales.weight_exponent, len(empty))
    return table.apply(_relocate, table.job, totals, scales, far, empty)


def _farthest(shard: Shard, centres: Array, weight_exponent: int, count: int) -> FarRows:
    xp, weights = shard.backend.xp, scaled_weights(shard, weight_exponent)
    with assigned(shard, centres) as assignment:
        distances, labels = assignment.distances(), assignment.labels
    # A row that adds nothing to a sum cannot start a cluster.
    if weights is not None:
        distances = xp.where(weights > 0, distances, 0)
    if shard.rows.units is not None:
        distances = xp.where(shard.rows.units[:, 1] > 0, distances, 0)
    ids = xp.argsort(-distances, kind="stable")[:count]
    ids = ids[: np.count_nonzero(to_host(distances[ids]))]
    weights = np.ones(len(ids)) if weights is None else weights[ids]
    return FarRows(
        *map(to_host, (distances[ids], labels[ids], shard.rows.take(ids).dense(), weights))
    )


def _relocate(
    backend: Backend, job: Job, totals: Totals, scales: Scales, far: FarRows, empty: np.ndarray
) -> Totals:
    if not len(far.labels):
        return totals
    new, old = backend.asarray(empty[: len(far.labels)]), backend.asarray(far.labels)
    rows, totals = Rows(backend.asarray(far.values), job.precision), totals.copy()
    weights = backend.asarray(far.weights) if scales.weights else None
    scales.accumulate(
        backend, totals, rows, weights, backend.list_moves(new, old, len(totals.sizes))
    )
    return totals


def split_large_clusters(backend: Backend, means: Rows, masses: np.ndarray) -> bool:
    """Give up the smallest clusters to halve the largest. Say if there were any."""
    order, mean = np.argsort(-masses, kind="stable"), masses.mean()
    large = order[masses[order] > SPLIT_ABOVE * mean]
    small = np.flatnonzero((masses > 0) & (masses < mean))
    if not (count := min(len(large), len(small))):
        return False

    def nearest(ids: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, centres = means.take(backend.asarray(ids)), means.take(backend.asarray(others))
        distances, places = backend.nearest(rows, centres, EUCLIDEAN, "fused")
        return to_host(distances), others[to_host(places)]

    spacings, neighbours = nearest(large[:count], np.setdiff1d(np.flatnonzero(masses > 0), large))
    # An outlier's cluster is given up last, since the outlier would drag another's mean away.
    remote = nearest(small, np.flatnonzero(masses >= mean))[0] / REMOTE > np.median(spacings)
    donors = small[np.lexsort((masses[small], remote))[:count]]

    # Two centres that straddle a mean cut its cluster through the middle.
    large, donors, neighbours = map(backend.asarray, (large[:count], donors, neighbours))
    centres = means.values
    step = centres[neighbours] * SPLIT_STEP - centres[large] * SPLIT_STEP
    centres[donors] = centres[large] + step
    centres[large] -= step
    return True
