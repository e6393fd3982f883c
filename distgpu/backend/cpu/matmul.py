"""A dense product on several threads, whose bits are those that one thread gives."""

import numpy as np

from distgpu.backend.cpu.device import side_by_side

PARTS, LEAST_SIDE = 16, 256


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """It is cut along the rows, or if the product is small beside its factors, along the sum."""
    (count, depth), width = left.shape, right.shape[1]
    cuts_sum = depth >= PARTS * max(count, width)
    length = depth if cuts_sum else count
    step = max(LEAST_SIDE, -(-length // PARTS))
    parts = [(start, start + step) for start in range(0, length, step)]
    if cuts_sum:
        products = side_by_side(lambda a, b: left[:, a:b] @ right[a:b], parts, one_blas_thread=True)
        return sum(products[1:], products[0])
    out = np.empty((count, width), left.dtype)
    side_by_side(lambda a, b: np.matmul(left[a:b], right, out[a:b]), parts, one_blas_thread=True)
    return out
