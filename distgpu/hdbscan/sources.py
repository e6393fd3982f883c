"""Where edges come from: rows, a graph, or a matrix. All the workers call these together."""

from collections.abc import Iterator
from functools import partial
from typing import Protocol

import numpy as np

from distgpu.backend.density import Edges
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.hdbscan.boruvka import Finder
from distgpu.hdbscan.bridges import Bridges
from distgpu.hdbscan.reachability import Reachability
from distgpu.neighbors.book import Book, Goal
from distgpu.neighbors.build import Builder
from distgpu.neighbors.graph_input import require_rows
from distgpu.runtime.block import Block
from distgpu.runtime.shelves import runs
from distgpu.runtime.table import Table

ENTRY_BYTES, ASYMMETRY = 48, 1e-3
"""What an entry of a matrix takes while it is searched, and how far it may be from its mirror."""


class Source(Protocol):
    """It is made from a table, and the bytes that it may use beside the forest."""

    def lists(self) -> Neighbours:
        """Every row's nearest others."""

    def finder(self, reachability: Reachability) -> Finder: ...


class FromRows:
    def __init__(self, goal: Goal, table: Table, room: int) -> None:
        self._table, self._book, self._room = table, Book(table, goal, goal.k), room

    def lists(self) -> Neighbours:
        Builder(book := self._book).run()
        costs, entries = book.shelves.take(range(self._table.n_rows), book.costs, book.entries)
        return Neighbours(costs, entries >> 1)

    def finder(self, reachability: Reachability) -> Finder:
        return Bridges(self._book, reachability, self._room).find


class _FromDistances:
    """The job's rows are distances, all on one device."""

    def __init__(self, table: Table, room: int) -> None:
        self._table, self._xp, self._room = table, table.backend.xp, room
        self._distances = table.shelves.of_rows(_checked_distances).array

    def _read(self, rows: slice | Array) -> Array:
        """A copy, with no -0.0."""
        return self._xp.abs(self._distances[rows].astype(self._table.precision.dtype, copy=False))


class FromGraph(_FromDistances):
    """The job's companion has the indices. Its edges are taken to be all that there are."""

    def lists(self) -> Neighbours:
        (ids,) = self._table.companions(range(self._table.n_rows))
        require_rows(ids)
        return Neighbours(self._read(slice(None)), ids.astype(np.int64, copy=False))

    def finder(self, reachability: Reachability) -> Finder:
        def find_none(rows: Array, components: Array) -> tuple[Array, Edges]:
            weights = self._xp.full(len(rows), np.inf, reachability.cores.dtype)
            return rows, Edges(rows.astype(np.int32), weights)

        return find_none


class FromMatrix(_FromDistances):
    def __init__(self, k: int, table: Table, room: int) -> None:
        super().__init__(table, room)
        self._k, self._numbers = k, self._xp.arange(table.n_rows)

    def lists(self) -> Neighbours:
        xp, parts = self._xp, []
        for own in self._batches(self._table.n_rows):
            costs = self._read(own)
            if not xp.allclose(costs, self._distances[:, own].T, ASYMMETRY, 0):
                raise ValueError("With metric='precomputed', X must be symmetric.")
            costs[xp.arange(len(costs)), self._numbers[own]] = np.inf
            parts.append(self._table.backend.least(costs, self._k))
        return Neighbours.stacked(xp, parts)

    def finder(self, reachability: Reachability) -> Finder:
        return partial(self._find, reachability)

    def _find(
        self, reachability: Reachability, rows: Array, components: Array
    ) -> tuple[Array, Edges]:
        xp, cores = self._xp, reachability.cores
        found = Edges(xp.empty(len(rows), np.int32), xp.empty(len(rows), cores.dtype))
        for batch in self._batches(len(rows)):
            own = rows[batch]
            weights = reachability.weights(cores[own], Neighbours(self._read(own), self._numbers))
            weights = xp.where(components[own][:, None] == components, np.inf, weights)
            found.ends[batch], found.weights[batch] = weights.argmin(axis=1), weights.min(axis=1)
        return rows, found

    def _batches(self, count: int) -> Iterator[slice]:
        step = max(1, self._room // (ENTRY_BYTES * self._table.n_rows))
        return (slice(run.start, run.stop) for run in runs(range(count), step))


def _checked_distances(block: Block) -> Array:
    if (is_bad := ~(block.values.min(axis=1) >= 0)).any():
        block.origin.refuse(int(is_bad.argmax()), "a distance that is negative or NaN")
    return block.values
