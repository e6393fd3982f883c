"""The exact neighbours of a sample of rows, against which a build measures itself."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.selection import Neighbours
from distgpu.distances.neighbours import without_own
from distgpu.neighbors.book import Book
from distgpu.neighbors.lists import best_of_workers

LEAST_ROWS, ALLOWED_MISSES = 1000, 10
STANDARD_ERRORS = 2
"""A recall from a sample must pass the goal by so many."""
AUDIT = 0
"""The purpose of a sample."""


def least_sample(recall: float) -> int:
    """A sample that can show this recall. Misses come row by row, so it allows some whole rows."""
    return max(LEAST_ROWS, math.ceil(ALLOWED_MISSES / (1 - recall) - 1e-6))


def audited_rows(n_rows: int, recall: float) -> int:
    return min(n_rows, max(least_sample(recall), 4 * math.isqrt(n_rows)))


class Audit(NamedTuple):
    rows: np.ndarray
    truth: Neighbours

    @classmethod
    def of(cls, book: Book) -> "Audit":
        rows = book.sample(audited_rows(book.table.n_rows, book.goal.recall), AUDIT)
        parts = [_exact(book, rows[part]) for part in in_parts(book, len(rows))]
        return cls(rows, Neighbours.stacked(np, parts))

    def found(self, book: Book) -> Neighbours:
        """What the lists now have for the sampled rows."""
        parts = []
        for part in in_parts(book, len(self.rows)):
            taken = book.shelves.take(self.rows[part], book.costs, book.entries)
            costs, entries = (to_host(array)[:, : book.goal.k] for array in taken)
            parts.append(Neighbours(costs, entries >> 1))
        return Neighbours.stacked(np, parts)


def in_parts(book: Book, count: int) -> list[slice]:
    """Sampled rows, in parts that leave half of the room."""
    step = max(1, int(book.shelves.room / 2 / book.batch_bytes(book.length + 1)))
    return [slice(start, start + step) for start in range(0, count, step)]


def _exact(book: Book, rows: np.ndarray) -> Neighbours:
    backend, k, only_earlier = book.backend, book.goal.k, book.goal.only_earlier
    search, (queries,) = book.search(k + (not only_earlier)), book.shelves.take(rows, book.rows)

    def among(own: range) -> Neighbours:
        limits = backend.asarray(rows - own.start) if only_earlier else None
        return search.best(backend, queries, book.rows.read(own), own.start, limits)

    def merge(first: Neighbours, later: Neighbours) -> Neighbours:
        return search.merge(backend, first, later) if later.ids.size else first

    if book.shelves.own:
        own = reduce(merge, map(among, filter(None, book.shelves.batches(2 * book.batch_bytes(0)))))
    else:
        own = Neighbours.empty(np, len(rows), 0, search.precision.dtype)
    best = best_of_workers(backend, book.table.peers, own, merge)
    return best if only_earlier else without_own(np, best, rows)
