"""The three ways to sum what every point does to every other."""

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.backend.tsne import Cells
from distgpu.tsne.mesh import Convolution, mesh_over
from distgpu.tsne.tree import build_tree

METHODS = "fft", "barnes_hut", "exact"
NODES_BETWEEN_POINTS, MOST_NODES = 16, 1 << 24
"""A mesh pays with up to so many nodes between evenly spaced points, and so many in all."""
FEW_POINTS = 512
"""Summing all their pairs costs no more than a tree."""


def most_nodes(method: str, n_points: int, n_axes: int) -> int:
    """The largest mesh that pays. In three dimensions, nearly all of one would be empty."""
    return (
        min(n_points * NODES_BETWEEN_POINTS**n_axes, MOST_NODES)
        if method == "fft" and n_axes < 3
        else 0
    )


class Repulsion:
    def __init__(self, backend: Backend, method: str, angle: float) -> None:
        self._xp, self._repel = backend.xp, backend.tsne.repel
        self._method, self._angle, self._convolution = method, angle, Convolution(backend)

    def __call__(self, positions: Array, low: float, high: float) -> Array:
        """As `Operations.repel`, for every point. Its coordinates lie from `low` to `high`."""
        (count, n_axes), method, mesh = positions.shape, self._method, mesh_over(low, high)
        if mesh.side**n_axes <= most_nodes(method, count, n_axes):
            return self._convolution(positions, mesh)
        if method == "exact" or (method == "fft" and count <= FEW_POINTS):
            return self._by_pairs(positions)
        return self._by_tree(positions, low, high)

    def _by_pairs(self, positions: Array) -> Array:
        """Each point is a leaf, and there are no other cells."""
        ones = self._xp.ones(len(positions), positions.dtype)
        leaves = self._xp.arange(len(positions), dtype=np.int32)
        return self._repel(Cells(positions, ones, 0 * ones, leaves + 1), leaves)

    def _by_tree(self, positions: Array, low: float, high: float) -> Array:
        cells, leaves = build_tree(self._xp, positions, low, high, self._angle)
        distinct, places = self._xp.unique(leaves, return_inverse=True)
        return self._repel(cells, distinct.astype(np.int32)).take(places, axis=1)
