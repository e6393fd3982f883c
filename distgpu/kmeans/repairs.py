"""Mend clusters that a round left empty or too large."""

from functools import partial
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.kmeans.assignment import label_rows
from distgpu.kmeans.sums import Scales, Totals, weights_of
from distgpu.runtime.block import Block
from distgpu.runtime.table import Table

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

    def merge(self, later: "FarRows", count: int) -> "FarRows":
        both = FarRows(*map(np.concatenate, zip(self, later, strict=True)))
        order = np.argsort(-both.distances, kind="stable")[:count]
        return FarRows(*(field[order] for field in both))


def fill_empty_clusters(
    table: Table, centres: Array, totals: Totals, scales: Scales, empty: np.ndarray
) -> Totals:
    """Move the rows farthest from their centres to the empty clusters, as scikit-learn does."""
    backend, merge = table.backend, partial(FarRows.merge, count=len(empty))
    far = table.fold(_farthest, merge, centres, scales.weight_exponent, len(empty))
    # The workers' totals are added up next, so it is enough that one of them changes its own.
    if table.peers.rank or not len(far.labels):
        return totals
    new, old = backend.asarray(empty[: len(far.labels)]), backend.asarray(far.labels)
    rows, totals = Rows(backend.asarray(far.values), table.precision), totals.copy()
    weights = backend.asarray(far.weights) if scales.weights else None
    moves = backend.list_moves(new, old, len(totals.sizes))
    scales.accumulate(backend, totals, rows, weights, moves)
    return totals


def _farthest(block: Block, centres: Array, weight_exponent: int, count: int) -> FarRows:
    xp, rows, (labels, distances) = block.backend.xp, block.rows, label_rows(block, centres)
    weights = weights_of(block, weight_exponent)
    # A row that adds nothing to a sum cannot start a cluster.
    if weights is not None:
        distances = xp.where(weights > 0, distances, 0)
    if rows.units is not None:
        distances = xp.where(rows.units[:, 1] > 0, distances, 0)
    ids = xp.argsort(-distances, kind="stable")[:count]
    ids = ids[: np.count_nonzero(to_host(distances[ids]))]
    weights = np.ones(len(ids)) if weights is None else weights[ids]
    return FarRows(*map(to_host, (distances[ids], labels[ids], rows.take(ids).dense(), weights)))


def split_large_clusters(backend: Backend, means: Rows, masses: np.ndarray) -> bool:
    """Give up the smallest clusters to halve the largest. Say if there were any."""
    is_large = masses > SPLIT_ABOVE * (mean := masses.mean())
    large = np.flatnonzero(is_large)[np.argsort(-masses[is_large], kind="stable")]
    small = np.flatnonzero((masses > 0) & (masses < mean))
    if not (count := min(len(large), len(small))):
        return False

    def nearest(ids: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, centres = means.take(backend.asarray(ids)), means.take(backend.asarray(others))
        distances, places = backend.nearest(rows, centres, EUCLIDEAN, "fused")
        return to_host(distances), others[to_host(places)]

    spacings, neighbours = nearest(large[:count], np.flatnonzero((masses > 0) & ~is_large))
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
