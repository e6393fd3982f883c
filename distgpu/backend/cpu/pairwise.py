"""Whole matrices from float64 products, with the entries that those cannot settle measured."""

import numpy as np

from distgpu.backend.cpu.device import compiled, one_a_thread, side_by_side
from distgpu.backend.cpu.finite import require_finite
from distgpu.backend.cpu.reference import reference
from distgpu.backend.cpu.screen import Frame, squared_length
from distgpu.backend.cpu.sum_terms import with_term
from distgpu.backend.metrics import Finish, Metric
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Rows
from distgpu.backend.terms import radial

TILE_ROWS, TILE_OTHERS, LEAST_SIDE = 192, 1536, 48
"""Products have one shape, of whole BLAS kernels, so that no row's place changes its bits."""
SMALLEST_SQUARE = 2.0**-900
"""A smaller one may have lost digits to underflow."""


def tile_shape(length: int) -> tuple[int, int]:
    """It cuts so many other rows into the fewest tiles, with the least padding."""
    tiles = -(-length // TILE_OTHERS)
    columns = -(-length // (tiles * LEAST_SIDE)) * LEAST_SIDE
    return TILE_ROWS, columns


@compiled
def _move(values: np.ndarray, origin: np.ndarray, moved: np.ndarray, squares: np.ndarray) -> None:
    for row in range(len(values)):
        for column in range(len(origin)):
            moved[row, column] = values[row, column] - origin[column]
        squares[row] = squared_length(moved[row])


class _Side:
    """One tile of rows at a time, in float64 and about an origin."""

    def __init__(self, rows: Rows, origin: np.ndarray, size: int) -> None:
        self._rows, self._origin, self._start = rows, origin, -1
        self.values, self.squares = np.zeros((size, len(origin))), np.empty(0)

    def load(self, start: int) -> None:
        """A short tile is padded with what the last one left, which reaches no entry."""
        if start == self._start:
            return
        ids = slice(start, start + len(self.values))
        values, units = self._rows.values[ids], self._rows.units
        self._start, self.squares = start, np.empty(len(values))
        _move(values, self._origin, self.values, self.squares)
        if units is not None:
            # Rows with no direction are left to the reference.
            self.squares[units[ids, 1] == 0] = np.nan


@compiled
def _to_distances(
    products: np.ndarray,
    x_squares: np.ndarray,
    y_squares: np.ndarray,
    trusted: float,
    root: bool,
    factor: float,
    is_unsure: np.ndarray,
) -> None:
    """Overwrite the products, and mark those whose digits may be lost."""
    for row in range(len(x_squares)):
        values, marks, x_square = products[row], is_unsure[row], x_squares[row]
        for other in range(len(y_squares)):
            size = x_square + y_squares[other]
            square = size - 2 * values[other]
            marks[other] = not ((square > size * trusted + SMALLEST_SQUARE) & (square < np.inf))
            values[other] = np.sqrt(square) if root else square * factor


term = radial
"""Each copy of `_finish` has its own."""


def _finish(values: np.ndarray, gamma: float, coef0: float, degree: float) -> None:
    for entry in range(len(values)):
        values[entry] = term(values[entry], gamma, coef0, degree)


def pairwise(rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> np.ndarray:
    (count, width), length = rows.values.shape, len(others.values)
    require_finite(rows, others)
    out = np.empty((count, length), rows.precision.dtype)
    origin = np.zeros(width) if metric.product else Frame.around(others).origin.astype(float)
    # The share of two rows' squared lengths under which cancellation may cost too many digits.
    trusted = (width + 4) * 2.0**-52 / (2.0**-31 if rows.precision == FLOAT64 else 2.0**-25)
    height, columns = shape = tile_shape(length)
    sides = one_a_thread(lambda: (_Side(rows, origin, height), _Side(others, origin, columns)))
    entries = one_a_thread(lambda: (np.empty(shape), np.empty(height * columns, bool)))

    def measure(x_start: int, y_start: int) -> None:
        part = out[x_start : x_start + height, y_start : y_start + columns]
        (x, y), (values, marks) = sides(), entries()
        x.load(x_start)
        y.load(y_start)
        with np.errstate(all="ignore"):
            np.matmul(x.values, y.values.T, out=values)
            if not metric.product:
                is_unsure = marks[: part.size].reshape(part.shape)
                _to_distances(
                    values, x.squares, y.squares, trusted, metric.root, metric.factor, is_unsure
                )
                if is_unsure.any():
                    i, j = np.divmod(np.flatnonzero(is_unsure), part.shape[1])
                    values[i, j] = reference(rows, others, i + x_start, j + y_start, metric)
            if finish is not None:
                with_term(_finish, finish.function)(values[: len(part)].ravel(), *finish[1:])
            part[...] = values[: len(part), : part.shape[1]]

    tiles = [(x, y) for y in range(0, length, columns) for x in range(0, count, height)]
    side_by_side(measure, tiles, one_blas_thread=True)
    return out
