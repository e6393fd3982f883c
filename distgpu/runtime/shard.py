"""A run of rows, resident on one device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, NonFiniteError, Rows
from distgpu.backend.select import get_backend
from distgpu.runtime.inputs import Origin, load

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """How a job's rows are to be seen, on every worker."""

    backend: str
    metric: Metric
    precision: Precision


@dataclass
class Shard:
    job: Job
    origin: Origin
    rows: Rows
    weights: Array | None
    scratch: dict[str, Any] = field(default_factory=dict)
    """What only saves time. It may vanish between tasks, and no result may depend on it."""

    @property
    def backend(self) -> Backend:
        return get_backend(self.job.backend)

    @property
    def start(self) -> int:
        return self.origin.first_row

    def __len__(self) -> int:
        return len(self.rows.values)

    def __sizeof__(self) -> int:
        """Dask moves tasks to their largest input, so it must know this one's true size."""
        return sum(a.nbytes for a in (self.rows.values, self.weights) if a is not None)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Makes dask-cuda count a GPU shard as device memory."""
        return self.rows.values.__cuda_array_interface__

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, scratch={}))

    def prepare(self, centres: Array) -> Rows:
        """Other vectors, seen as this shard's rows are."""
        return self.backend.prepare(centres, self.job.metric, self.job.precision)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(shard, *args)`, and name the row if it meets NaN or infinity."""
        try:
            return function(self, *args)
        except NonFiniteError:
            self.origin.require_finite(self.backend, self.rows.values)
            raise


def load_shard(
    job: Job, origin: Origin, data: Any, weights_origin: Origin | None = None, weights: Any = None
) -> Shard:
    backend = get_backend(job.backend)
    values = load(data, backend)
    try:
        rows = backend.prepare(values, job.metric, job.precision)
    except NonFiniteError:
        origin.require_finite(backend, values)
        raise
    if weights_origin is not None:
        weights = load(weights, backend)
        weights = weights if weights.itemsize >= 4 else weights.astype(np.float32)
        weights_origin.require_finite(backend, weights)
        if weights.min() < 0:
            weights_origin.refuse(int((weights < 0).argmax()), "a negative value")
    return Shard(job, origin, rows, weights)
