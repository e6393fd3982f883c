"""Which Gram kernel a model has, and the gamma that suits its rows."""

from collections.abc import Callable
from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import INNER_PRODUCT, SQEUCLIDEAN, Finish, Metric
from distgpu.backend.precision import FLOAT32
from distgpu.distances.choices import FLOAT32_SIZES, gram_kernel_for
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table

FLOAT64_SIZES = float(np.finfo(float).tiny), float(np.finfo(float).max)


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

    def with_gamma(self, table: Table, shelf: Shelf) -> "Kernel":
        """With a number in place of "scale" or "auto". All the workers call it together."""
        if not isinstance(self.gamma, str):
            return self._replace(gamma=float(self.gamma))
        is_scaled = self.gamma == "scale" and self.name != "linear"
        return self._replace(gamma=_scaled_gamma(table, shelf) if is_scaled else 1 / table.width)


def _scaled_gamma(table: Table, shelf: Shelf) -> float:
    """The variance comes from a reference sum for each row, which no cut of the rows changes."""
    backend, precision = table.backend, table.precision

    def row_sums(own: range, metric: Metric, constant: float) -> np.ndarray:
        vector = backend.xp.full((1, table.width), constant, precision.dtype)
        rows, centre = (backend.prepare(x, metric, precision) for x in (shelf.read(own), vector))
        return to_host(backend.matrix(rows, centre, metric))

    def ends(own: range) -> np.ndarray:
        values = backend.prepare(shelf.read(own), INNER_PRODUCT, precision).dense()
        return np.array([float(values.min()), float(values.max())])

    def gathered(of_batch: Callable[[range], np.ndarray]) -> np.ndarray:
        batches = table.shelves.batches(2 * (table.width + 8) * precision.dtype.itemsize)
        found = table.peers.fold(lambda: [of_batch(own) for own in batches if own], add)
        return np.concatenate(found)

    def mean(metric: Metric, constant: float) -> float:
        sums = gathered(lambda own: row_sums(own, metric, constant))
        return float(sums.mean(dtype=float)) / table.width

    spread = table.width * mean(SQEUCLIDEAN, mean(INNER_PRODUCT, 1.0))
    least, most = FLOAT32_SIZES if precision == FLOAT32 else FLOAT64_SIZES
    if spread and least <= 1 / spread <= most:
        return 1 / spread
    if len(np.unique(gathered(ends))) == 1:  # a variance of 0 may also be an underflow
        return 1.0
    raise ValueError(
        f"The variance of X is too {'small' if spread < 1 else 'large'} for gamma='scale' in "
        f"{precision.dtype}. Scale X."
    )
