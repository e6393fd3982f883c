"""The nearest word in each subspace, by a sum of squared differences in the columns' order."""

import numpy as np

from distgpu.backend.cpu.arithmetic import fused
from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.inverted import Codebooks, subspace_columns

TILE_ROWS, STEP = 128, 4
"""A tile's sums take so many columns at a time. Those that pad a subspace add nothing."""


@compiled
def _encode(
    residuals: np.ndarray,
    columns: np.ndarray,
    words: np.ndarray,
    codes: np.ndarray,
    errors: np.ndarray,
) -> None:
    """`words` is by subspace, word and column. Each SIMD lane follows a row of its own."""
    depth = columns.shape[1]
    tile = np.zeros(depth * TILE_ROWS, words.dtype)
    costs, best = np.empty(TILE_ROWS, words.dtype), np.empty(TILE_ROWS, words.dtype)
    winners = np.empty(TILE_ROWS, np.int32)
    for start in range(0, len(residuals), TILE_ROWS):
        count = min(TILE_ROWS, len(residuals) - start)
        for subspace in range(len(columns)):
            for slot in range(depth):
                column = columns[subspace, slot]
                for row in range(count):
                    tile[slot * TILE_ROWS + row] = (
                        residuals[start + row, column] if column >= 0 else 0
                    )
            best[:], winners[:], costs[:] = np.inf, 0, 0
            for code in range(words.shape[1]):
                for first in range(0, depth, STEP):
                    a, b = words[subspace, code, first], words[subspace, code, first + 1]
                    c, d = words[subspace, code, first + 2], words[subspace, code, first + 3]
                    for row in range(TILE_ROWS):
                        cost, place = costs[row], first * TILE_ROWS + row
                        for step, word in enumerate((a, b, c, d)):
                            gap = tile[np.uintp(place + step * TILE_ROWS)] - word
                            cost = fused(gap, gap, cost)
                        costs[row] = cost
                for row in range(TILE_ROWS):
                    cost, lowest = costs[row], best[row]
                    winners[row] = code if cost < lowest else winners[row]
                    best[row], costs[row] = cost if cost < lowest else lowest, 0
            for row in range(count):
                codes[start + row, subspace], errors[row + start, subspace] = (
                    winners[row],
                    best[row],
                )


def pq_encode(
    values: np.ndarray,
    centres: np.ndarray | None,
    labels: np.ndarray | None,
    books: Codebooks,
    errors: np.ndarray | None = None,
) -> np.ndarray:
    (count, width), real = values.shape, books.words.dtype
    columns = subspace_columns(width, books.subspaces, STEP)
    words = np.where(columns >= 0, books.words[:, columns] * books.scale, 0).swapaxes(0, 1).copy()
    codes = np.empty((count, books.subspaces), np.uint8)

    def encode(start: int, stop: int) -> None:
        residuals, own = values[start:stop].astype(real), np.empty(codes[start:stop].shape, real)
        with np.errstate(over="ignore"):
            if centres is not None and labels is not None:
                residuals -= centres[labels[start:stop]]
            residuals *= books.scale
        _encode(residuals, columns, words, codes[start:stop], own)
        if errors is not None:
            errors[:, start:stop] = own.T

    side_by_side(encode, blocks(count, 4 * width, TILE_ROWS))
    return codes
