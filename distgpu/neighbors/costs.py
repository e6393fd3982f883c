"""What an exact graph and NN-descent cost, from times measured on an H100 and on one CPU core.

The data's shape alone decides between them, so that no cluster changes a result.
"""

from typing import NamedTuple

import numpy as np

from distgpu.backend.protocol import Backend

PADDING = 16
"""A pair costs as much as so many more columns would."""
USUAL_OVERLAP = 6
FIRST_SHARE = 0.25
"""Of all the pairs, about the most that a graph's first cells take, whatever they cover."""


class Rates(NamedTuple):
    """In seconds."""

    term: float
    """For one column of one pair of an exact search."""
    start: float
    """For the sample, the centres, and calls that are too small to fill a device."""
    column: float
    entry: float
    """For one row of a usual NN-descent: each of its columns, and each entry of its list."""

    def pair(self, width: int) -> float:
        return self.term * (width + PADDING)

    def descent(self, n_rows: int, width: int, length: int, cells: int) -> float:
        pairs = n_rows**2 * min(USUAL_OVERLAP**2 / max(cells, 1), FIRST_SHARE)
        return (
            self.start
            + pairs * self.pair(width)
            + n_rows * (self.column * width + self.entry * length)
        )


GPU, CPU = Rates(4.2e-15, 0.06, 3.5e-10, 6.5e-9), Rates(1e-11, 0.3, 4e-8, 1.8e-6)


def rates_of(backend: Backend) -> Rates:
    return CPU if backend.xp is np else GPU
