"""The operations of a t-SNE layout. Positions have a row for each point, and a column an axis.

The similarity of two points is Student's t, as in scikit-learn: `(1 + d**2 / v) ** -((v + 1) / 2)`.
"""

from types import ModuleType
from typing import NamedTuple, Protocol

from distgpu.backend.protocol import Array, Csr

STENCIL = 4
"""On each axis, a cubic B-spline shares a point among so many nodes of a mesh."""
GAIN_RISE, GAIN_FALL, LEAST_GAIN = 0.2, 0.8, 0.01


def degrees_of_freedom(n_axes: int) -> int:
    return max(n_axes - 1, 1)


class Cells(NamedTuple):
    """A tree of groups of points, each followed by those inside it."""

    centres: Array
    masses: Array
    reaches: Array
    """From this squared distance on, a cell stands for its points. A leaf's is 0."""
    skips: Array
    """As int32, the next cell that is not inside this one."""


class Mesh(NamedTuple):
    """A periodic grid with `side` nodes on each axis."""

    low: float
    """No coordinate is lower. A point that lies here is shared among the first nodes."""
    spacing: float
    side: int


class Motion(NamedTuple):
    positions: Array
    velocities: Array
    gains: Array


class Pace(NamedTuple):
    exaggeration: float
    momentum: float
    learning_rate: float


class Operations(Protocol):
    def fft(self) -> ModuleType:
        """With SciPy's `rfftn` and `irfftn`."""

    def ends(self, positions: Array) -> tuple[float, float]:
        """The lowest and the highest coordinate. If any is NaN, one of these is not finite."""

    def attract(self, affinities: Csr, positions: Array, costs: Array | None = None) -> Array:
        """Each point's offsets from its neighbours, times affinity and similarity, summed.

        `costs` takes each point's sum of `affinity * log(affinity / similarity)`.
        """

    def repel(self, cells: Cells, leaves: Array) -> Array:
        """The repulsion on one point of each of these int32 leaves, in a column for each.

        A row for each axis sums its offsets from the others times their squared similarities. A
        last row sums the similarities.
        """

    def spread(self, positions: Array, mesh: Mesh) -> Array:
        """How much of the points each node has."""

    def interpolate(self, fields: Array, positions: Array, mesh: Mesh) -> Array:
        """Each field's value at each point. There is one field more than there are axes."""

    def move(self, motion: Motion, attraction: Array, repulsion: Array, pace: Pace) -> Array:
        """Take one step in place, and return the gradient times the gains."""
