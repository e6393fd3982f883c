"""The lightest edges between components, and the nearest exemplar of each cluster."""

import numpy as np

from distgpu.backend.cpu.device import compiled
from distgpu.backend.density import Edges


@compiled
def _offer_edges(
    chosen: np.ndarray,
    lightest: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
    components: np.ndarray,
) -> None:
    for row in range(len(ends)):
        own = components[row]
        for column in range(ends.shape[1]):
            other, weight = components[ends[row, column]], weights[row, column]
            if other != own:
                for side in own, other:
                    if weight < lightest[side] or chosen[side] == ends.size:
                        lightest[side], chosen[side] = weight, row * ends.shape[1] + column


def lightest_edges(edges: Edges, components: np.ndarray, count: int) -> np.ndarray:
    chosen, lightest = np.full(count, edges.ends.size), np.full(count, np.inf, edges.weights.dtype)
    _offer_edges(chosen, lightest, *edges, components)
    return chosen


def least_in_runs(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.minimum.reduceat(values, offsets[:-1], axis=1)
