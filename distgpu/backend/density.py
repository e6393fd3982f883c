"""The block operations of HDBSCAN. The CPU's are the readable definitions."""

from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from distgpu.backend.protocol import Array

NESTED = -1
"""In place of the level at which two clusters part, if one holds the other."""
LEAST_GAP = 1e-8
"""How near to 0 or 1 a share is taken to come, where it would divide by the gap."""


class Edges(NamedTuple):
    """The same number from each row: their other ends as int32, and weights of +0 or more.

    An edge's number is its flat position.
    """

    ends: Array
    weights: Array


class Exits(NamedTuple):
    """For each row, the last cluster that it is in, and the distance below which it is not."""

    clusters: Array
    levels: Array


class Partings(NamedTuple):
    """The level at which each cluster of the tree parts from each chosen one."""

    levels: Array
    places: Array
    """Each cluster's row of `levels`. Those under a chosen one share its row."""
    deaths: Array
    chosen_deaths: Array
    """The levels at which the tree's clusters end, and those of the chosen ones."""


class Operations(Protocol):
    def lightest_edges(self, edges: Edges, components: Array, count: int) -> Array:
        """For each of `count` components, the lowest-numbered of the lightest edges that leave it.

        An edge counts from both of its ends. Where none leaves, the number is past the last one.
        """

    def least_in_runs(self, values: Array, offsets: Array) -> Array:
        """Each row's least value between each offset and the next. No run of columns is empty."""

    def memberships(
        self, partings: Partings, exits: Exits, distances: Array, are_new: bool
    ) -> Array:
        """Each row's share in each chosen cluster, from its distance to their nearest exemplars.

        It grows with how near the row is, and with how late it parts from the cluster. The formulas
        are the hdbscan package's, which has one for fitted rows and another for new ones.
        """


def share(xp: ModuleType, near: Array, far: Array) -> Array:
    """`near / far`, but at most 1, which it also is if both are 0 or infinite."""
    with np.errstate(all="ignore"):
        return xp.where(near < far, near / far, 1)
