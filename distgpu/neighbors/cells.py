"""Overlapping cells: centres from k-means on a sample, and each row with its nearest few."""

import math
from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import COSINE, EUCLIDEAN, Metric
from distgpu.backend.protocol import Array
from distgpu.kmeans.lloyd import Options, fit_kmeans
from distgpu.kmeans.work import fit_work
from distgpu.neighbors.book import Book
from distgpu.neighbors.costs import PADDING
from distgpu.runtime.shelves import Shelf

MOST_OVERLAP = 8
SAMPLE_ROWS_A_CELL, ROUNDS = 64, 8
FILLING = 72_000
SORTING_BYTES = 64
"""For each of a row's cells, while they are sorted."""
CENTRES = 1
"""The purpose of a sample."""


class Membership(NamedTuple):
    members: Shelf | None
    """Row numbers by cell, rising in each. With None there is one cell, of all the rows."""
    edges: np.ndarray


def usual_cells(n_rows: int, width: int) -> int:
    """Finer cells find more for each pair, until they are too small to fill a GPU, or so many that
    finding a row's cells costs more than searching them."""
    filling, root = int(n_rows * (width + PADDING) ** 0.5 / FILLING), math.isqrt(n_rows)
    return min(max(root // 4, filling), 4 * root)


def sample_rows(n_rows: int, cells: int) -> int:
    return min(n_rows, SAMPLE_ROWS_A_CELL * cells)


def _metric(book: Book) -> Metric:
    """The largest products of a row are with long rows of about its direction."""
    return COSINE if book.metric.unit_rows or book.metric.product else EUCLIDEAN


def find_centres(book: Book, count: int, attempt: int) -> Array:
    table, ids = book.table, book.sample(sample_rows(book.table.n_rows, count), CENTRES, attempt)
    (sample,) = book.shelves.take(ids[: 0 if table.peers.rank else None], book.rows)
    seed = int(book.random(CENTRES, attempt).integers(1 << 63))
    options = Options(count, "random", 1, ROUNDS, 0.0, True, seed)
    work = fit_work(sample.shape, table.precision, count, options.init, ROUNDS)
    return book.backend.asarray(
        table.peers.once(
            lambda: table.aside(sample, _metric(book), work, fit_kmeans, options).centres
        )
    )


class Cells:
    def __init__(self, book: Book, centres: Array) -> None:
        self._book, self._count, shelves, backend = book, len(centres), book.shelves, book.backend
        self.depth = min(MOST_OVERLAP, self._count)
        self._nearest = shelves.new((self.depth,), np.int32)
        search, counts = (
            book.search(self.depth, _metric(book)),
            np.zeros((self.depth, self._count), int),
        )
        for own in filter(None, shelves.batches(book.batch_bytes(self.depth))):
            nearest = search.best(backend, book.rows.read(own), centres).ids.astype(np.int32)
            self._nearest.write(own, nearest)
            counts += [self._counted(nearest[:, rank]) for rank in range(self.depth)]
        self._sizes = book.table.peers.fold(lambda: counts, add).cumsum(axis=0)
        """By overlap less 1, and by cell."""

    def _counted(self, cells: Array) -> np.ndarray:
        return self._book.backend.count_labels(cells.flatten(), self._count)

    def pairs(self, overlap: int) -> float:
        return float(np.square(self._sizes[overlap - 1], dtype=float).sum())

    def of_rows(self, ids: np.ndarray) -> np.ndarray:
        return to_host(self._book.shelves.take(ids, self._nearest)[0])

    def of_vectors(self, vectors: Array, centres: Array) -> np.ndarray:
        search = self._book.search(self.depth, _metric(self._book))
        return to_host(search.best(self._book.backend, vectors, centres).ids)

    def membership(self, overlap: int, least: int = 0) -> Membership:
        """A row whose cells all have fewer than `least` rows trades its last for the largest."""
        shelves, peers, xp = self._book.shelves, self._book.table.peers, self._book.backend.xp
        sizes = self._sizes[overlap - 1]
        is_ample = xp.asarray(sizes >= least)

        def cells_of(own: range) -> Array:
            cells = self._nearest.read(own)[:, :overlap].copy()
            if sizes.min() < least:
                cells[~is_ample[cells].any(axis=1), -1] = sizes.argmax()
            return cells.ravel()

        batches = list(shelves.batches(SORTING_BYTES * overlap + 8 * self.depth))
        own_counts = sum(self._counted(cells_of(own)) for own in batches if own)
        counts = np.array(peers.share(own_counts))
        edges = np.append(0, counts.sum(axis=0).cumsum())
        filled, members = (
            edges[:-1] + counts[: peers.rank].sum(axis=0),
            shelves.new((), np.int64, overlap),
        )
        for own in batches:
            cells = cells_of(own)
            order, added = xp.argsort(cells, kind="stable"), self._counted(cells)
            shifts = xp.asarray(filled - (added.cumsum() - added))
            places, filled = xp.arange(len(cells)) + shifts[cells[order]], filled + added
            for arrived, rows in shelves.exchange(members, places, order // overlap + own.start):
                members.write(arrived, rows)
        return Membership(members, edges)


def least_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From the nearest cells of two sides, the overlap at which each pair first shares one."""
    ranks = np.arange(1, first.shape[-1] + 1, dtype=np.int8)
    shared = first[..., :, None] == second[..., None, :]
    return np.where(shared, np.maximum.outer(ranks, ranks), MOST_OVERLAP + 1).min(axis=(-1, -2))


def shares_covered(overlaps: np.ndarray, depth: int) -> np.ndarray:
    """For each overlap from 0, the share of the pairs with these least overlaps that it covers."""
    return np.bincount(overlaps, minlength=depth + 1)[: depth + 1].cumsum() / len(overlaps)
