"""Cluster an embedding: choose the clusters on a sample that has its far rows, then label all."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr, svd

from distgpu.backend.arrays import to_host
from distgpu.backend.cpu.device import on_one_thread
from distgpu.backend.protocol import Array
from distgpu.distances.nearest import nearest
from distgpu.kmeans.estimator import KMeans
from distgpu.kmeans.seeding import seeding_size
from distgpu.runtime.chance import SAMPLE, uniform
from distgpu.runtime.output import Path
from distgpu.runtime.spread import Tiles

SAMPLE_SHARE = 0.75
"""Of the most rows that k-means++ takes without drawing a sample of its own."""


class Sample(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray | None
    """How many rows each stands for, unless all of them are here."""


def sample_size(n_rows: int, n_clusters: int) -> int:
    size = seeding_size(n_rows, "k-means++", n_clusters)[0]
    return size if size == n_rows else int(size * SAMPLE_SHARE)


def draw_sample(tiles: Tiles, embedding: Array, size: int, seed: int) -> Sample | None:
    """Together. A small cluster lies far out, so half of the chances go by squared length."""
    xp, weights = tiles.backend.xp, None
    if size < tiles.total:
        lengths = xp.concatenate([(embedding[tile] ** 2).sum(axis=1) for tile in tiles])
        total = tiles.sum(lambda tile: lengths[tile].sum(keepdims=True)).item()
        chances = ((lengths / total + 1 / tiles.total) * (size / 2)).clip(0, 1)
        drawn = xp.flatnonzero(uniform(tiles.numbers(), xp.zeros(1), seed, SAMPLE) < chances)
        embedding, weights = embedding[drawn], to_host(1 / chances[drawn])
    own = Sample(to_host(embedding.astype(tiles.table.precision.dtype)), weights)
    rows, shares = zip(own, *tiles.peers.collect(own), strict=True)
    if tiles.peers.rank:
        return None
    return Sample(np.concatenate(rows), None if weights is None else np.concatenate(shares))


def by_kmeans(
    embedding: Any, sample: Sample, n_clusters: int, n_init: int, seed: int, checkpoint: Path
) -> Any:
    best = KMeans(n_clusters, n_init=n_init, random_state=seed, checkpoint=checkpoint)
    best.fit(sample.rows, sample_weight=sample.weights)
    final = KMeans(n_clusters, init=best.cluster_centers_, checkpoint=checkpoint)
    return final.fit_predict(embedding)


def by_pivots(embedding: Any, sample: Sample) -> Any:
    """Turn the most orthogonal rows onto the axes. A row's label is then its longest coordinate.

    See Damle, Minden and Ying, "Simple, direct and efficient multi-way spectral clustering".
    """
    axes = on_one_thread(_axes, sample.rows.astype(float)).astype(sample.rows.dtype)
    both_ways = np.stack([axes, -axes], axis=1).reshape(-1, axes.shape[1])
    return nearest(embedding, both_ways, "inner_product")[1] // 2


def _axes(rows: np.ndarray) -> np.ndarray:
    pivots = qr(rows.T, mode="r", pivoting=True)[1][: rows.shape[1]]
    left, _, right = svd(rows[pivots])
    return left @ right
