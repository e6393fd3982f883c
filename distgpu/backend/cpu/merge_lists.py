"""Insert offered neighbours into sorted lists."""

import numpy as np

from distgpu.backend.cpu.device import compiled
from distgpu.backend.lists import Lists
from distgpu.backend.selection import Neighbours


@compiled
def _insert(
    costs: np.ndarray,
    entries: np.ndarray,
    targets: np.ndarray,
    offered: np.ndarray,
    ids: np.ndarray,
) -> None:
    length = costs.shape[1]
    for offer, row in enumerate(targets):
        for column in range(ids.shape[1]):
            new, place = (offered[offer, column], 2 * ids[offer, column] + 1), length
            while place and new < (costs[row, place - 1], entries[row, place - 1] | 1):
                place -= 1
            if (
                place < length
                and new[1] > 0
                and not (place and entries[row, place - 1] | 1 == new[1])
            ):
                for later in range(length - 1, place, -1):
                    costs[row, later] = costs[row, later - 1]
                    entries[row, later] = entries[row, later - 1]
                costs[row, place], entries[row, place] = new


def merge_lists(lists: Lists, targets: np.ndarray, offers: Neighbours) -> None:
    _insert(*lists, targets, *offers)
