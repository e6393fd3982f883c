"""The two operations of UMAP that each backend has in its own `umap.py`. Both work in float32."""

from typing import NamedTuple, Protocol

from distgpu.backend.protocol import Array

OCTAVES, HALVINGS = 24.0, 24
"""A bandwidth is sought from 2^-OCTAVES to 2^OCTAVES, in so many halvings of that range."""
LONGEST_MOVE = 4.0
"""Along one axis, for one pair and a learning rate of 1."""
SOFTENING, TOUCHING = 1e-3, 1e-30
"""Added to a squared distance, for a push and for a pull."""
HIGHEST_POWER = 1e30
"""The cap on a d^2b, which a steep curve would take past float32."""
GOLDEN = 0x9E3779B9
"""Adding it each epoch spreads a row's 32-bit phases evenly."""
MULTIPLIER, INCREMENT = 747796405, 1013904223
"""Of a 32-bit congruential generator, whose high bits choose the rows that push."""


class Pulls(NamedTuple):
    """Each row's links, one or more. In an epoch it draws `draws` of them, by their weights."""

    offsets: Array
    """int64. A row's links lie between two of them."""
    columns: Array
    """int32: the row at each link's other end."""
    marks: Array
    """The running sum of a row's weights, scaled to end at `draws`."""
    paces: Array
    """Each row's share of the learning rate."""
    keys: Array
    """uint32: each row's random number."""
    draws: int


class Forces(NamedTuple):
    """Two rows at a distance d are alike by 1 / (1 + a d^2b)."""

    a: float
    b: float
    pull: float
    push: float
    rate: float
    """The learning rate, for each epoch that is left."""


class Operations(Protocol):
    def bandwidths(self, gaps: Array) -> Array:
        """For each row, the s for which exp(-gap / s) sums to log2(width), without its first."""

    def epoch(
        self, places: Array, others: Array, pulls: Pulls, forces: Array, pushes: int, left: int
    ) -> Array:
        """New places, after each row has moved by itself among others that stand still.

        A row takes the links whose marks are next above 0, 1, 2 ... plus its phase. Each pulls it,
        and then `pushes` random others push it. `forces` has the fields of `Forces`. `left` counts
        the epochs that are left, this one included.
        """
