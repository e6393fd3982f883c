"""The operations of the SVM solver, which each backend has as its `svm` module.

A *line* is one row's Gram entries with all the rows. A *long* sum has a first axis of two: the
sum as its type rounds it, and what that left over. It has twice the digits, with no wider type.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from distgpu.backend.metrics import Finish, Metric
from distgpu.backend.protocol import Array, Csr, Rows

FLAT_ULPS = 4
"""A curvature under so many roundings of its two diagonal entries counts as that much."""


class Gram(Protocol):
    """Some rows' Gram matrix, of which nothing is computed until it is asked for."""

    def lines(self, ids: Array) -> Array:
        """As accurate as `Backend.pairwise`. A line's bits do not depend on the other ids."""


class WorkingSet(NamedTuple):
    ids: Array
    slots: Array
    """Which of the given lines are theirs, as int32."""
    room: Array
    """Two rows: the least and the greatest change that each one's coefficient allows."""


class Operations(Protocol):
    WORKING_ROWS: int
    """The size of a working set that suits this device."""
    Gram: Callable[[Rows, Metric, Finish | None, int], Gram]
    """Takes finite rows, and the most lines that will be asked for at once."""

    def descend(
        self,
        members: WorkingSet,
        lines: Array,
        errors: Array,
        barred: Array,
        tolerance: float,
        most_steps: int,
    ) -> tuple[Array, Array]:
        """SMO on a working set: each member's change, and an array with the number of steps.

        A step raises the member with the lowest error, and lowers by as much the one with which
        that gains most. It stops once no such two have errors more than `tolerance` apart.
        `barred` has a row for rising and one for falling. Each member's entries are set to
        infinity where it can go no further, and otherwise to 0.
        """

    def add_lines(self, sums: Array | None, shifts: Array, matrix: Csr, lines: Array) -> Array:
        """`sums + shifts[:, None] + matrix @ lines`, as new long sums. None stands for zeros.

        Each column is summed by itself, in the order of the entries.
        """
