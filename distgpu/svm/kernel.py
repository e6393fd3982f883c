"""Which Gram kernel a model has, and the gamma that suits its rows."""

from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import INNER_PRODUCT, SQEUCLIDEAN, Finish, Metric
from distgpu.distances.choices import gram_kernel_for
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table


class Kernel(NamedTuple):
    name: str
    gamma: float | str
    degree: int
    coef0: float

    def entry(self, real: np.dtype) -> tuple[Metric, Finish | None]:
        """What the backend takes for it. A gamma that is still a word counts as 1."""
        gamma = None if isinstance(self.gamma, str) else self.gamma
        distance, finish = gram_kernel_for(self.name, 1, gamma, self.degree, self.coef0, real)
        assert isinstance(distance.measure, Metric)
        return distance.measure, finish

    def settled(self, table: Table, shelf: Shelf) -> "Kernel":
        """Together, with a number for gamma."""
        if not isinstance(self.gamma, str):
            return self._replace(gamma=float(self.gamma))
        is_scaled = self.gamma == "scale" and self.name != "linear"
        variance = _variance(table, shelf) if is_scaled else 1.0
        if not np.isfinite(variance):
            raise ValueError("The variance of X overflows. Scale X, or pass float64 rows.")
        return self._replace(gamma=1 / (table.width * variance) if variance else 1.0)


def _variance(table: Table, shelf: Shelf) -> float:
    """Of all the values, from a reference sum for each row, which no cut of the rows changes."""
    backend, precision = table.backend, table.precision

    def row_sums(own: range, metric: Metric, constant: float) -> np.ndarray:
        vector = backend.xp.full((1, table.width), constant, precision.dtype)
        rows, centre = (backend.prepare(x, metric, precision) for x in (shelf.read(own), vector))
        return to_host(backend.matrix(rows, centre, metric))

    def mean(metric: Metric, constant: float) -> float:
        batches = table.shelves.batches(2 * (table.width + 8) * precision.dtype.itemsize)
        sums = table.peers.fold(
            lambda: [row_sums(own, metric, constant) for own in batches if own], add
        )
        return float(np.concatenate(sums).mean(dtype=float)) / table.width

    return mean(SQEUCLIDEAN, mean(INNER_PRODUCT, 1.0))
