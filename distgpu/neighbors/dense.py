"""Search each cell exactly, and offer what is found to the rows' lists.

Work is cut by position in the cells' membership, so a position tells how far it has come.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.book import Book
from distgpu.neighbors.cells import Membership
from distgpu.neighbors.costs import rates_of

TILE_SECONDS = 5
"""Snapshots are taken between tiles."""


class _Side(NamedTuple):
    places: range
    ids: Array
    values: Array


def solve_some(book: Book, membership: Membership, position: int) -> int:
    """Each worker takes one run of positions from here on. Returns where they end."""
    peers, edges, wanted = book.table.peers, membership.edges, book.length + 1
    longest = min(
        book.shelves.room / book.batch_bytes(wanted) / 2,
        math.ceil(edges[-1] / peers.size),
        _longest_in_time(book, edges),
    )
    runs = []
    for _ in range(peers.size):
        runs.append(_next_run(edges, position, max(1, int(longest))))
        position = runs[-1].stop
    queries = _take(book, membership, own := runs[peers.rank])
    for places in book.shelves.in_step(_met_by(own, edges, max(1, int(longest)), book), range(0)):
        # A run that is its own data is read once. Its worker must still answer the others.
        others = _take(book, membership, range(0) if places == own else places)
        others = queries if places == own else others
        book.offer(*_search(book, queries, others, edges))
    return int(position)


def _longest_in_time(book: Book, edges: np.ndarray) -> float:
    """The most positions that a worker can search in `TILE_SECONDS`."""
    pairs = TILE_SECONDS / rates_of(book.backend).pair(book.table.width)
    return max(pairs**0.5, pairs / np.diff(edges).max() * (len(edges) > 2))


def _next_run(edges: np.ndarray, start: int, longest: int) -> range:
    """At most `longest` positions: some whole cells, or part of one."""
    if start == edges[-1]:
        return range(start, start)
    cell = np.searchsorted(edges, start, side="right") - 1
    last = edges[np.searchsorted(edges, start + longest, side="right") - 1]
    if start == edges[cell] and last > start:
        return range(start, last)
    return range(start, min(start + longest, edges[cell + 1]))


def _met_by(own: range, edges: np.ndarray, longest: int, book: Book) -> Iterator[range]:
    """The members of the cells that these positions are in, in runs."""
    if own:
        start = int(edges[np.searchsorted(edges, own.start, side="right") - 1])
        stop = own.stop if book.goal.only_earlier else int(edges[np.searchsorted(edges, own.stop)])
        yield from (
            range(first, min(first + longest, stop)) for first in range(start, stop, longest)
        )


def _take(book: Book, membership: Membership, places: range) -> _Side:
    if membership.members is None:
        ids = book.backend.xp.arange(places.start, places.stop)
        return _Side(places, ids, *book.shelves.take(places, book.rows))
    (ids,) = book.shelves.take(places, membership.members)
    return _Side(places, ids, *book.shelves.take(ids, book.rows))


def _search(
    book: Book, queries: _Side, others: _Side, edges: np.ndarray
) -> tuple[Array, Neighbours]:
    """Each query's best among the others in its own cell, as `Book.offer` takes them."""
    xp, only_earlier = book.backend.xp, book.goal.only_earlier
    search = book.search(book.length + (not only_earlier))  # one more, since a row finds itself
    count = len(queries.ids) if others.places else 0
    found = Neighbours.empty(xp, count, search.k, search.precision.dtype)
    found.ids.fill(-1)
    first, last = np.searchsorted(edges, [queries.places.start, queries.places.stop], side="right")
    for cell in pairwise(edges[first - 1 : last + 1].tolist()):
        asking, met = (_within(side.places, *cell) for side in (queries, others))
        if asking.start < asking.stop and met.start < met.stop:
            limits = xp.searchsorted(others.ids[met], queries.ids[asking]) if only_earlier else None
            costs, ids = search.best(
                book.backend, queries.values[asking], others.values[met], met.start, limits
            )
            found.put((asking, slice(ids.shape[1])), Neighbours(costs, ids))
    rows, ids = queries.ids[:count], others.ids[found.ids]
    is_nobody = (found.ids < 0) | (ids >= rows[:, None] if only_earlier else ids == rows[:, None])
    return rows, Neighbours(found.costs, xp.where(is_nobody, -1, ids))


def _within(places: range, start: int, stop: int) -> slice:
    """The part of some places that lies between two, counted from their first."""
    return slice(*(min(max(end - places.start, 0), len(places)) for end in (start, stop)))
