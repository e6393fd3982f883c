"""Soft membership: how near a row is to each cluster's exemplars, and how late it parts from it.

The formulas are the hdbscan package's, which has one for fitted rows and another for new ones.
"""

from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import INNER_PRODUCT
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.hdbscan.hierarchy import Exits, Hierarchy, share
from distgpu.hdbscan.selection import NOISE, chosen_clusters

AKIN = -1
"""In place of a level, for two clusters of which one holds the other."""
LEAST_GAP = 1e-8
"""How near to 0 or 1 a share is taken to come, where it would divide by the gap."""


class Partings(NamedTuple):
    """The level at which each cluster of the tree parts from each chosen one."""

    levels: Array
    places: Array
    """Each cluster's row of `levels`. Those under a chosen one share its row."""
    deaths: Array
    chosen: Array

    @classmethod
    def of(cls, tree: Hierarchy, labels: np.ndarray) -> "Partings":
        chosen, parents = chosen_clusters(labels), tree.parents
        upper = np.union1d(np.flatnonzero(labels == NOISE), chosen)
        places = np.searchsorted(
            upper, np.where(labels == NOISE, np.arange(len(labels)), chosen[labels])
        )
        holds = upper[:, None] == chosen
        for cluster in upper[:0:-1]:
            holds[places[parents[cluster]]] |= holds[places[cluster]]
        levels = np.full(holds.shape, AKIN, tree.births.dtype)
        for cluster in upper[1:]:
            own, above = places[cluster], places[parents[cluster]]
            levels[own] = np.where(holds[above] & ~holds[own], tree.births[cluster], levels[above])
        return cls(levels, places, tree.deaths, chosen)


def exemplars(tree: Hierarchy, labels: np.ndarray, exits: Exits) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay in a leaf until its end, by label, and where each label's run starts."""
    counts = (labels != NOISE) & ~np.isin(np.arange(len(labels)), tree.parents)
    rows = np.flatnonzero(counts[exits.clusters] & (exits.levels == tree.deaths[exits.clusters]))
    own = labels[exits.clusters[rows]]
    return rows[np.argsort(own, kind="stable")], np.append(0, np.bincount(own).cumsum())


def memberships(
    backend: Backend, partings: Partings, exits: Exits, distances: Array, are_new: bool
) -> Array:
    """`distances` are to each cluster's nearest exemplar."""
    xp, tiny, precision = backend.xp, np.finfo(distances.dtype).tiny, precision_for(distances.dtype)
    levels = partings.levels[partings.places[exits.clusters]]
    levels = xp.where(levels == AKIN, exits.levels[:, None], levels)
    nearness = share(xp, distances.min(axis=1, keepdims=True), distances).clip(tiny)
    lateness = share(xp, partings.deaths[exits.clusters][:, None], levels)
    if are_new:
        scores = 2 / (1 - lateness).clip(LEAST_GAP)
        weights = xp.sqrt(nearness) * xp.exp(scores - scores.max(axis=1, keepdims=True))
    else:
        weights = nearness * xp.exp(xp.exp(-1 / lateness.clip(LEAST_GAP)))
    latest = levels.argmin(axis=1)
    peaks = xp.minimum(partings.deaths[partings.chosen[latest]], exits.levels)
    in_any = share(xp, peaks, levels[xp.arange(len(levels)), latest])
    # A library's sum would not keep its order for every number of rows.
    ones = Rows(xp.ones_like(weights[:1]), precision)
    return weights * (
        in_any[:, None] / backend.matrix(Rows(weights, precision), ones, INNER_PRODUCT)
    )
