"""A sparse matrix whose rows are spread over the workers. They all call it together."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from distgpu.backend.protocol import COLUMN_STEP, Array, Csr
from distgpu.runtime.spread import Spread

NOTHING = ~np.uint64(0)
GATHERED_COPIES = 4
"""Of other workers' vectors, while they are sent and multiplied."""


class Matrix:
    def __init__(
        self, rows: Spread, columns: Spread, row_ids: Array, column_ids: Array, weights: Array
    ) -> None:
        """From entries of any rows, in any order. Repeats are added."""
        self.rows, self.columns, self.backend = rows, columns, rows.backend
        self.xp = xp = rows.backend.xp
        arrived: list[Sequence[Array]] = [(row_ids[:0], column_ids[:0], weights[:0])]
        arrived += rows.send(row_ids, column_ids, weights)
        keys = xp.concatenate([own * columns.total + others for own, others, _ in arrived])
        weights = xp.concatenate([values for _, _, values in arrived])
        del arrived
        keys, self.weights = _summed(xp, keys, weights)
        self._offsets = xp.searchsorted(keys, xp.arange(len(rows.own) + 1) * columns.total)
        self.owners = (keys // columns.total).astype(np.int32)
        """Each entry's row, as a place among this worker's."""
        keys %= columns.total
        self._needed, self._most_needed = None, 0
        if rows.peers.size > 1:
            self._needed, keys = xp.unique(keys, return_inverse=True)
            self._most_needed = rows.peers.fold(self._needed.__len__, max)
        self._places = keys.astype(np.int32)

    @property
    def csr(self) -> Csr:
        """This worker's rows. If it is alone, the columns have their own numbers."""
        return Csr(self._offsets, self._places, self.weights)

    def weighted(self, weights: Array) -> "Matrix":
        """The same entries with other values."""
        twin = copy(self)
        twin.weights = weights
        return twin

    def at_columns(self, values: Array) -> Array:
        """For each entry, its column's value."""
        return self._gathered(values)[self._places]

    def column_ids(self) -> Array:
        return self._places.astype(np.int64) if self._needed is None else self._needed[self._places]

    def on_diagonal(self) -> Array:
        return self.column_ids() - self.rows.own.start == self.owners

    def least(self, keys: Array) -> Array:
        """Of a uint64 for each entry, each row's lowest."""
        lowest = self.xp.full(len(self.rows.own), NOTHING, np.uint64)
        self.xp.minimum.at(lowest, self.owners, keys)
        return lowest

    def row_sums(self) -> Array:
        ones = self.xp.ones((len(self.columns.own), COLUMN_STEP))
        return self.times(ones)[:, 0].copy()

    def times(self, x: Array, **terms: Array) -> Array:
        """As `Backend.spmm`. Other workers' vectors come in as many columns as have room."""
        csr, width = self.csr, x.shape[1]
        column_bytes = max(1, GATHERED_COPIES * self._most_needed * x.itemsize)
        step = max(1, self.rows.table.shelves.room // column_bytes // COLUMN_STEP) * COLUMN_STEP
        if self._needed is None or step >= width:
            return self.backend.spmm(csr, self._gathered(x), **terms)
        out = self.xp.empty((len(self.rows.own), width), x.dtype)
        for strip in (slice(first, first + step) for first in range(0, width, step)):
            own = {name: term[..., strip].copy() for name, term in terms.items()}
            out[:, strip] = self.backend.spmm(csr, self._gathered(x[:, strip]), **own)
        return out

    def _gathered(self, values: Array) -> Array:
        return values if self._needed is None else self.columns.take(self._needed, values)


def symmetrised(rows: Spread, row_ids: Array, column_ids: Array, weights: Array) -> Matrix:
    """The mean of a matrix and its transpose. Each row has a diagonal entry, which is 0."""
    xp, own = rows.backend.xp, rows.numbers()
    halves = xp.where(row_ids == column_ids, 0, weights / 2)
    return Matrix(
        rows,
        rows,
        xp.concatenate([row_ids, column_ids, own]),
        xp.concatenate([column_ids, row_ids, own]),
        xp.concatenate([halves, halves, xp.zeros(len(own))]),
    )


def laplacian_of(affinity: Matrix, degrees: Array, roots: Array) -> Matrix:
    """Degrees less affinities, divided on both sides by the roots of the rows' masses."""
    own = roots[affinity.owners]
    entries = affinity.xp.where(affinity.on_diagonal(), degrees[affinity.owners], -affinity.weights)
    return affinity.weighted(entries / own / affinity.at_columns(roots))


def _summed(xp: Array, keys: Array, weights: Array) -> tuple[Array, Array]:
    """Each key once, in order. Its weights are added in a tree that their arrival cannot change."""
    order = xp.argsort(keys)
    ranked = keys[order]
    if (ranked[2:] == ranked[:-2]).any():  # a sum of two is the same in either order
        order = xp.argsort(weights)
        order = order[xp.argsort(keys[order], kind="stable")]
    weights, is_first = weights[order], xp.ones(len(keys), bool)
    del order
    is_first[1:] = ranked[1:] != ranked[:-1]
    firsts, later = xp.flatnonzero(is_first), xp.flatnonzero(~is_first)
    ranks, step = later - firsts[later - xp.arange(1, len(later) + 1)], 1
    while len(later):
        is_due = ranks & step > 0
        due = later[is_due]
        weights[due - step] += weights[due]
        later, ranks, step = later[~is_due], ranks[~is_due], 2 * step
    return ranked[firsts], weights[firsts]
