"""The rows from which each member of a level chooses its links: its nearest ones."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from distgpu.backend.lists import EMPTY
from distgpu.backend.metrics import Distance, Metric
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.index.graph.space import ENTRY_BYTES, Space
from distgpu.neighbors.book import Book, Goal
from distgpu.neighbors.build import Builder
from distgpu.neighbors.cell_search import Progress, RecallError
from distgpu.neighbors.costs import PADDING
from distgpu.neighbors.descent import SAMPLED
from distgpu.runtime.subset import Subset

RECALL = 0.95
EXACT_TERMS = 1e12
"""Up to this, all pairs are compared. The shape alone decides, so that the backends agree."""


def candidate_count(degree: int) -> int:
    return max(SAMPLED, degree + degree // 2)


def goal_for(shape: tuple[int, ...], metric: Metric, degree: int, seed: int) -> Goal:
    is_exact = shape[0] ** 2 * (shape[1] + PADDING) <= EXACT_TERMS
    return Goal(Distance(metric), degree, "exact" if is_exact else "nn_descent", RECALL, seed)


class Batch(NamedTuple):
    members: range
    rows: Array
    near: Neighbours


class Candidates:
    """Each member's nearest members, by their rows in the job. All the workers call it together."""

    def __init__(self, space: Space, subset: Subset, seed: int, is_resumable: bool) -> None:
        goal = goal_for((subset.count, space.table.width), space.metric, space.degree, seed)
        self.subset, self._space = subset, space
        self.book = Book(subset.table, goal, candidate_count(space.degree), subset.rows)
        if subset.count > 1:
            self._find(is_resumable)
            self._renumber()

    def batches(self) -> Iterator[Batch]:
        """This worker's members and their candidates, leaving room for their links both ways."""
        book, entries = self.book, self.book.length + 2 * self._space.degree
        for own in book.shelves.batches(ENTRY_BYTES * entries):
            yield Batch(own, self.subset.numbers.read(own), book.read(own))

    def _find(self, is_resumable: bool) -> None:
        builder = Builder(self.book)
        step = partial(_step, builder)
        if is_resumable:
            builder.search.run(step)
            return
        state = builder.search.first_state()
        while not state.done:
            state = step(state)

    def _renumber(self) -> None:
        """Turn members' numbers into rows. They rise together, so the lists stay sorted."""
        for own, _, (_, ids) in self.batches():
            (rows,) = self.book.shelves.take(ids.clip(0).ravel(), self.subset.numbers)
            entries = self._space.xp.where(ids < 0, EMPTY, 2 * rows.reshape(ids.shape))
            self.book.entries.write(own, entries)


def _step(builder: Builder, state: Progress) -> Progress:
    """Rows that allow no better lists at a sensible cost are linked by the lists that they have."""
    try:
        return builder.step(state)
    except RecallError:
        if state.is_solved:
            return state._replace(done=True)
    raise ValueError(
        "Very many of these rows are almost equal, and linking them would take over 100 times as "
        "long as was planned. Leave out those that find_duplicates marks."
    )
