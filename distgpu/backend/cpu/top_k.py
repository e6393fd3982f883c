"""Exact k nearest: screen all pairs, and measure those that may reach a row's k-th best."""

import numpy as np

from distgpu.backend.cpu.device import compiled, side_by_side, thread_count
from distgpu.backend.cpu.reference import reference
from distgpu.backend.cpu.screen import Frame, Screen, at_most
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import PAIR_BYTES, Neighbours

BLOCK_ROWS = 512
TILE_COPIES = 3
"""A tile of the others is widened, scaled, and placed in a screen's frame."""
CROWD = 1024
"""So many more candidates than neighbours make a row crowded."""


@compiled
def _replace_lowest(heap: np.ndarray, value: float) -> None:
    place, child = 0, 1
    while child < len(heap):
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = value


@compiled
def _kth_lower_bounds(
    scores: np.ndarray, spreads: np.ndarray, reach: np.ndarray, doubt: np.ndarray, k: int
) -> np.ndarray:
    """`Screen.least` of each score, of which a heap keeps a row's k highest."""
    bounds, heap = np.empty(len(scores)), np.empty(k)
    for row in range(len(scores)):
        heap[:] = -np.inf
        own, lowest = scores[row], heap[0]
        for other in range(len(own)):
            if own[other] > lowest:
                bound = own[other] - spreads[row] * reach[other] - doubt[other]
                if bound > lowest:
                    _replace_lowest(heap, bound)
                    lowest = heap[0]
        bounds[row] = lowest
    return bounds


def _best_pairs(k: int, rows: np.ndarray, ids: np.ndarray, costs: np.ndarray) -> Neighbours:
    """From pairs in order, k or more for each row. NaN, from an overflow, counts as infinity."""
    order = np.lexsort((np.fmin(costs, np.inf, out=costs), rows))
    kept = order[np.flatnonzero(np.diff(rows, prepend=-1))[:, None] + np.arange(k)]
    return Neighbours(costs[kept], ids[kept])


def tile_length(width: int, precision: Precision, room: int) -> int:
    """Half of the room is for a tile, and half for searching it."""
    return max(1, room // 2 // (TILE_COPIES * width * precision.dtype.itemsize + 2 * PAIR_BYTES))


def top_k(
    rows: Rows,
    others: Rows,
    k: int,
    metric: Metric,
    room: int,
    gives_up: bool,
    limits: np.ndarray | None = None,
) -> tuple[Neighbours, np.ndarray]:
    row_frame = Frame.around(rows, centred=False) if metric.product else None
    screen, length = Screen(others, metric, Frame.around(others), row_frame), len(others.values)
    # Half of a thread's room is for its scores and their marks, and half for the marked pairs.
    half = room // 2 // thread_count() // 2
    step = max(1, min(BLOCK_ROWS, half // (5 * length + 4 * rows.values.shape[1])))

    def search(start: int, stop: int) -> tuple[Neighbours, np.ndarray]:
        ids = np.arange(start, stop)
        placed, squares = screen.place(rows, ids)
        met = length if limits is None else limits[start:stop].max()
        scores = placed @ screen.placed[:met].T
        if limits is not None:
            for own, limit in zip(scores, limits[start:stop], strict=True):
                own[limit:] = np.nan  # which reaches no threshold
        threshold = _kth_lower_bounds(scores, screen.spread(squares), screen.reach, screen.doubt, k)
        if not metric.product:
            threshold -= rows.precision.error * at_most(threshold, squares) ** 2
        with np.errstate(over="ignore"):
            marks = scores >= np.nextafter(threshold.astype(np.float32), -np.inf)[:, None]
        if rows.units is not None:
            marks[rows.units[ids, 1] == 0] = np.arange(met) < k  # it is as far from all
        counts = np.array(list(map(np.count_nonzero, marks)))  # far quicker than along an axis
        crowded = gives_up & (counts > 2 * k + CROWD)
        marks[crowded] = np.arange(met) < k
        fits = np.where(crowded, k, counts).sum() * PAIR_BYTES <= half
        batch, parts = len(ids) if fits else max(1, half // (length * PAIR_BYTES)), []
        for first in range(0, len(ids), batch):
            i, j = np.divmod(np.flatnonzero(marks[first : first + batch]), met)
            distances = reference(rows, others, i + (start + first), j, metric)
            parts.append(_best_pairs(k, i, j, -distances if metric.product else distances))
        return Neighbours.stacked(np, parts), ids[crowded]

    count = len(rows.values)
    ranges = [(start, min(start + step, count)) for start in range(0, count, step)]
    found, left = zip(*side_by_side(search, ranges), strict=True)
    return Neighbours.stacked(np, list(found)), np.concatenate(left)
