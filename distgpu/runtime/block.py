"""A run of rows, on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.runtime.inputs import Origin
from distgpu.runtime.job import Job

T = TypeVar("T")


@dataclass
class Block:
    backend: Backend
    metric: Metric
    origin: Origin
    values: Array
    """As they are stored."""
    rows: Rows
    weights: Array | None
    scratch: dict[str, Any] | None
    """What only saves time. None for a streamed block, whose memory the next one takes."""

    @classmethod
    def of(
        cls,
        job: Job,
        backend: Backend,
        origin: Origin,
        values: Array,
        weights: Array | None = None,
        scratch: dict[str, Any] | None = None,
    ) -> "Block":
        with origin.naming(backend, values):
            rows = backend.prepare(values, job.metric, job.precision)
        return cls(backend, job.metric, origin, values, rows, weights, scratch)

    @property
    def start(self) -> int:
        return self.origin.first_row

    def __len__(self) -> int:
        return len(self.rows.values)

    def part(self, own: range) -> "Block":
        """A view of some of its rows, without their weights."""
        rows = self.rows if len(own) == len(self) else self.rows.take(slice(own.start, own.stop))
        origin = self.origin._replace(first_row=self.start + own.start)
        values = self.values[own.start : own.stop]
        return Block(self.backend, self.metric, origin, values, rows, None, None)

    def finite_values(self) -> Array:
        """`values`, or an error that names the first row with NaN or infinity."""
        self.origin.require_finite(self.backend, self.values)
        return self.values

    def prepare(self, centres: Array) -> Rows:
        """Other vectors, seen as this block's rows are."""
        return self.backend.prepare(centres, self.metric, self.rows.precision)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(block, *args)`, and name the row if it meets NaN or infinity."""
        with self.origin.naming(self.backend, self.rows.values):
            return function(self, *args)
