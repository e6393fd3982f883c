"""What turns a pair's sum into its entry, for dense and sparse rows alike."""

from typing import Any

import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits, quotient, square_root
from distgpu.backend.gpu.fitted import fitted
from distgpu.backend.metrics import Finish
from distgpu.backend.precision import Precision
from distgpu.backend.terms import radial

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


def kernel_function(finish: Finish | None, precision: Precision) -> Any:
    return finish and fitted(finish.function, precision)


def kernel_numbers(finish: Finish | None, precision: Precision) -> list[int]:
    if finish is None:
        return [0] * 3
    if finish.function is radial:  # whose fit takes the rest of gamma in place of a coef0
        finish = finish._replace(coef0=finish.gamma - float(precision.dtype.type(finish.gamma)))
    return [as_bits(number, precision) for number in finish[1:]]


@triton.jit
def as_kernel(values: tl.tensor, numbers: tl.tuple, FINISH: tl.constexpr) -> tl.tensor:
    """A Gram kernel's entries, if there is one, from its `kernel_numbers` and `kernel_function`."""
    REAL: tl.constexpr = values.dtype
    if FINISH is not None:
        gamma, coef0 = from_bits(numbers[0], REAL), from_bits(numbers[1], REAL)
        values = FINISH(values, gamma, coef0, from_bits(numbers[2], REAL))
    return values
