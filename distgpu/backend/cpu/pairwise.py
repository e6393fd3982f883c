"""Whole matrices from float64 products, with the entries that those cannot settle measured."""

import numpy as np

from distgpu.backend.cpu.device import side_by_side
from distgpu.backend.cpu.reference import reference
from distgpu.backend.cpu.screen import Frame
from distgpu.backend.metrics import Finish, Metric
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Rows

TILE_ROWS, TILE_OTHERS, LEAST_OTHERS = 192, 1536, 48
"""Products have one shape, of whole BLAS kernels, so that no row's place changes its bits."""
SMALLEST_SQUARE = 2.0**-900
"""A smaller one may have lost digits to underflow."""


def pairwise(rows: Rows, others: Rows, metric: Metric, finish: Finish | None) -> np.ndarray:
    (count, width), length = rows.values.shape, len(others.values)
    out = np.empty((count, length), rows.precision.dtype)
    origin = 0.0 if metric.product else Frame.around(others).origin.astype(float)
    # The share of two rows' squared lengths under which cancellation may cost too many digits.
    trusted = (width + 4) * 2.0**-52 / (2.0**-31 if rows.precision == FLOAT64 else 2.0**-25)
    columns = min(TILE_OTHERS, -(-length // LEAST_OTHERS) * LEAST_OTHERS)

    def placed(values: np.ndarray, size: int) -> np.ndarray:
        tile = np.zeros((size, width))
        np.subtract(values, origin, out=tile[: len(values)], dtype=float)
        return tile

    def measure(x_start: int, y_start: int) -> None:
        part = out[x_start : x_start + TILE_ROWS, y_start : y_start + columns]
        x_ids, y_ids = slice(x_start, x_start + len(part)), slice(y_start, y_start + part.shape[1])
        with np.errstate(all="ignore"):
            x, y = placed(rows.values[x_ids], TILE_ROWS), placed(others.values[y_ids], columns)
            values = (x @ y.T)[: len(part), : part.shape[1]]
            if not metric.product:
                sizes = _squares(x[: len(part)])[:, None] + _squares(y[: part.shape[1]])
                values = sizes - 2 * values
                is_sure = (values > sizes * trusted + SMALLEST_SQUARE) & (values < np.inf)
                if rows.units is not None and others.units is not None:
                    is_sure &= rows.units[x_ids, 1:] * others.units[y_ids, 1] > 0
                values = np.sqrt(values) if metric.root else values * metric.factor
                i, j = np.nonzero(~is_sure)
                values[i, j] = reference(rows, others, i + x_start, j + y_start, metric)
            part[...] = values if finish is None else finish.function(values, *finish[1:])

    tiles = [(x, y) for x in range(0, count, TILE_ROWS) for y in range(0, length, columns)]
    side_by_side(measure, tiles, one_blas_thread=True)
    return out


def _squares(tile: np.ndarray) -> np.ndarray:
    return np.square(tile).sum(axis=1)
