"""Choose a flat clustering from the condensed tree, and label rows by it."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from distgpu.backend.density import Exits, share
from distgpu.backend.protocol import Array
from distgpu.hdbscan.hierarchy import Hierarchy, stabilities

NOISE = -1


class Rule(NamedTuple):
    method: str
    epsilon: float
    most_size: float
    allows_root: bool


class Selection(NamedTuple):
    labels: Array
    """For each cluster of the tree, the label of the chosen one that it is, or is under."""
    peaks: Array
    """For each cluster of the tree, the death of that chosen one."""
    reaches: Array
    """For each cluster of the tree, the greatest level at which a row has that label."""

    @classmethod
    def of(cls, tree: Hierarchy, labels: np.ndarray, epsilon: float) -> "Selection":
        """A root that is chosen keeps only the rows that stay until its end, or until `epsilon`."""
        chosen = np.append(chosen_clusters(labels), 0)[labels]
        reaches = tree.births[chosen]
        if labels[0] != NOISE:
            reaches[:] = epsilon or tree.deaths[0]
        return cls(labels, tree.deaths[chosen], reaches)

    def label(self, xp: ModuleType, exits: Exits) -> tuple[Array, Array]:
        """Each row's label, and its probability."""
        clusters, levels = exits
        labels = xp.where(levels <= self.reaches[clusters], self.labels[clusters], NOISE)
        return labels, xp.where(labels == NOISE, 0, share(xp, self.peaks[clusters], levels))


def chosen_clusters(labels: np.ndarray) -> np.ndarray:
    """By label, its cluster of the tree."""
    values, firsts = np.unique(labels, return_index=True)
    return firsts[values != NOISE]


def select(tree: Hierarchy, exits: Exits, rule: Rule) -> np.ndarray:
    """For each cluster of the tree, its label."""
    if rule.method == "eom":
        is_chosen = _by_excess_of_mass(tree, stabilities(tree, exits), rule)
    else:
        is_chosen = ~np.isin(np.arange(len(tree.parents)), np.append(tree.parents, 0))
    labels = _numbered(tree, is_chosen)
    if rule.epsilon:
        is_chosen = np.zeros_like(is_chosen)
        is_chosen[_ancestors_above_epsilon(tree, rule)[chosen_clusters(labels)]] = True
        labels = _numbered(tree, is_chosen)
    return labels


def _by_excess_of_mass(tree: Hierarchy, stability: np.ndarray, rule: Rule) -> np.ndarray:
    """The clusters that are as stable as the best choice among their parts."""
    parents, own = tree.parents.tolist(), stability.tolist()
    is_chosen, below = tree.sizes <= rule.most_size, [0.0] * len(parents)
    # As in scikit-learn, the root is as large as its children.
    is_chosen[0] = rule.allows_root and tree.sizes[1:3].sum() <= rule.most_size
    for cluster in reversed(range(len(parents))):
        if below[cluster] > own[cluster]:
            is_chosen[cluster] = False
        if cluster:
            below[parents[cluster]] += own[cluster] if is_chosen[cluster] else below[cluster]
    return is_chosen


def _ancestors_above_epsilon(tree: Hierarchy, rule: Rule) -> np.ndarray:
    """For each cluster that is born below epsilon, its first ancestor that is born above it."""
    births, ancestors = tree.births.astype(float), [0]
    for cluster, parent in enumerate(tree.parents[1:].tolist(), 1):
        if not parent:
            ancestors.append(0 if rule.allows_root else cluster)
        else:
            ancestors.append(parent if births[parent] > rule.epsilon else ancestors[parent])
    return np.where(births < rule.epsilon, ancestors, np.arange(len(births)))


def _numbered(tree: Hierarchy, is_chosen: np.ndarray) -> np.ndarray:
    """Number the chosen clusters that are under no other, and give those under them the same."""
    labels: list[int] = []
    count = 0
    for parent, is_candidate in zip(tree.parents.tolist(), is_chosen.tolist(), strict=True):
        label = labels[parent] if labels else NOISE
        if label == NOISE and is_candidate:
            label, count = count, count + 1
        labels.append(label)
    return np.array(labels, np.int32)
