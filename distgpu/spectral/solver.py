"""The lowest eigenvectors of a Laplacian past its known ones, by LOBPCG.

A round takes the best block of vectors from the span of the last ones, their last moves and their
corrections. A block finds every copy of a repeated eigenvalue, where one vector would lose them.
"""

import math
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import on_one_thread
from distgpu.backend.protocol import COLUMN_STEP, Array
from distgpu.runtime.chance import START, uniform
from distgpu.runtime.peers import cached_together
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.spread import Tiles
from distgpu.spectral.affinity import Laplacian
from distgpu.spectral.multilevel import Hierarchy
from distgpu.spectral.ritz import Columns, rayleigh_ritz

MOST_ROUNDS = 300
LEAST_SPARE, SPARE_SHARE = 10, 4
"""Vectors past the wanted ones move the nearest eigenvalue that is damped further away."""
LEAST_GAP = 0.01
"""Of an eigenvalue. One that is closer to the first unwanted one counts as its copy."""
ROUNDING = 2.0**-44
"""Of the Laplacian, whose norm is about 1."""
SHIFT_STEP = 8
HOST_WIDTH = 512
"""Up to this width, the host solves a round's dense problem faster than a GPU does."""


class Eigen(NamedTuple):
    """The state of a solver, beside its basis."""

    values: Array = None
    residuals: Array = None
    is_converged: bool = False
    n_iter: int = 0
    done: bool = False


def padded(width: int) -> int:
    return width + -width % COLUMN_STEP


def columns_for(n_known: int, wanted: int) -> Columns:
    return Columns(padded(n_known), padded(wanted + max(LEAST_SPARE, wanted // SPARE_SHARE)))


class Solver:
    """LOBPCG on one Laplacian. All the workers call it together."""

    def __init__(
        self,
        tiles: Tiles,
        laplacian: Laplacian,
        roots: Array,
        tolerance: float,
        seed: int,
        most_rounds: int | None = None,
    ) -> None:
        self._most_rounds = most_rounds or MOST_ROUNDS
        self._tiles, self._laplacian, self._roots = tiles, laplacian, roots
        self._backend, self._tolerance, self._seed = tiles.backend, tolerance, seed

    def lowest(self, known: Array, wanted: int, n_isolated: int = 0) -> tuple[Eigen, Array]:
        """Orthonormal vectors that are also orthogonal to the known ones."""
        xp, columns = self._backend.xp, columns_for(known.shape[1], wanted)
        basis = xp.zeros((len(known), columns.width))
        basis[:, : known.shape[1]] = known
        # Each linked row adds 1 to the trace, which is the sum of the unknown eigenvalues.
        mean = (self._tiles.total - n_isolated) / (self._tiles.total - known.shape[1])
        del known

        def start() -> Eigen:
            rows, numbers = self._tiles.numbers()[:, None], xp.arange(2 * columns.size)
            for tile in self._tiles:
                basis[tile, columns.kept] = uniform(rows[tile], numbers, self._seed, START) - 0.5
            return Eigen()

        step = partial(self._round, basis, columns, wanted, mean)
        eigen = self._tiles.table.iterate(Eigen, start, step, shelves=[self._tiles.shelf(basis)])
        return eigen, basis[:, columns.vectors][:, :wanted]

    def _round(
        self, basis: Array, columns: Columns, wanted: int, mean: float, eigen: Eigen
    ) -> Eigen:
        values, residuals, lengths = self._improve(basis, columns)
        beyond = values[wanted] - lengths[wanted]
        is_open = lengths[:wanted] > self._allowed(values[:wanted], beyond, mean)
        n_iter, is_converged = eigen.n_iter + 1, not is_open.any()
        stage = f"eigenvectors, {wanted - is_open.sum():,} of {wanted:,} found"
        report(Advanced(stage, n_iter, measure=("residual", float(lengths[:wanted].max()))))
        if not (done := is_converged or n_iter == self._most_rounds):
            first = int(is_open.argmax()) // COLUMN_STEP * COLUMN_STEP
            scales = self._backend.asarray(1 / np.maximum(lengths[first:], ROUNDING))
            residuals, corrections = residuals[:, first:] * scales, basis[:, columns.corrections]
            settled, corrections[:, :first] = basis[:, : columns.kept.stop], 0
            corrections[:, first:] = self._corrected(residuals, values[first:], settled)
        return Eigen(values[:wanted], lengths[:wanted], is_converged, n_iter, done)

    def _improve(self, basis: Array, columns: Columns) -> tuple[np.ndarray, Array, np.ndarray]:
        """Put the best vectors in the basis. Returns their values, residuals and residual norms."""
        backend, tiles, image = self._backend, self._tiles, self._laplacian.times(basis)
        xp, matmul, size = backend.xp, backend.matmul, columns.size
        products = tiles.sum(
            lambda tile: xp.stack([matmul(basis[tile].T, side[tile]) for side in (basis, image)])
        )
        values, turn = tiles.peers.once(partial(_solved, xp, products, columns))
        values = np.pad(values, (0, size - len(values)), "edge")
        to_kept, to_vectors, factors = map(backend.asarray, (turn, turn[:, :size], values))
        residuals = xp.empty((len(basis), size))

        def advance(tile: slice) -> Array:
            basis[tile, columns.kept] = kept = matmul(basis[tile], to_kept)
            own = xp.subtract(matmul(image[tile], to_vectors), kept[:, :size] * factors)
            residuals[tile] = own
            return matmul(own.T, own).diagonal()

        return values, residuals, tiles.sum(advance) ** 0.5

    def _allowed(self, values: np.ndarray, beyond: float, mean: float) -> np.ndarray:
        """The most that each residual may be. Over its gap, it bounds the vector's error."""
        # A wide kernel has all its eigenvalues so near their mean that any vector would pass.
        least_gaps = LEAST_GAP * np.minimum(values, mean - values[0])
        return np.maximum(self._tolerance * np.maximum(beyond - values, least_gaps), ROUNDING)

    def _corrected(self, residuals: Array, values: np.ndarray, settled: Array) -> Array:
        if values[-1] >= self._laplacian.easy_cut:
            return self._laplacian.easily_corrected(residuals, values)
        # With no shift, corrections would be all null vectors. In steps, it is seldom factorised.
        exponent = math.log(max(values[len(values) // 4], ROUNDING * SHIFT_STEP), SHIFT_STEP)
        found = self._hierarchy.solve(residuals, SHIFT_STEP ** math.floor(exponent))
        # What the basis has already would drown the rest, once both are squared.
        matmul = self._backend.matmul
        shared = self._tiles.sum(lambda tile: matmul(settled[tile].T, found[tile]))
        shared = self._backend.asarray(shared)
        for tile in self._tiles:
            found[tile] -= matmul(settled[tile], shared)
        return found

    @cached_together
    def _hierarchy(self) -> Hierarchy:
        return Hierarchy(self._laplacian.sparse(), self._roots, self._seed)


def _solved(
    xp: ModuleType, products: np.ndarray, columns: Columns
) -> tuple[np.ndarray, np.ndarray]:
    if xp is np or columns.width <= HOST_WIDTH:
        return on_one_thread(rayleigh_ritz, np, products, columns)
    return rayleigh_ritz(xp, products, columns)
