"""An estimate of the clusters' means, on which the workers agree in a byte for each value.

It decides how much searching is left for the exact means, and never what that finds.
"""

from typing import NamedTuple

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.runtime.table import Table


class Bytes(NamedTuple):
    """Vectors in int8, each with a unit of its own."""

    steps: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, backend: Backend, vectors: Array) -> "Bytes":
        """It overwrites `vectors`."""
        units = abs(vectors).max(axis=1, keepdims=True) / 127
        vectors /= backend.xp.where(units > 0, units, 1)
        steps = backend.xp.rint(vectors, out=vectors).astype(np.int8)
        backend.settle()
        return cls(backend.download(steps), backend.download(units))


def estimate_means(table: Table, centres: Array, means: Array, masses: np.ndarray) -> Array | None:
    """Each worker pulls a centre towards its own `means`, by its share of the cluster.

    There is none if a cluster is empty, since that is refilled from the rows' present distances.
    """
    backend, peers = table.backend, table.peers
    with np.errstate(all="ignore"):
        means -= centres
        steps, units = Bytes.of(backend, means)
        parts = peers.exchange(
            [(steps[to], units[to], masses[to]) for to in peers.ranges(len(means))]
        )
        whole = np.sum([mass for _, _, mass in parts], axis=0)
        pulls = [Bytes(steps, units * (mass / whole)[:, None]) for steps, units, mass in parts]
        shifts = joined(table, pulls).reshape(peers.size, len(whole), table.width).sum(axis=0)
        shift = Bytes.of(backend, shifts)
        shift.units[whole <= 0] = np.nan
        estimate = joined(table, peers.share(shift))
        estimate += centres
    return estimate if backend.xp.isfinite(estimate).all() else None


def joined(table: Table, parts: list[Bytes]) -> Array:
    """The vectors of all these parts, end to end on the device."""
    backend, units = table.backend, np.concatenate([part.units for part in parts])
    steps = backend.xp.empty((len(units), table.width), np.int8)
    backend.settle()
    table.join([part.steps for part in parts], steps)
    return steps * backend.asarray(units.astype(table.precision.dtype))
