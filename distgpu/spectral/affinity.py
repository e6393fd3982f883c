"""What the algorithm needs of a graph's weights, and those that are held as a sparse matrix."""

from typing import Protocol

from distgpu.backend.protocol import Array
from distgpu.spectral.filtering import filtered
from distgpu.spectral.matrix import Matrix, laplacian_of


class Laplacian(Protocol):
    """The normalised one, whose eigenvalues are from 0 to 2."""

    easy_cut: float
    """While the block's highest eigenvalue is above this, `easily_corrected` serves."""

    def times(self, x: Array) -> Array: ...

    def easily_corrected(self, residuals: Array, values: Array) -> Array:
        """Directions in which vectors with these residuals and eigenvalues can improve."""

    def sparse(self) -> Matrix:
        """Itself, or a matrix that is much like it."""


class Affinity(Protocol):
    """Symmetric and not negative, with a diagonal of zeros. All the workers call it together."""

    def degrees(self) -> Array: ...

    def times(self, x: Array) -> Array: ...

    def least_label(self, labels: Array) -> Array:
        """For each row, the lowest uint64 label among itself and those that it is linked to."""

    def laplacian(self, degrees: Array, roots: Array) -> Laplacian: ...


class SparseLaplacian:
    easy_cut = 2e-3

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self.times = matrix, matrix.times

    def easily_corrected(self, residuals: Array, values: Array) -> Array:
        return filtered(self._matrix, residuals, values)

    def sparse(self) -> Matrix:
        return self._matrix


class SparseAffinity:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self.times, self.degrees = matrix, matrix.times, matrix.row_sums

    def least_label(self, labels: Array) -> Array:
        return self._matrix.least(self._matrix.at_columns(labels))

    def laplacian(self, degrees: Array, roots: Array) -> SparseLaplacian:
        return SparseLaplacian(laplacian_of(self._matrix, degrees, roots))
