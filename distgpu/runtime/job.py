"""What a job asks of the runtime."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision, power_of_two
from distgpu.runtime.inputs import Home, Input


class Tier(Enum):
    """Where a worker keeps its shelves."""

    DEVICE = auto()
    HOST = auto()
    DISK = auto()


class Shelving(NamedTuple):
    """For an algorithm that reads any row at any time, and keeps arrays with a part for each."""

    row_bytes: int
    """What it keeps for each row, beside the row itself."""
    changes_rows: bool
    """Whether it keeps the rows in another form, of their precision."""
    least_bytes: int
    ample_bytes: int
    """The least scratch memory that it can work in, and the most that it has a use for."""
    sent_bytes: int = 0
    """About what passes between workers for each row, if there are several."""
    keeps_rows: bool = True
    """Whether the rows go on shelves. If not, only what it computes while reading them does."""
    stays: bool = False
    """Whether all that it keeps must be on the device. Then only more workers make room."""
    row_step: int = 1
    """Each worker's rows start at a multiple of this power of two."""

    def on_one_device(self, n_rows: int) -> "Shelving":
        """With all the rows on one worker, and all that it keeps on that worker's device."""
        return self._replace(stays=True, row_step=power_of_two(n_rows))


class Work(NamedTuple):
    """A job's size, as its algorithm states it: each row meets so many vectors, so many times."""

    vectors: int
    results: tuple[np.dtype, ...]
    """The type of each result for one row. A row of a matrix is a subarray type."""
    model_bytes: int
    """The most that the algorithm holds on a device, beside its blocks."""
    rounds: int = 1
    method: str = "auto"
    shared_bytes: int = 0
    """What it holds only if there are several workers, once on a device and once on its host."""
    sample_rows: int = 0
    """How many rows it gathers on one device to search them, before there is a model."""
    sample_bytes: int = 0
    """What it holds beside those."""
    row_copies: int = 0
    """How many copies of a block's rows it makes while it works on them."""
    cause: str = ""
    """A sentence for a refusal, if the model is larger than its shape suggests."""
    needs_results: bool = False
    """Whether per-row results must be kept even for lazy rows."""
    host_bytes: int = 0
    """What it holds on its host alone, such as the buffers that read another input."""
    shelving: Shelving | None = None
    further_vectors: int = 0
    """For a matrix computed in runs of `vectors` columns, the columns after the first run."""

    @property
    def result_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.results)


class Job(NamedTuple):
    rows: Input
    metric: Metric
    precision: Precision
    work: Work
    weights: Input | None = None
    companions: tuple[Input, ...] = ()
    """Arrays with a part for each row, such as ids. An algorithm reads them when it wants to."""

    @property
    def is_lazy(self) -> bool:
        """Whether anything is read from where it could change."""
        return any(source and source.home is Home.LAZY for source in (self.rows, self.weights))

    def part(self, own: range) -> "Job":
        """The same job over a run of its rows."""
        return self.with_inputs(lambda source: source.part(own))

    def with_inputs(self, change: Callable[[Input], Input]) -> "Job":
        return self._replace(
            rows=change(self.rows),
            weights=self.weights and change(self.weights),
            companions=tuple(map(change, self.companions)),
        )


class DamagedError(Exception):
    """A stored snapshot cannot be read back. The job starts again."""


class OutgrownError(Exception):
    """The data calls for a larger model than its shape did. The job is planned again."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.work = work
