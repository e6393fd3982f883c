"""Mend clusters that a round left empty or too large."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.kmeans.assignment import assigned
from distgpu.kmeans.sums import Scales, Totals, scaled_weights
from distgpu.runtime.shard import Job, Shard
from distgpu.runtime.table import Handle, Table

SPLIT_ABOVE = 1.6
"""In mean sizes. Well under 2, since a cluster still grows when a neighbour is given up."""

SPLIT_STEP = 2.0**-6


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
    table: Table, centres: Handle, totals: Handle, scales: Scales, count: int
) -> Handle:
    """Move the rows farthest from their centres to the empty clusters, as scikit-learn does."""

    def merge(backend: Backend, parts: Sequence[FarRows]) -> FarRows:
        return FarRows(*map(np.concatenate, zip(*parts, strict=True))).first(count)

    far = table.fold(_farthest, merge, centres, scales.weight_exponent, count)
    return table.apply(_relocate, table.job, totals, scales, far)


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


def _relocate(backend: Backend, job: Job, totals: Totals, scales: Scales, far: FarRows) -> Totals:
    if not len(far.labels):
        return totals
    empty = np.flatnonzero(scales.masses(backend, totals) <= 0)[: len(far.labels)].astype(np.int32)
    moves = backend.list_moves(
        backend.asarray(empty), backend.asarray(far.labels), len(totals.sizes)
    )
    weights = backend.asarray(far.weights) if scales.weights else None
    totals = totals.copy()
    scales.accumulate(
        backend, totals, Rows(backend.asarray(far.values), job.precision), weights, moves
    )
    return totals


def split_large_clusters(backend: Backend, means: Array, masses: np.ndarray) -> None:
    """Give up the smallest clusters, and use their centres to halve the largest."""
    order, mean = np.argsort(masses, kind="stable"), masses.mean()
    small = order[(masses[order] > 0) & (masses[order] < mean)]
    count = min(len(small), np.count_nonzero(masses > SPLIT_ABOVE * mean))
    if count:
        small, large = backend.asarray(small[:count]), backend.asarray(order[::-1][:count])
        # Two centres that straddle a mean cut its cluster through the middle.
        step = means[small] * SPLIT_STEP - means[large] * SPLIT_STEP
        means[small] = means[large] + step
        means[large] -= step
