"""The block operations of HDBSCAN. The CPU's are the readable definitions."""

from typing import NamedTuple, Protocol

from distgpu.backend.protocol import Array


class Edges(NamedTuple):
    """The same number from each row: their other ends as int32, and weights of +0 or more.

    An edge's number is its flat position.
    """

    ends: Array
    weights: Array


class Operations(Protocol):
    def lightest_edges(self, edges: Edges, components: Array, count: int) -> Array:
        """For each of `count` components, the lowest-numbered of the lightest edges that leave it.

        An edge counts from both of its ends. Where none leaves, the number is past the last one.
        """

    def least_in_runs(self, values: Array, offsets: Array) -> Array:
        """Each row's least value between each offset and the next. No run of columns is empty."""
