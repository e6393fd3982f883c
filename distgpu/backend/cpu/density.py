"""The lightest edges between components, and the soft memberships of rows in clusters."""

import numpy as np

from distgpu.backend.cpu.device import compiled
from distgpu.backend.density import LEAST_GAP, NESTED, Edges, Exits, Partings, share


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


def memberships(
    partings: Partings, exits: Exits, distances: np.ndarray, are_new: bool
) -> np.ndarray:
    levels = partings.levels[partings.places[exits.clusters]]
    levels = np.where(levels == NESTED, exits.levels[:, None], levels)
    nearness = share(np, distances.min(axis=1, keepdims=True), distances)
    nearness = nearness.clip(np.finfo(distances.dtype).tiny)
    lateness = share(np, partings.deaths[exits.clusters][:, None], levels)
    if are_new:
        scores = 2 / (1 - lateness).clip(LEAST_GAP)
        weights = np.sqrt(nearness) * np.exp(scores - scores.max(axis=1, keepdims=True))
    else:
        weights = nearness * np.exp(np.exp(-1 / lateness.clip(LEAST_GAP)))
    peaks = np.minimum(partings.chosen_deaths[levels.argmin(axis=1)], exits.levels)
    in_any = share(np, peaks, levels.min(axis=1))
    return weights * (in_any / weights.sum(axis=1))[:, None]
