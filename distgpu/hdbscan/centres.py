"""A row that stands for each cluster, in which its members count by their probabilities."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.precision import precision_for
from distgpu.distances.pairwise import pairwise_distances
from distgpu.runtime.inputs import Input
from distgpu.runtime.shelves import runs

CENTRES = "centroid", "medoid", "both"
RUN_VALUES = 1 << 24
"""Of the members, or of their distances, so many are on the host at a time."""


def centroids(rows: Input, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = _empty(rows, labels)
    for label, members in _clusters(labels):
        total = np.zeros(rows.shape[1])
        for run in runs(range(len(members)), max(1, RUN_VALUES // rows.shape[1])):
            own = members[run.start : run.stop]
            total += (to_host(_taken(rows, own)).astype(float) * weights[own, None]).sum(axis=0)
        out[label] = total / weights[members].sum(dtype=float)
    return out


def medoids(
    rows: Input, labels: np.ndarray, weights: np.ndarray, metric: str, p: float
) -> np.ndarray:
    """The members with the least weighted sum of distances. It holds one cluster at a time."""
    out = _empty(rows, labels)
    for label, members in _clusters(labels):
        values, sums = _taken(rows, members), []
        for run in runs(range(len(members)), max(1, RUN_VALUES // len(members))):
            distances = pairwise_distances(values[run.start : run.stop], values, metric, p)
            sums.append((to_host(distances) * weights[members]).sum(axis=1, dtype=float))
        out[label] = to_host(values[int(np.concatenate(sums).argmin())])
    return out


def _empty(rows: Input, labels: np.ndarray) -> np.ndarray:
    return np.empty((labels.max() + 1, rows.shape[1]), precision_for(rows.dtype).dtype)


def _clusters(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order, ends = np.argsort(labels, kind="stable"), np.bincount(labels + 1).cumsum()
    return enumerate(order[start:stop] for start, stop in pairwise(ends))


def _taken(rows: Input, ids: np.ndarray) -> np.ndarray:
    return rows._replace(data=rows.data[ids]).in_memory()
