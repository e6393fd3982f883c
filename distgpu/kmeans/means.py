"""Turn every worker's totals into the clusters' means. Each worker finishes one range of them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.backend.select import get_backend
from distgpu.kmeans.estimate import estimate_means
from distgpu.kmeans.sums import Scales, Totals
from distgpu.runtime.table import Table

OVERLAPPED_BYTES = 16 << 20
"""Smaller sums travel in less time than an estimate costs."""


class Means:
    """Workers send only what has changed in their totals, which mostly fits in half the bytes."""

    def __init__(self, table: Table, scales: Scales, n_clusters: int) -> None:
        self._table, self._scales = table, scales
        self._ranges = table.peers.ranges(n_clusters)
        if table.peers.size > 1:
            own = self._ranges[table.peers.rank]
            self._sent = scales.no_totals(table.backend, n_clusters)
            self._own = scales.no_totals(get_backend("cpu"), own.stop - own.start)

    def of(
        self, totals: Totals, centres: Array, meanwhile: Callable[[Array], None] | None = None
    ) -> tuple[Array, np.ndarray]:
        """As `Scales.means`, over all the workers' totals.

        While large sums travel, `meanwhile` is called with an estimate of the means.
        """
        table, estimate = self._table, None
        if table.peers.size == 1:
            return self._scales.means(table.backend, totals, table.precision)
        if meanwhile and totals.sums.nbytes >= OVERLAPPED_BYTES:
            own = self._scales.means(table.backend, totals, table.precision)
            estimate = estimate_means(table, centres, *own)
            del own
        change, means = self.change(totals), table.backend.xp.empty(centres.shape, centres.dtype)
        table.backend.settle()
        if meanwhile is None or estimate is None:
            return means, self.exchange(change, means)
        with ThreadPoolExecutor(1) as courier:
            masses = courier.submit(self.exchange, change, means)
            meanwhile(estimate)
        return means, masses.result()

    def change(self, totals: Totals) -> Totals:
        """What these totals add to those that were last sent."""
        change, limits = totals - self._sent, np.iinfo(np.int32)
        self._sent += change
        if limits.min <= change.sums.min() and change.sums.max() <= limits.max:
            change.sums = change.sums.astype(np.int32)
        return change

    def exchange(self, change: Totals, means: Array) -> np.ndarray:
        """Fill `means`, and return the clusters' weights.

        This takes the device only for copies, so it never waits behind a kernel. The CPU divides
        to the same bits.
        """
        table, own = self._table, _arrays(self._own, slice(None))
        change = change.moved(table.backend.download)
        for part in table.peers.exchange([_arrays(change, to) for to in self._ranges]):
            for total, array in zip(own, part, strict=True):
                total += array
        finished = self._scales.means(get_backend("cpu"), self._own, table.precision)
        ranges, masses = zip(*table.peers.share(finished), strict=True)
        table.join(ranges, means)
        return np.concatenate(masses)


def _arrays(totals: Totals, clusters: slice) -> list[np.ndarray]:
    """Views limb by limb, which are contiguous and so are sent with no copy."""
    weights = () if totals.weights is None else totals.weights[:, clusters]
    return [*totals.sums[:, clusters], *weights, totals.sizes[clusters]]
