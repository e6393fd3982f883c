"""The lowest entries of each row of a matrix."""

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.selection import Neighbours


@compiled
def _columns_within(costs: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Where each row's `lowest` costs are. Of those that equal the last, the first are taken."""
    columns = np.empty(lowest.shape, np.int64)
    for row in range(len(costs)):
        bound, filled = lowest[row, -1], 0
        ties = np.count_nonzero(lowest[row] == bound)
        for column, cost in enumerate(costs[row]):
            if cost < bound or (cost == bound and ties):
                columns[row, filled] = column
                filled, ties = filled + 1, ties - (cost == bound)
    return columns


def best_first(found: Neighbours, k: int) -> Neighbours:
    """The k best of each row, whose ids are in rising order."""
    order = found.costs.argsort(kind="stable")[:, :k]
    order += np.arange(len(order))[:, None] * found.costs.shape[1]
    return Neighbours(found.costs.take(order), found.ids.take(order))


def least(costs: np.ndarray, k: int) -> Neighbours:
    def choose(start: int, stop: int) -> Neighbours:
        own = np.fmin(costs[start:stop], np.inf, out=costs[start:stop])
        ids = _columns_within(own, np.partition(own, k - 1)[:, :k])
        return best_first(Neighbours(np.take_along_axis(own, ids, 1), ids), k)

    return Neighbours.stacked(np, side_by_side(choose, blocks(*costs.shape)))
