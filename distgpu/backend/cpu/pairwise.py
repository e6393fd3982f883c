"""Whole matrices from float64 products, with the entries that those cannot settle measured."""

from itertools import product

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


def _origin(others: Rows, metric: Metric) -> np.ndarray:
    if metric.product:
        return np.zeros(others.values.shape[1])
    return Frame.around(others).origin.astype(float)


def _to_entries(
    part: np.ndarray,
    products: np.ndarray,
    marks: np.ndarray,
    sides: tuple[Rows, Rows],
    squares: tuple[np.ndarray, np.ndarray],
    metric: Metric,
    finish: Finish | None,
) -> None:
    """Fill a part of a matrix from the products of its two sides, which may be padded."""
    if not metric.product:
        width, is_double = sides[0].values.shape[1], sides[0].precision == FLOAT64
        # The share of two rows' squared lengths under which cancellation may cost too many digits.
        trusted = (width + 4) * 2.0**-52 / (2.0**-31 if is_double else 2.0**-25)
        is_unsure = marks[: part.size].reshape(part.shape)
        _to_distances(products, *squares, trusted, metric.root, metric.factor, is_unsure)
        if is_unsure.any():
            i, j = np.divmod(np.flatnonzero(is_unsure), part.shape[1])
            products[i, j] = reference(*sides, i, j, metric)
    if finish is not None:
        with_term(_finish, finish.function)(products[: len(part)].ravel(), *finish[1:])
    part[...] = products[: len(part), : part.shape[1]]


def pairwise(rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> np.ndarray:
    count, length = len(rows.values), len(others.values)
    require_finite(rows, others)
    out, origin = np.empty((count, length), rows.precision.dtype), _origin(others, metric)
    height, columns = shape = tile_shape(length)
    sides = one_a_thread(lambda: (_Side(rows, origin, height), _Side(others, origin, columns)))
    entries = one_a_thread(lambda: (np.empty(shape), np.empty(height * columns, bool)))

    def measure(x_start: int, y_start: int) -> None:
        down, across = slice(x_start, x_start + height), slice(y_start, y_start + columns)
        (x, y), (values, marks) = sides(), entries()
        x.load(x_start)
        y.load(y_start)
        tile = (rows.take(down), others.take(across)), (x.squares, y.squares)
        with np.errstate(all="ignore"):
            np.matmul(x.values, y.values.T, out=values)
            _to_entries(out[down, across], values, marks, *tile, metric, finish)

    tiles = [(x, y) for y in range(0, length, columns) for x in range(0, count, height)]
    side_by_side(measure, tiles, one_blas_thread=True)
    return out


class Gram:
    """All the rows are moved once, and then meet a few of their own at a time, in low tiles."""

    def __init__(self, rows: Rows, metric: Metric, finish: Finish | None, most: int) -> None:
        self._rows, self._metric, self._finish = rows, metric, finish
        length, self._columns = len(rows.values), tile_shape(len(rows.values))[1]
        self._moved = _Side(rows, _origin(rows, metric), length + -length % self._columns)
        self._moved.load(0)

    def lines(self, ids: np.ndarray) -> np.ndarray:
        rows, moved, length = self._rows, self._moved, len(self._rows.values)
        out = np.empty((len(ids), length), rows.precision.dtype)

        def measure(x_start: int, y_start: int) -> None:
            down = slice(x_start, x_start + LEAST_SIDE)
            own, across = ids[down], slice(y_start, y_start + self._columns)
            squares = moved.squares[own], moved.squares[across]
            tile = (rows.take(own), rows.take(across)), squares
            with np.errstate(all="ignore"):
                values = moved.values[np.resize(own, LEAST_SIDE)] @ moved.values[across].T
                marks = np.empty(values.size, bool)
                _to_entries(out[down, across], values, marks, *tile, self._metric, self._finish)

        starts = range(0, len(ids), LEAST_SIDE), range(0, length, self._columns)
        side_by_side(measure, list(product(*starts)), one_blas_thread=True)
        return out
