"""A float32 matrix product whose every entry is an upper bound on a true score.

A score is x.c - |c|^2 / 2, or x.c for inner products, taken in a frame that puts the centres
around the origin at about unit size. docs/accuracy.md derives the bounds.
"""

from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import borrowing, compiled, frozen
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import NonFiniteError, Rows

SAMPLE_ROWS = 32
WILD = 2.0**40
"""Coordinates are clamped here, so that squares stay finite. A clamped row proves nothing."""
FLOOR = 2.0**-21
"""Added to lengths, to cover all that underflows."""
HUGE = 2.0**120


class Frame(NamedTuple):
    """An origin and a scale. They decide how much a screen proves, never what it finds."""

    origin: np.ndarray
    scale: float

    @classmethod
    def around(cls, rows: Rows, centred: bool = True) -> "Frame":
        """Take medians of a few rows, which outliers cannot move."""
        sample = rows.values[:: max(1, len(rows.values) // SAMPLE_ROWS)]
        if not np.isfinite(sample).all():
            raise NonFiniteError
        origin = np.sort(sample, axis=0)[len(sample) // 2] * centred
        spreads = np.sort(np.abs(sample / 2 - origin / 2).max(axis=1))
        spreads = spreads[spreads > 0]
        spread = float(spreads[(len(spreads) - 1) // 2]) if len(spreads) else 1.0
        least = 1 / (rows.precision.largest if rows.units is None else WILD)
        return cls(origin, 1 / max(spread, least))


@borrowing(fastmath={"reassoc"})
def squared_length(row: np.ndarray) -> float:
    total = 0.0
    for column in range(len(row)):
        total += np.float64(row[column]) ** 2
    return total


@compiled
def _place(
    values: np.ndarray, ids: np.ndarray, origin: np.ndarray, scale: float, limit: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows in a frame, with two spare columns; their squared lengths; which were clamped."""
    width = values.shape[1]
    placed = np.empty((len(ids), width + 2), np.float32)
    squares, wild = np.empty(len(ids)), np.empty(len(ids), np.bool_)
    for slot in range(len(ids)):
        row, out, clamped = values[ids[slot]], placed[slot, :width], 0
        for column in range(width):
            offset = row[column] - origin[column]
            clamped += not abs(offset) < limit
            out[column] = min(max(offset, -limit), limit) * scale
        squares[slot], wild[slot] = squared_length(out), clamped > 0
    return placed, squares, wild


def _place_checked(
    rows: Rows, ids: np.ndarray, frame: Frame
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    real = rows.precision.dtype.type
    limit = real(min(WILD / frame.scale, rows.precision.largest))
    placed, squares, wild = _place(frozen(rows.values), ids, frame.origin, real(frame.scale), limit)
    if not np.isfinite(rows.values[ids[wild]]).all():
        raise NonFiniteError
    return placed, squares, wild


class Screen:
    """Scores rows against one set of centres."""

    def __init__(
        self, centres: Rows, metric: Metric, frame: Frame, row_frame: Frame | None = None
    ) -> None:
        count, width = centres.values.shape
        self.row_frame = row_frame or frame
        self.rounding = (width + 16) * 2.0**-24 * 1.01
        placed, squares, wild = _place_checked(centres, np.arange(count), frame)
        if centres.units is not None:
            squares += (centres.units[:, 1] == 0) * frame.scale**2
        reach = np.sqrt(squares) + FLOOR
        if metric.product:
            # The reference rounds the uncentred products.
            offset = np.linalg.norm(frame.origin.astype(float) * frame.scale)
            reach += (reach + offset) * centres.precision.error / self.rounding
            wild |= ~(reach < WILD**1.5)
            bias, reach[wild], squares[:] = wild * HUGE, 1, 0
        else:
            bias = -squares / 2 * (1 - self.rounding)
        placed[:, width], placed[:, width + 1] = bias, reach
        self.placed, self.reach = placed, reach
        self.doubt = np.where(wild, np.inf, squares * self.rounding)

    def place(self, rows: Rows, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows whose products with `placed` bound their scores from above.

        With them come their squared lengths, infinite if they were clamped.
        """
        placed, squares, wild = _place_checked(rows, ids, self.row_frame)
        placed[:, -2], placed[:, -1] = 1, self._error(squares)
        squares[wild] = np.inf
        return placed, squares

    def least(self, scores: np.ndarray, squares: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Turn one upper bound for each row into a lower bound."""
        return scores - self.spread(squares) * self.reach[labels] - self.doubt[labels]

    def spread(self, squares: np.ndarray) -> np.ndarray:
        """How far each row's bounds lie apart, for each unit of a centre's reach."""
        return 2.01 * self._error(squares)

    def _error(self, squares: np.ndarray) -> np.ndarray:
        return (np.sqrt(squares) + FLOOR) * self.rounding


def at_most(scores: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The longest distance that lower bounds on scores allow."""
    return np.sqrt(squares * (1 + 2.0**-20) - 2 * scores)


def at_least(scores: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The shortest distance that upper bounds on scores allow."""
    return np.sqrt(np.maximum(squares * (1 - 2.0**-20) - 2 * scores, 0))
