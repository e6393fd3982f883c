"""Affinities between all pairs of rows, which are met one square at a time."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from distgpu.backend.metrics import SQEUCLIDEAN, Finish
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.backend.terms import radial
from distgpu.distances.neighbours import merged
from distgpu.runtime.chance import THINNING, uniform
from distgpu.runtime.shelves import runs
from distgpu.runtime.spread import Tiles
from distgpu.spectral.matrix import NOTHING, Matrix, laplacian_of, symmetrised

LONGEST_SIDE = 4096
LEAST_KEPT, KEPT_ENTRIES = 32, 1 << 20

Squares: TypeAlias = Callable[[range], Callable[[range], Array]]
"""`squares(columns)(own)` has the weights of some own rows. All the workers make the first call."""


def kept_entries(n_rows: int) -> int:
    """How many entries a row keeps in the sparse matrix that stands for a dense one."""
    return min(n_rows - 1, max(LEAST_KEPT, KEPT_ENTRIES // n_rows))


def _sides(tiles: Tiles, rows: range) -> Iterator[range]:
    return runs(rows, min(tiles.step, LONGEST_SIDE))


def radial_squares(tiles: Tiles, values: Array, gamma: float) -> Squares:
    """The rbf kernel in float64, always from earlier rows to later ones, to be symmetric."""
    backend, finish = tiles.backend, Finish(radial, gamma, 0.0, 0.0)
    # The embedding divides by a degree's root, and must stay within its type.
    least = float(np.finfo(tiles.table.precision.dtype).tiny)

    def against(columns: range) -> Callable[[range], Array]:
        others = tiles.take(columns, values)

        def square(own: range) -> Array:
            sides = (values[tiles.places(own)], others)[:: 1 if own[0] < columns[0] else -1]
            x, y = (backend.prepare(side.astype(float), SQEUCLIDEAN, FLOAT64) for side in sides)
            weights = backend.pairwise(x, y, SQEUCLIDEAN, finish)
            if own == columns:
                weights = (weights + weights.T) / 2
            weights *= weights >= least
            return weights if own[0] <= columns[0] else weights.T

        return square

    return against


def given_squares(tiles: Tiles, values: Array) -> Squares:
    """The mean of a square matrix and its transpose."""
    mean = tiles.backend.xp.empty(values.shape)
    for columns in _sides(tiles, range(tiles.total)):
        for own, turned in _turned(tiles, values, columns):
            place = own, slice(columns.start, columns.stop)
            mean[place] = values[place].astype(float) / 2 + turned.astype(float) / 2
    return lambda columns: lambda own: mean[tiles.places(own), columns.start : columns.stop].copy()


def _turned(tiles: Tiles, values: Array, rows: range) -> Iterator[tuple[slice, Array]]:
    """For each run of this worker's own rows, the square that some other rows have for it."""
    for columns in _sides(tiles, range(tiles.total)):
        is_own = columns.start in tiles.own
        square = tiles.take(rows if is_own else rows[:0], values[:, columns.start : columns.stop])
        if is_own:
            yield tiles.places(columns), square.T


class DenseAffinity:
    def __init__(self, tiles: Tiles, squares: Squares, seed: int) -> None:
        self._tiles, self._squares, self._seed = tiles, squares, seed
        self._backend, self._xp = tiles.backend, tiles.backend.xp

    def degrees(self) -> Array:
        return self.times(self._xp.ones((len(self._tiles.own), 1))).ravel()

    def times(self, x: Array) -> Array:
        out = self._xp.zeros(x.shape)
        for own, weights, others in self._walk(x):
            out[own] += self._backend.matmul(weights, others)
        return out

    def least_label(self, labels: Array) -> Array:
        xp, lowest = self._xp, labels.copy()
        for own, weights, others in self._walk(labels):
            linked = xp.where(weights > 0, others, NOTHING)
            lowest[own] = xp.minimum(lowest[own], linked.min(axis=1))
        return lowest

    def laplacian(self, degrees: Array, roots: Array) -> "DenseLaplacian":
        return DenseLaplacian(self, degrees, roots)

    def thinned(self) -> Matrix:
        """A priority sample of each row: its heavy entries, and some that stand for the rest."""
        xp, rows, count = self._xp, self._tiles.numbers(), kept_entries(self._tiles.total) + 1
        best = Neighbours(xp.zeros((len(rows), count)), xp.zeros((len(rows), count), np.int64))
        for own, weights, others in self._walk(rows):
            costs = weights / -uniform(rows[own, None], others, self._seed, THINNING)
            costs, places = self._backend.least(costs.copy(), min(count, len(others)))
            found = Neighbours(costs, others[places])
            best.put(own, merged(self._backend, count, best.take(own), found))
        costs, ids = best.costs[:, :-1], best.ids[:, :-1]
        # A kept entry weighs at least the priority of the first that was left out.
        chances = uniform(rows[:, None], ids, self._seed, THINNING)
        weights = -xp.minimum(costs * chances, best.costs[:, -1:])
        places, columns = xp.nonzero(weights)
        return symmetrised(
            self._tiles, rows[places], ids[places, columns], weights[places, columns]
        )

    def _walk(self, spread: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Each square of this worker's rows, with an array's rows for its columns."""
        tiles = self._tiles
        for columns in _sides(tiles, range(tiles.total)):
            square, others = self._squares(columns), tiles.take(columns, spread)
            for own in _sides(tiles, tiles.own):
                weights = square(own)
                if own == columns:
                    self._xp.fill_diagonal(weights, 0)
                yield tiles.places(own), weights, others


class DenseLaplacian:
    """Its corrections are the bare residuals, since a polynomial would cost too many products."""

    easy_cut = 0.1

    def __init__(self, affinity: DenseAffinity, degrees: Array, roots: Array) -> None:
        self._affinity, self._roots = affinity, roots[:, None]
        self._is_linked = degrees[:, None] > 0

    def times(self, x: Array) -> Array:
        spread = self._affinity.times(x / self._roots)
        spread /= -self._roots
        spread += x * self._is_linked
        return spread

    def easily_corrected(self, residuals: Array, values: Array) -> Array:
        return residuals

    def sparse(self) -> Matrix:
        thinned = self._affinity.thinned()
        return laplacian_of(thinned, thinned.row_sums(), self._roots[:, 0])
