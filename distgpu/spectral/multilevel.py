"""A rough inverse of a Laplacian, for graphs whose lowest eigenvalues are too small to filter.

Each row joins its strongest neighbour, which gives a graph about a quarter as large. That repeats
until one is small or thin enough to factorise. A cycle smooths on the way down and again back up.
"""

from operator import add
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebpts1
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from distgpu.backend.arrays import to_host
from distgpu.backend.cpu.device import on_one_thread
from distgpu.backend.protocol import Array
from distgpu.runtime.chance import STRENGTH, uniform
from distgpu.runtime.spread import Spread
from distgpu.spectral.matrix import NOTHING, Matrix

BAND_VALUES, MOST_FACTORISED = (1 << 16, 1 << 22), 1 << 17
JUMPS = 4
STEPS = (1 / (1.06 + 0.94 * chebpts1(3))).tolist()
"""Jacobi steps of these lengths do most to damp the eigenvalues from 0.12 to 2."""
OVERSHOOT = 1.4
"""A correction that is constant on each group is too stiff, so it falls short."""


def band_values(entries: int) -> int:
    """The size of the largest factor, for a graph with so many entries."""
    return int(np.clip(entries, *BAND_VALUES))


class _Level(NamedTuple):
    matrix: Matrix
    diagonal: Array
    down: Matrix
    up: Matrix


class Hierarchy:
    """A Laplacian and its coarser versions. All the workers call it together."""

    def __init__(self, matrix: Matrix, roots: Array, seed: int) -> None:
        self._levels: list[_Level] = []
        most = band_values(_entries(matrix))
        while not (band := _Band.of(matrix, most)):
            coarse, groups = _grouped(matrix, seed + len(self._levels))
            if coarse.total == matrix.rows.total:
                break
            level, matrix, roots = _coarsened(matrix, roots, coarse, groups)
            self._levels.append(level)
        self._band, self._last_diagonal = band, _diagonal(matrix)

    def solve(self, right: Array, shift: float, depth: int = 0) -> Array:
        """About `inverse(L + shift) @ right`."""
        if depth == len(self._levels):
            band = self._band
            return band.solve(right, shift) if band else right / (self._last_diagonal + shift)
        matrix, diagonal, down, up = self._levels[depth]
        scales, shifts = 1 / (diagonal + shift), matrix.xp.full(right.shape[1], shift)

        def excess(x: Array) -> Array:
            return matrix.times(x, less=right, plus=x, factors=shifts)

        x = right * (scales * STEPS[0])
        for step in STEPS[1:]:
            x -= excess(x) * (scales * step)
        x -= up.times(self.solve(down.times(excess(x)), shift, depth + 1) * OVERSHOOT)
        for step in STEPS:
            x -= excess(x) * (scales * step)
        return x


def _entries(matrix: Matrix) -> int:
    return matrix.rows.peers.fold(matrix.weights.__len__, add)


def _diagonal(matrix: Matrix) -> Array:
    """As a column. Rounding may take the entry of a whole component below 0."""
    return matrix.weights[matrix.on_diagonal()][:, None].clip(0)


def _grouped(matrix: Matrix, seed: int) -> tuple[Spread, Array]:
    """The groups, and each row's. Chance breaks ties, and the chains that a gradient would make."""
    xp, rows, own = matrix.xp, matrix.rows, matrix.rows.numbers()
    others, mine = matrix.column_ids(), own[matrix.owners]
    luck = 1 + uniform(xp.minimum(mine, others), xp.maximum(mine, others), seed, STRENGTH)
    is_link = (mine != others) & (matrix.weights < 0)
    # The bits of a negative float rise with its size.
    weakness = xp.where(is_link, ~(matrix.weights * luck).view(np.uint64), NOTHING)
    is_link &= weakness == matrix.least(weakness)[matrix.owners]
    parents = matrix.least(xp.where(is_link, others, -1).view(np.uint64)).view(np.int64)
    parents = xp.where(parents < 0, own, parents)
    parents = xp.where((rows.look_up(parents, parents) == own) & (own < parents), own, parents)
    for _ in range(JUMPS):
        parents = rows.look_up(parents, parents)
    is_head = xp.zeros(len(own), bool)
    for (places,) in rows.send(parents):
        is_head[places] = True
    coarse = Spread(rows.table, int(is_head.sum()))
    return coarse, rows.look_up(parents, is_head.cumsum() + (coarse.own.start - 1))


def _coarsened(
    matrix: Matrix, roots: Array, coarse: Spread, groups: Array
) -> tuple[_Level, Matrix, Array]:
    """This level, the next matrix, and the roots of its masses, which are the groups' sums."""
    rows, owners, own = matrix.rows, matrix.owners, matrix.rows.numbers()
    coarse_roots = Matrix(coarse, rows, groups, own, roots * roots).row_sums() ** 0.5
    shares = roots / coarse.look_up(groups, coarse_roots)
    down, up = Matrix(coarse, rows, groups, own, shares), Matrix(rows, coarse, own, groups, shares)
    weights = matrix.weights * shares[owners] * matrix.at_columns(shares)
    smaller = Matrix(coarse, coarse, groups[owners], matrix.at_columns(groups), weights)
    return _Level(matrix, _diagonal(matrix), down, up), smaller, coarse_roots


class _Band:
    """A whole matrix on each worker's host, ordered to keep its entries near the diagonal."""

    def __init__(self, rows: Spread, order: np.ndarray, band: np.ndarray) -> None:
        self._rows, self._order, self._band = rows, order, band
        self._shift, self._factor = 0.0, band

    @classmethod
    def of(cls, matrix: Matrix, most: int) -> "_Band | None":
        rows, count = matrix.rows, matrix.rows.total
        if count > MOST_FACTORISED or _entries(matrix) > most:
            return None
        own = matrix.rows.numbers()[matrix.owners], matrix.column_ids(), matrix.weights
        parts = rows.peers.share(list(map(to_host, own)))
        i, j, weights = map(np.concatenate, zip(*parts, strict=True))
        order = reverse_cuthill_mckee(csr_array((np.ones(len(i), bool), (i, j))), True)
        places = np.argsort(order)
        below = places[i] - places[j]
        if count * (below.max() + 1) > most:
            return None
        band, is_lower = np.zeros((below.max() + 1, count)), below >= 0
        band[below[is_lower], places[j[is_lower]]] = weights[is_lower]
        return cls(rows, order, band)

    def solve(self, right: Array, shift: float) -> Array:
        whole = to_host(self._rows.take(range(self._rows.total), right))
        solved, own = np.empty_like(whole), self._rows.own
        solved[self._order] = on_one_thread(self._solved, whole[self._order], shift)
        return self._rows.backend.asarray(solved[own.start : own.stop])

    def _solved(self, right: np.ndarray, shift: float) -> np.ndarray:
        if shift != self._shift:
            shifted = self._band.copy()
            shifted[0] += shift
            self._shift, self._factor = shift, cholesky_banded(shifted, True, lower=True)
        return cho_solve_banded((self._factor, True), right, check_finite=False)
