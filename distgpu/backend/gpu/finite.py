"""Find NaN and infinity, at the speed of reading."""

from functools import cache

import cupy as cp
import numpy as np
import triton.language as tl

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.protocol import Array

BLOCK = tl.constexpr(2048)


@Kernel
def _find_non_finite(
    from_end: tl.tensor, bits: tl.tensor, exponent: tl.tensor, count: tl.tensor
) -> None:
    first, places = tl.cast(tl.program_id(0), tl.int64) * BLOCK, tl.arange(0, BLOCK)
    tile = tl.load(bits + first + places, places < count - first, 0)
    place = tl.min(tl.where(~tile & exponent.to(tile.dtype) == 0, places, BLOCK))
    if place < BLOCK:
        tl.atomic_max(from_end, count - first - place, sem="relaxed")


@cache
def _as_integers(dtype: np.dtype) -> tuple[np.dtype, int]:
    """The type that holds a float's bits, and those of its exponent."""
    integer = np.dtype(f"i{dtype.itemsize}")
    return integer, np.array(np.inf, dtype).view(integer).item()


def find_non_finite(values: Array) -> int | None:
    if values.dtype.kind in "iu":
        return None
    from_end, (integer, exponent) = cp.zeros(1, np.int64), _as_integers(values.dtype)
    _find_non_finite(
        ceil_div(values.size, BLOCK.value), from_end, values.view(integer), exponent, values.size
    )
    return values.size - found if (found := to_host(from_end).item()) else None
