"""Turn every worker's totals into the clusters' means. Each worker finishes one range of them.

With a large model that takes a while. So the workers first agree on an estimate of the means, in a
byte a value, and search for that while the exact sums travel.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend
from distgpu.kmeans.sums import Scales, Totals
from distgpu.runtime.table import Table

OVERLAPPED_BYTES = 16 << 20
"""Smaller sums travel in less time than an estimate costs."""


def cluster_means(
    table: Table,
    totals: Totals,
    scales: Scales,
    centres: Array,
    meanwhile: Callable[[Array], None] | None = None,
) -> tuple[Array, np.ndarray]:
    """As `Scales.means`, over all the workers. `meanwhile` may be called with an estimate."""
    backend = table.backend
    if table.peers.size == 1:
        return scales.means(backend, totals, table.precision)
    is_large = totals.sums.nbytes >= OVERLAPPED_BYTES
    estimate = _estimate(table, totals, scales, centres) if meanwhile and is_large else None
    means = backend.xp.empty(centres.shape, centres.dtype)
    backend.settle()
    if meanwhile is None or estimate is None:
        return means, _exchange(table, totals, scales, means)
    with ThreadPoolExecutor(1) as courier:
        masses = courier.submit(_exchange, table, totals, scales, means)
        meanwhile(estimate)
    return means, masses.result()


def _exchange(table: Table, totals: Totals, scales: Scales, means: Array) -> np.ndarray:
    """Fill `means`, and return the clusters' weights.

    This takes the device only for copies, so it never waits behind a kernel. The CPU divides to
    the same bits.
    """
    peers, totals = table.peers, totals.moved(table.backend.download)
    parts = peers.exchange([_Range.of(totals, own) for own in peers.ranges(len(means))])
    sums, weights, sizes = zip(*parts, strict=True)
    own = Totals(_add_up(sums), _add_up(weights), np.sum(sizes, axis=0))
    del totals, parts, sums
    finished = peers.share(scales.means(get_backend("cpu"), own, table.precision))
    ranges, masses = zip(*finished, strict=True)
    _join(table.backend, ranges, means)
    return np.concatenate(masses)


def _join(backend: Backend, parts: Sequence[np.ndarray], out: Array) -> None:
    backend.upload(out, np.concatenate(parts, out=backend.host_buffer(out.shape, out.dtype)))


class _Range(NamedTuple):
    """Some clusters' totals, limb by limb, which are contiguous and so are sent with no copy."""

    sums: list[np.ndarray]
    weights: list[np.ndarray] | None
    sizes: np.ndarray

    @classmethod
    def of(cls, totals: Totals, own: slice) -> "_Range":
        weights = None if totals.weights is None else list(totals.weights[:, own])
        return cls(list(totals.sums[:, own]), weights, totals.sizes[own])


def _add_up(parts: tuple[Array, ...]) -> Array:
    if parts[0] is None:
        return None
    total = np.array(parts[0])
    for part in parts[1:]:
        for into, limb in zip(total, part, strict=True):
            into += limb
    return total


def _estimate(table: Table, totals: Totals, scales: Scales, centres: Array) -> Array | None:
    """Each worker pulls a centre towards its own mean, by its share of the cluster."""
    backend, peers = table.backend, table.peers
    pulls, masses = scales.means(backend, totals, table.precision)
    whole = peers.fold(lambda: masses, add)
    if not (whole > 0).all():
        return None  # an empty cluster is refilled from the rows' present distances
    with np.errstate(all="ignore"):
        pulls -= centres
        pulls *= backend.asarray((masses / whole).astype(pulls.dtype))[:, None]
        steps, units = _to_bytes(backend, pulls)
        parts = peers.exchange([(steps[own], units[own]) for own in peers.ranges(len(centres))])
        own = _from_bytes(backend, parts).reshape(peers.size, *parts[0][0].shape).sum(axis=0)
        estimate = _from_bytes(backend, peers.share(_to_bytes(backend, own)))
        estimate += centres
    return estimate if backend.xp.isfinite(estimate).all() else None


def _to_bytes(backend: Backend, vectors: Array) -> tuple[np.ndarray, np.ndarray]:
    """Each vector as a count of its own unit. This uses `vectors` up."""
    units = abs(vectors).max(axis=1, keepdims=True) / 127
    vectors /= backend.xp.where(units > 0, units, 1)
    steps = backend.xp.rint(vectors, out=vectors).astype(np.int8)
    backend.settle()
    return backend.download(steps), backend.download(units)


def _from_bytes(backend: Backend, parts: list[tuple[np.ndarray, np.ndarray]]) -> Array:
    units = backend.asarray(np.concatenate([units for _, units in parts]))
    steps = backend.xp.empty((len(units), parts[0][0].shape[1]), np.int8)
    backend.settle()
    _join(backend, [steps for steps, _ in parts], steps)
    return steps * units
