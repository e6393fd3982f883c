"""What turns a pair's sum into its entry, for dense and sparse rows alike."""

import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import from_bits, quotient, square_root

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


@triton.jit
def as_kernel(values: tl.tensor, numbers: tl.tuple, FINISH: tl.constexpr) -> tl.tensor:
    """A Gram kernel's entries, if there is one. `numbers` are the bits of its parameters."""
    REAL: tl.constexpr = values.dtype
    if FINISH is not None:
        gamma, coef0 = from_bits(numbers[0], REAL), from_bits(numbers[1], REAL)
        values = FINISH(values, gamma, coef0, from_bits(numbers[2], REAL))
    return values
