"""The small dense problem of one round: the best vectors that a basis spans."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array

DEPENDENT = 1e-9
"""A unit column that adds a smaller square to the span of the others is mostly rounding."""


class Columns(NamedTuple):
    """A basis has the known eigenvectors, and then three blocks of one size."""

    n_known: int
    size: int

    @property
    def width(self) -> int:
        return self.n_known + 3 * self.size

    @property
    def vectors(self) -> slice:
        return slice(self.n_known, self.n_known + self.size)

    @property
    def kept(self) -> slice:
        """The vectors, and the directions in which they last moved."""
        return slice(self.n_known, self.n_known + 2 * self.size)

    @property
    def corrections(self) -> slice:
        return slice(self.kept.stop, self.width)


def rayleigh_ritz(
    xp: ModuleType, products: np.ndarray, columns: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """From the basis's products with itself and with the Laplacian's image of it.

    Returns the lowest values, and what turns the basis into its next `kept` columns. Those are
    orthonormal, or zeros where the basis spans too few.
    """
    gram, energy = xp.asarray(products)
    spanned = _orthonormal(xp, gram, slice(columns.n_known), gram[:, :0])
    n_known = spanned.shape[1]
    for block in columns.kept, columns.corrections:
        spanned = xp.hstack([spanned, _orthonormal(xp, gram, block, spanned)])
    free, size = spanned[:, n_known:], columns.size
    values, vectors = xp.linalg.eigh(free.T @ ((energy + energy.T) / 2) @ free)
    best, others = free @ vectors[:, :size], free @ vectors[:, size:]
    turn = xp.zeros((columns.width, 2 * size))
    turn[:, : best.shape[1]] = best
    if others.shape[1]:
        moves = others @ xp.linalg.qr(others.T @ gram[:, columns.vectors])[0]
        turn[:, size : size + moves.shape[1]] = moves
    return to_host(values[:size]), to_host(turn)


def _orthonormal(xp: ModuleType, gram: Array, block: slice, earlier: Array) -> Array:
    """Mixtures of all the columns that span what a block of them adds to the earlier mixtures."""
    squares = gram.diagonal()
    own = xp.diag(xp.where(squares > 0, squares, np.inf) ** -0.5)[:, block]
    if earlier.shape[1]:
        own = own - earlier @ (earlier.T @ (gram @ own))
    squares, turns = xp.linalg.eigh(own.T @ gram @ own)
    dropped = int((squares <= DEPENDENT).sum())
    return own @ (turns[:, dropped:] * squares[dropped:] ** -0.5)
