"""A sparse matrix times a block of vectors."""

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.protocol import Csr


@compiled
def _add_rows(
    out: np.ndarray, offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray, x: np.ndarray
) -> None:
    for row in range(len(out)):
        total = out[row]
        for entry in range(offsets[row], offsets[row + 1]):
            weight, other = weights[entry], x[columns[entry]]
            for column in range(len(total)):
                total[column] += weight * other[column]


def spmm(
    matrix: Csr,
    x: np.ndarray,
    less: np.ndarray | None = None,
    plus: np.ndarray | None = None,
    factors: np.ndarray | None = None,
) -> np.ndarray:
    offsets, columns, weights = matrix
    out = np.zeros((len(offsets) - 1, x.shape[1]), x.dtype)

    def multiply(start: int, stop: int) -> None:
        own = out[start:stop]
        if plus is not None and factors is not None:
            np.multiply(plus[start:stop], factors, out=own)
        if less is not None:
            own -= less[start:stop]
        _add_rows(own, offsets[start : stop + 1], columns, weights, x)

    side_by_side(multiply, blocks(len(out), x.shape[1] * (1 + len(columns) // len(offsets)) // 4))
    return out
