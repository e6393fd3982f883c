"""Mutual reachability: the greatest of two rows' distance and their two core distances."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.density import Edges
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.selection import Neighbours
from distgpu.hdbscan.boruvka import Forest


class Reachability(NamedTuple):
    backend: Backend
    cores: Array
    alpha: float

    def weights(self, own_cores: Array, lists: Neighbours) -> Array:
        xp = self.backend.xp
        cores = xp.maximum(own_cores[:, None], self.cores[lists.ids])
        return xp.maximum(cores, lists.costs / self.alpha)

    def floors(self, own_cores: Array, lists: Neighbours) -> Array:
        """What an edge to any row beyond these lists weighs at least."""
        return self.backend.xp.maximum(own_cores, lists.costs[:, -1] / self.alpha)


def first_forest(backend: Backend, lists: Neighbours, min_samples: int, alpha: float) -> Forest:
    """Its `cores` are two rows: the core distances, and the same with one sample fewer."""
    xp, (n_rows, k) = backend.xp, lists.ids.shape
    cores = xp.zeros((2, n_rows), lists.costs.dtype)
    for own, samples in zip(cores, (min_samples, min_samples - 1), strict=True):
        if samples > 1:  # a row is its own first
            own[:] = lists.costs[:, samples - 2]
    reachability = Reachability(backend, cores[0], alpha)
    edges = Edges(lists.ids.astype(np.int32), reachability.weights(cores[0], lists))
    floors = reachability.floors(cores[0], lists)
    if k == n_rows - 1:
        floors.fill(np.inf)
    return Forest.of_single_rows(backend, edges, floors, cores)
