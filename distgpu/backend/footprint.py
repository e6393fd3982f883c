"""What a backend's operations need of its device's memory, for the memory plan."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision


class Searching(NamedTuple):
    """Rows of some width and stored type, each compared with so many centres."""

    width: int
    dtype: np.dtype
    metric: Metric
    precision: Precision
    centres: int
    method: str = "auto"
    """One of `nearest`'s, "matrix" for `pairwise` and `sum_terms`, "neighbours" for a search
    beside its room, or "within room" if the caller counts everything."""


class Workspace(NamedTuple):
    """Scratch that grows with a block's rows until the operation cuts them into batches."""

    a_row: int
    most: int


class Footprint(NamedTuple):
    """Upper bounds in bytes, for any values. None counts the stored rows or the centres."""

    prepared: int
    """For each row, what `prepare` adds."""
    tracked: int
    """For each row, what a tracker keeps."""
    passing: int
    """For each row of a block, the most that any operation holds while it runs."""
    fixed: int
    workspaces: tuple[Workspace, ...]

    def working(self, rows: int) -> int:
        scratch = sum(min(rows * a_row, most) for a_row, most in self.workspaces)
        return self.fixed + rows * self.passing + scratch
