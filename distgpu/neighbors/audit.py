"""The exact neighbours of a sample of rows, against which a build measures itself."""

import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.selection import Neighbours
from distgpu.distances.neighbours import without_own
from distgpu.neighbors.book import Book

LEAST_ROWS, ALLOWED_MISSES = 1000, 10
STANDARD_ERRORS = 2
"""A recall from a sample must pass the goal by so many."""
AUDIT = 0
"""The purpose of a sample."""


def telling_rows(recall: float) -> int:
    """Enough that the goal allows some of them to miss everything, as misses come row by row."""
    return max(LEAST_ROWS, math.ceil(ALLOWED_MISSES / (1 - recall) - 1e-6))


def audited_rows(n_rows: int, recall: float) -> int:
    return min(n_rows, max(telling_rows(recall), 4 * math.isqrt(n_rows)))


class Audit(NamedTuple):
    rows: np.ndarray
    truth: Neighbours

    @classmethod
    def of(cls, book: Book) -> "Audit":
        rows = book.sample(audited_rows(book.table.n_rows, book.goal.recall), AUDIT)
        parts = [_exact(book, rows[part]) for part in in_parts(book, len(rows))]
        return cls(rows, Neighbours.stacked(np, parts))

    def found(self, book: Book) -> Neighbours:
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

    def merge(*parts: Neighbours) -> Neighbours:
        if not parts[1].ids.size:
            return parts[0]
        on_device = (Neighbours(*map(backend.asarray, part)) for part in parts)
        return _on_host(search.merge(backend, *on_device))

    def among_own() -> Neighbours:
        if not book.shelves.own:
            return Neighbours.empty(np, len(rows), 0, search.precision.dtype)
        batches = filter(None, book.shelves.batches(2 * book.batch_bytes(0)))
        return _on_host(reduce(partial(search.merge, backend), map(among, batches)))

    best = book.table.peers.fold(among_own, merge)
    return best if only_earlier else without_own(np, best, rows)


def _on_host(found: Neighbours) -> Neighbours:
    return Neighbours(*map(to_host, found))
