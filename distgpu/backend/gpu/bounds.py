"""What a row remembers between rounds: bounds on its distances, and perhaps a shortlist.

Distances are in the frame's units. Each array has four values a row, which is one wide access.
"""

from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.sketch import square_error
from distgpu.backend.protocol import Array

NOBODY = tl.constexpr(-1)
GROW = tl.constexpr(1 + 2.0**-17)
"""Covers the rounding of the bounds, of the drift, and of the reference distance."""


class Bounds(NamedTuple):
    own: Array = None
    """An upper bound on the distance to the row's centre; an estimate of it, which is no larger;
    a lower bound on the distance to every unlisted centre; and the row's squared length."""
    shortlists: Array = None
    """The row's four best centres. Without this array, its own centre alone counts as listed."""
    lows: Array = None
    """A lower bound on the distance to each of those."""

    @classmethod
    def empty(cls, count: int, shortlists: bool) -> "Bounds":
        dtypes = (np.float32, np.int32, np.float32) if shortlists else (np.float32,)
        return cls(*(cp.empty((count, 4), dtype) for dtype in dtypes))


@triton.jit
def at_least(scores: tl.tensor, squares: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The shortest distance that upper bounds on scores allow."""
    return tl.sqrt(tl.maximum(squares * (1 - square_error(FORM)) - 2 * scores, 0.0))


@triton.jit
def quads(array: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return array + ids[:, None] * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def pack(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (a.shape[0], 4))


@triton.jit
def unpack(quad: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(quad, (quad.shape[0], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d
