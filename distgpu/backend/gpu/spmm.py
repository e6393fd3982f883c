"""A sparse matrix times a block of vectors. One warp has one row of a strip of the columns."""

import cupy as cp
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.protocol import COLUMN_STEP, Array, Csr

STRIP, STEP = tl.constexpr(32), tl.constexpr(COLUMN_STEP)
ENTRIES = tl.constexpr(16)
"""With as many entries as a warp has threads, Triton would shuffle the vectors to meet them."""


@Kernel
def _spmm(
    out: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    less: tl.tensor,
    plus: tl.tensor,
    factors: tl.tensor,
    steps: tl.tensor,
    strips: tl.tensor,
    GATHERS: tl.constexpr,
) -> None:
    """The width is given in steps, from which the compiler knows that rows are aligned."""
    row, width = (tl.program_id(0) // strips.to(tl.int32)).to(tl.int64), steps * STEP
    strip = tl.program_id(0) % strips.to(tl.int32) * STRIP + tl.arange(0, STRIP)
    inside, places = strip < width, row * width + strip
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    rest = tl.full((STRIP,), 0, out.dtype.element_ty)
    if plus is not None:
        rest = tl.load(plus + places, inside) * tl.load(factors + strip, inside)
    if less is not None:
        rest -= tl.load(less + places, inside)
    sums = tl.full((ENTRIES, STRIP), 0, out.dtype.element_ty)
    for first in range(start, end, GATHERS * ENTRIES):
        for gather in tl.static_range(GATHERS):
            entries = tl.arange(0, ENTRIES)[:, None] + gather * ENTRIES + first
            exists = entries < end
            others = tl.load(columns + entries, exists, 0)
            values = tl.load(x + others * width + strip[None, :], exists & inside[None, :], 0)
            sums += tl.load(weights + entries, exists, 0) * values
    tl.store(out + places, rest + tl.sum(sums, 0), inside)


def spmm(
    matrix: Csr,
    x: Array,
    less: Array | None = None,
    plus: Array | None = None,
    factors: Array | None = None,
) -> Array:
    count, width = len(matrix.offsets) - 1, x.shape[1]
    out, strips = cp.empty((count, width), x.dtype), ceil_div(width, STRIP.value)
    _spmm(
        count * strips,
        *(out, *matrix, x, less, plus, factors, width // COLUMN_STEP, strips),
        GATHERS=8 // x.itemsize,
        num_warps=1,
    )
    return out
