"""Overlapping cells: centres from k-means on a sample, and each row with its nearest few."""

import math
from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import COSINE, EUCLIDEAN, Metric
from distgpu.backend.protocol import Array
from distgpu.distances.copies import find_copies
from distgpu.kmeans.lloyd import Options, fit_aside
from distgpu.neighbors.book import Book
from distgpu.neighbors.costs import PADDING
from distgpu.runtime.peers import cached_together
from distgpu.runtime.shelves import SORTING_BYTES, Shelf

MOST_OVERLAP = 8
SAMPLE_ROWS_A_CELL, ROUNDS = 64, 8
FILLING = 72_000
"""A GPU is kept busy by cells of so many rows over the root of their width, before overlap."""
COPIES_SAMPLE = 2048
"""It shows any group of copies that is large enough to change what cells cost."""
CENTRES, COPIES = 1, 3
"""The purposes of samples."""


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
    """A few rounds of balanced k-means, on the first worker."""
    table, ids = book.table, book.sample(sample_rows(book.table.n_rows, count), CENTRES, attempt)
    (sample,) = book.shelves.take(ids[:0] if table.peers.rank else ids, book.rows)
    seed = int(book.random(CENTRES, attempt).integers(1 << 63))
    options = Options(count, "random", n_init=1, max_iter=ROUNDS, tol=0.0, balanced=True, seed=seed)
    centres = table.peers.once(lambda: fit_aside(table, sample, _metric(book), options).centres)
    return book.backend.asarray(centres)


def nearest_cells(book: Book, vectors: Array, centres: Array) -> Array:
    return book.search(MOST_OVERLAP, _metric(book)).best(book.backend, vectors, centres).ids


class Cells:
    """Each row's nearest `MOST_OVERLAP` centres, of which there must be at least so many."""

    def __init__(self, book: Book, centres: Array) -> None:
        self._book, self._count = book, len(centres)
        self._nearest = book.shelves.new((MOST_OVERLAP,), np.int32)
        counts = np.zeros((MOST_OVERLAP, self._count), int)
        for own in filter(None, book.shelves.batches(book.batch_bytes(MOST_OVERLAP))):
            nearest = nearest_cells(book, book.rows.read(own), centres).astype(np.int32)
            self._nearest.write(own, nearest)
            counts += list(map(self._counted, nearest.T))
        self._sizes = book.table.peers.fold(lambda: counts, add).cumsum(axis=0)
        """`_sizes[overlap - 1]` has the size of each cell."""

    def _counted(self, cells: Array) -> np.ndarray:
        return self._book.backend.count_labels(cells.flatten(), self._count)

    def pairs(self, overlap: int) -> float:
        """How many pairs a search of these cells would score. It skips the copies of a row."""
        repeats = np.bincount(self._repeats[:, :overlap].ravel(), minlength=self._count)
        copies = repeats * (self._book.table.n_rows / self._sampled)
        return float(np.square((self._sizes[overlap - 1] - copies).clip(0)).sum())

    @property
    def _sampled(self) -> int:
        return min(COPIES_SAMPLE, sample_rows(self._book.table.n_rows, self._count))

    @cached_together
    def _repeats(self) -> np.ndarray:
        """The cells of the sampled rows that repeat another of them."""
        book, ids = self._book, self._book.sample(self._sampled, COPIES)
        (values,) = book.shelves.take(ids, book.rows)
        rows = book.backend.prepare(values, EUCLIDEAN, book.table.precision)
        return self.of_rows(ids)[to_host(find_copies(book.backend, rows).earlier) > 0]

    def of_rows(self, ids: np.ndarray) -> np.ndarray:
        return to_host(self._book.shelves.take(ids, self._nearest)[0])

    def membership(self, overlap: int, least: int = 0) -> Membership:
        """Sort the rows by cell. One whose cells all have under `least` rows joins the largest."""
        shelves, xp = self._book.shelves, self._book.backend.xp
        sizes = self._sizes[overlap - 1]
        is_ample = xp.asarray(sizes >= least)

        def cells_of(own: range) -> Array:
            cells = self._nearest.read(own)[:, :overlap].copy()
            if sizes.min() < least:
                cells[~is_ample[cells].any(axis=1), -1] = sizes.argmax()
            return cells.ravel()

        batches = list(shelves.batches(SORTING_BYTES * overlap + 8 * MOST_OVERLAP))
        edges, placed = shelves.sorting(batches, cells_of, self._count)
        members = shelves.new((), np.int64, overlap)
        for own, places in placed:
            shelves.put(places, (members, xp.arange(len(places)) // overlap + own.start))
        return Membership(members, edges)


def least_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From the nearest cells of two sides, the overlap at which each pair first shares one."""
    ranks = np.arange(1, first.shape[-1] + 1, dtype=np.int8)
    shared = first[..., :, None] == second[..., None, :]
    return np.where(shared, np.maximum.outer(ranks, ranks), MOST_OVERLAP + 1).min(axis=(-1, -2))


def shares_covered(overlaps: np.ndarray) -> np.ndarray:
    """For each overlap from 0, the share of the pairs with these least overlaps that it covers."""
    return np.bincount(overlaps, minlength=MOST_OVERLAP + 2)[:-1].cumsum() / len(overlaps)
