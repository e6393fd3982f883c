"""What soft memberships need of the tree: each cluster's exemplars, and where clusters part."""

import numpy as np

from distgpu.backend.cpu.dendrogram import parting_levels
from distgpu.backend.density import Exits, Partings
from distgpu.hdbscan.hierarchy import Hierarchy
from distgpu.hdbscan.selection import NOISE, chosen_clusters


def partings_of(tree: Hierarchy, labels: np.ndarray) -> Partings:
    """Only the chosen clusters and those that are under none get a row of their own."""
    chosen, is_under_none = chosen_clusters(labels), labels == NOISE
    upper = np.union1d(np.flatnonzero(is_under_none), chosen)
    places = np.searchsorted(upper, np.where(is_under_none, np.arange(len(labels)), chosen[labels]))
    levels = parting_levels(places[tree.parents[upper]], tree.births[upper], places[chosen])
    return Partings(levels, places, tree.deaths, tree.deaths[chosen])


def exemplars(tree: Hierarchy, labels: np.ndarray, exits: Exits) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay in a leaf until its end, by label, and where each label's run starts."""
    is_labelled_leaf = (labels != NOISE) & ~np.isin(np.arange(len(labels)), tree.parents)
    last_levels = np.where(is_labelled_leaf, tree.deaths, np.nan)
    rows = np.flatnonzero(exits.levels == last_levels.take(exits.clusters))
    own = labels[exits.clusters[rows]]
    return rows[np.argsort(own, kind="stable")], np.append(0, np.bincount(own).cumsum())
