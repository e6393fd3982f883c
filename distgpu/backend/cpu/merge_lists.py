"""Insert offered neighbours into sorted lists."""

import numpy as np

from distgpu.backend.cpu.costs import Pairing, cost_span, pair_cost
from distgpu.backend.cpu.device import borrowing
from distgpu.backend.lists import EMPTY, Lists
from distgpu.backend.selection import Neighbours


@borrowing
def insert(costs: np.ndarray, entries: np.ndarray, cost: float, other: int) -> int:
    """Put a row on one list as new. Returns its place, or the list's length if it gets none."""
    length, entry, place = len(costs), 2 * other + 1, 0
    if other < 0 or not cost <= costs[length - 1]:
        return length
    for known in range(length):  # counting has no branch to mispredict, and vectorises
        place += costs[known] < cost
    while place < length and costs[place] == cost and entries[place] | 1 < entry:
        place += 1
    if place == length or (costs[place], entries[place] | 1) == (cost, entry):
        return length
    if entries[place] != EMPTY:
        for later in range(length - 1, place, -1):
            costs[np.uintp(later)] = costs[np.uintp(later - 1)]
            entries[np.uintp(later)] = entries[np.uintp(later - 1)]
    costs[place], entries[place] = cost, entry
    return place


@borrowing(forceinline=True)
def offer(
    costs: np.ndarray, entries: np.ndarray, pairing: Pairing, row: int, other: int
) -> tuple[int, bool]:
    """Measure a pair and `insert` it, unless a quick bound rules it out.

    Returns its place, and False for a cost that is not finite, as none is that a NaN reaches.
    """
    if cost_span(pairing, row, other)[0] > costs[-1]:
        return len(costs), True
    cost = pair_cost(pairing, row, other)
    return insert(costs, entries, cost, other), np.isfinite(cost)


@borrowing
def _merge(
    costs: np.ndarray,
    entries: np.ndarray,
    targets: np.ndarray,
    offered: np.ndarray,
    ids: np.ndarray,
) -> None:
    for number, row in enumerate(targets):
        for column in range(ids.shape[1]):
            insert(costs[row], entries[row], offered[number, column], np.int64(ids[number, column]))


def merge_lists(lists: Lists, targets: np.ndarray, offers: Neighbours) -> None:
    _merge(*lists, targets, *offers)
