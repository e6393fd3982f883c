"""Choose a row's links from its candidates."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing, cost_span, pair_cost
from distgpu.backend.cpu.device import blocks, borrowing, compiled, side_by_side
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import Neighbours


@borrowing
def _prune(kept: Neighbours, candidates: Neighbours, pairing: Pairing) -> None:
    for row in range(len(kept.ids)):
        count = 0
        for cost, candidate in zip(candidates.costs[row], candidates.ids[row]):  # noqa: B905
            if candidate < 0 or count == kept.ids.shape[1]:
                break
            for place in range(count):
                low, high = cost_span(pairing, candidate, kept.ids[row, place])
                if low < cost <= high:
                    high = pair_cost(pairing, candidate, kept.ids[row, place])
                if high < cost:
                    break
            else:
                kept.costs[row, count], kept.ids[row, count] = cost, candidate
                count += 1


def prune(rows: Rows, candidates: Neighbours, most: int, metric: Metric) -> Neighbours:
    count, length = candidates.ids.shape
    kept = Neighbours.empty(np, count, most, rows.precision.dtype)
    kept.costs[...], kept.ids[...] = np.inf, -1

    def some(start: int, stop: int) -> None:
        own = slice(start, stop)
        _prune(kept.take(own), candidates.take(own), Pairing.of(rows, rows, metric))

    side_by_side(some, blocks(count, length * rows.values.shape[1]))
    return kept


@compiled
def _list_distinct(out: np.ndarray, ids: np.ndarray) -> None:
    for row in range(len(ids)):
        count = 0
        for other in ids[row]:
            is_known = other < 0
            for place in range(count):
                is_known |= out[row, place] == other
            if not is_known and count < out.shape[1]:
                out[row, count] = other
                count += 1


def first_distinct(ids: np.ndarray, most: int) -> np.ndarray:
    out = np.full((len(ids), most), -1, np.int32)
    side_by_side(
        lambda start, stop: _list_distinct(out[start:stop], ids[start:stop]), blocks(*ids.shape)
    )
    return out
