"""A graph while it is built: its goal, its rows, and the best neighbours that each has so far."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distgpu.backend.lists import EMPTY
from distgpu.backend.metrics import Distance, Metric
from distgpu.backend.protocol import Array
from distgpu.backend.selection import PAIR_BYTES, Neighbours
from distgpu.distances import views
from distgpu.distances.neighbours import Search
from distgpu.neighbors.lists import ShelvedLists
from distgpu.runtime.block import Block
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.table import Table

SEARCH_BYTES = 1 << 30
ROW_COPIES, SKETCH_BYTES = 4, 256
"""Rows are copied as they are taken, and again by a search, which also keeps notes on each."""


@dataclass(frozen=True)
class Goal:
    distance: Distance
    k: int
    method: str
    recall: float
    seed: int
    only_earlier: bool = False
    """Whether a row's neighbours come from the rows before it alone. Then k is 1."""


def searching_bytes(width: int, size: int, k: int) -> int:
    """What a row takes while it is searched, or searches for k neighbours."""
    return ROW_COPIES * width * size + SKETCH_BYTES + PAIR_BYTES * k


class Book(ShelvedLists):
    """Each row's list, beside the rows as the metric views them. It starts with empty lists."""

    def __init__(self, table: Table, goal: Goal, length: int, rows: Shelf | None = None) -> None:
        self.table, self.goal = table, goal
        self.rows = rows or shelve_rows(table, goal.distance)
        super().__init__(table, length)
        self.costs.array[...], self.entries.array[...] = np.inf, EMPTY

    @property
    def metric(self) -> Metric:
        assert isinstance(self.goal.distance.measure, Metric)
        return self.goal.distance.measure

    def search(self, k: int, metric: Metric | None = None) -> Search:
        """It takes a third of the room, which leaves the rest for `batch_bytes`."""
        room = min(SEARCH_BYTES, self.shelves.room // 3)
        return Search(metric or self.goal.distance.measure, k, self.table.precision, room)

    def batch_bytes(self, k: int) -> float:
        """What `Shelves.batches` is to count for a row that is searched for k neighbours."""
        return 1.5 * searching_bytes(self.table.width, self.table.precision.dtype.itemsize, k)

    def neighbours(self, own: range) -> Neighbours:
        """The first k of these rows' lists."""
        costs, entries = (shelf.read(own)[:, : self.goal.k] for shelf in (self.costs, self.entries))
        return Neighbours(costs, entries >> 1)

    def random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.goal.seed, *purpose])

    def sample(self, count: int, *purpose: int) -> np.ndarray:
        """Distinct row numbers, in rising order."""
        return np.sort(self.random(*purpose).choice(self.table.n_rows, count, False, shuffle=False))


def shelve_rows(table: Table, distance: Distance) -> Shelf:
    return table.shelves.of_rows(partial(_viewed, distance))


def _viewed(distance: Distance, block: Block) -> Array:
    backend, (values, precision, _) = block.backend, block.rows
    block.origin.require_finite(backend, values)
    return views.viewed(backend, values, distance, precision, block.origin)
