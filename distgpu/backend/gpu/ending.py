"""What turns a pair's sum of terms into its distance, for dense and sparse rows alike."""

import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import quotient, square_root

LARGEST_ORDER = 2.0**100
"""A higher one gives the same distances, and may not fit in float32."""


@triton.jit
def finished(
    sums: tl.tensor, divisors: tl.tensor, width: tl.tensor, MEAN: tl.constexpr, ROOT: tl.constexpr
) -> tl.tensor:
    """A quotient is NaN if either of its sums overflowed."""
    if divisors is not None:
        quotients = tl.fma(tl.maximum(sums, divisors), 0.0, quotient(sums, divisors))
        sums = tl.where(sums == 0, 0.0, quotients)
    if MEAN:
        sums = quotient(sums, tl.full(sums.shape, 0, sums.dtype) + width.to(sums.dtype))
    if ROOT:
        sums = square_root(tl.maximum(sums, 0.0))
    return sums
