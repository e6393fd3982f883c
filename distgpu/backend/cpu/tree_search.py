"""Exact k nearest among narrow rows: a k-d tree proposes a few more, and the reference decides."""

import numpy as np

from distgpu.backend.cpu.device import side_by_side, thread_count
from distgpu.backend.cpu.finite import require_finite
from distgpu.backend.cpu.least import best_first
from distgpu.backend.cpu.reference import reference
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import PAIR_BYTES, Neighbours

LEAST_QUERIES, LEAST_OTHERS = 1024, 1024
"""A tree pays with so many queries, and so many others doubled for each column, even on noise."""
MOST_REMOTE = 1 / 8
"""A query far off the others' line or surface opens most leaves, which a screen beats."""
TIES = 32
"""A query whose k-th ties with the next asks again, for twice as many and so many more."""
BLOCK_PAIRS = 1 << 15
SAFE = 1e140
"""The tree's float64 squares neither overflow below this, nor lose digits above its inverse."""


def pays(rows: Rows, others: Rows, k: int, metric: Metric) -> bool:
    (count, width), length = rows.values.shape, len(others.values)
    if metric.product or count < LEAST_QUERIES or length < max(LEAST_OTHERS << width, 2 * k + TIES):
        return False
    require_finite(rows, others)
    is_plain = all(
        (side.units is None or side.units[:, 1].all())
        and 1 / SAFE < float(abs(side.values).max()) < SAFE
        for side in (rows, others)
    )
    return is_plain and _remote_share(rows, others) <= MOST_REMOTE


def _remote_share(rows: Rows, others: Rows) -> float:
    """Of a sample of the queries, those that have 1 in 64 of the others about as near as any."""
    from scipy.spatial.distance import cdist

    draw = np.random.default_rng(0).integers
    queries, some = (
        side.values[draw(len(side.values), size=size)]
        for side, size in ((rows, 32), (others, 1024))
    )
    distances = np.sort(cdist(queries, some))
    return (distances[:, len(some) // 64] < 1.1 * distances[:, 0]).mean()


def top_k(
    rows: Rows, others: Rows, k: int, metric: Metric, room: int
) -> tuple[Neighbours, np.ndarray]:
    """With the rows that it leaves, because too many others tie with their k-th."""
    from scipy.spatial import KDTree

    precision, count = rows.precision, len(rows.values)
    tree = KDTree(others.values, balanced_tree=False)
    found = Neighbours.empty(np, count, k, precision.dtype)

    def unproven(ids: np.ndarray, asked: int) -> np.ndarray:
        distances, near = tree.query(rows.values[ids], asked)
        near.sort()
        costs = reference(rows, others, ids.repeat(asked), near.ravel(), metric).reshape(near.shape)
        found.put(ids, best_first(Neighbours(costs, near), k))
        return ids[~(found.costs[ids, -1] < _least_cost(distances[:, -1], metric, precision))]

    def ask(ids: np.ndarray, asked: int) -> np.ndarray:
        step = max(1, min(BLOCK_PAIRS, room // 2 // thread_count() // PAIR_BYTES) // asked)
        ranges = [(start, start + step) for start in range(0, len(ids), step)]
        return np.concatenate(side_by_side(lambda *own: unproven(ids[slice(*own)], asked), ranges))

    left = ask(np.arange(count), k + 1)
    return found, ask(left, 2 * k + TIES) if len(left) else left


def _least_cost(distances: np.ndarray, metric: Metric, precision: Precision) -> np.ndarray:
    """What the reference cannot go under for a pair that the tree puts at least so far apart."""
    least = np.where(distances > 1 / SAFE, distances * (1 - precision.error), 0)
    with np.errstate(over="ignore", under="ignore"):
        costs = least if metric.root else least * metric.factor * least
        return np.nextafter(costs.astype(precision.dtype), 0)
