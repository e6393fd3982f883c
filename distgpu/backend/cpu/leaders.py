"""Each row's two highest products with a set of centres."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import compiled

FUSED_WIDTH = 12
"""Up to this width, writing the products out costs more than BLAS saves in computing them."""
TILE_ROWS, GROUP = 256, 4


class Leaders(NamedTuple):
    labels: np.ndarray
    best: np.ndarray
    second: np.ndarray


@compiled(fastmath={"contract"})
def _fused(
    columns: tuple[np.ndarray, ...],
    centres: np.ndarray,
    labels: np.ndarray,
    best: np.ndarray,
    second: np.ndarray,
) -> None:
    """A tuple's length is part of its type, so the loop over columns is unrolled."""
    width = len(columns)
    tile = np.zeros(width * TILE_ROWS, np.float32)
    for start in range(0, len(labels), TILE_ROWS):
        count = min(TILE_ROWS, len(labels) - start)
        for column in range(width):
            values = columns[column][start:]
            for row in range(count):
                tile[column * TILE_ROWS + row] = values[row]
        tops = np.full(TILE_ROWS, -np.inf, np.float32)
        runners, winners = tops.copy(), np.zeros(TILE_ROWS, np.int32)
        for first in range(0, len(centres), GROUP):
            group = centres[first : first + GROUP].ravel()
            for row in range(TILE_ROWS):
                top, runner, winner = tops[row], runners[row], winners[row]
                for member in range(GROUP):
                    score = np.float32(0)
                    for column in range(width):
                        score += tile[column * TILE_ROWS + row] * group[member * width + column]
                    winner = np.int32(first + member) if score > top else winner
                    runner, top = max(runner, min(top, score)), max(top, score)
                tops[row], runners[row], winners[row] = top, runner, winner
        for row in range(count):
            labels[start + row] = winners[row]
            best[start + row], second[start + row] = tops[row], runners[row]


@compiled
def _down_columns(
    scores: np.ndarray, labels: np.ndarray, best: np.ndarray, second: np.ndarray
) -> None:
    """With a column for each row, every SIMD lane follows a row of its own."""
    labels[:], best[:], second[:] = 0, -np.inf, -np.inf
    for centre in range(len(scores)):
        for row in range(len(labels)):
            score, top = scores[centre, row], best[row]
            labels[row] = centre if score > top else labels[row]
            second[row], best[row] = max(second[row], min(top, score)), max(top, score)


def leaders(rows: np.ndarray, centres: np.ndarray) -> Leaders:
    """Both are float32. The rows' last column but one must be 1."""
    count, width = rows.shape
    found = Leaders(np.empty(count, np.int32), *np.empty((2, count), np.float32))
    if width <= FUSED_WIDTH:
        losers = np.zeros((-len(centres) % GROUP, width), np.float32)
        losers[:, -2] = -np.inf
        _fused(tuple(rows.T), np.vstack([centres, losers]), *found)
    else:
        _down_columns(centres @ rows.T, *found)
    return found
