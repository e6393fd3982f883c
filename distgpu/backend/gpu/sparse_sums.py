"""What the sparse kernels share: the sum that they take, its norms and its ending."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import (
    as_bits,
    from_bits,
    positive_power,
    quotient,
    square_root,
)
from distgpu.backend.gpu.ending import (
    LARGEST_ORDER,
    as_kernel,
    finished,
    kernel_function,
    kernel_numbers,
)
from distgpu.backend.gpu.rows import INFINITY
from distgpu.backend.metrics import Finish, Terms
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array

ANY_ORDER = 0
"""As a kernel's `NORM`, one that is not 1, 2 or infinity, and so is an argument."""


class Sum(NamedTuple):
    """A sum over each pair's columns, and what is made of it."""

    terms: Terms
    precision: Precision
    width: int = 0
    """The columns that neither row has count too, up to so many in all."""
    divisors: Array | None = None
    finish: Finish | None = None
    means: tuple[Array | None, Array | None] = (None, None)

    @property
    def order(self) -> int:
        return as_bits(min(self.terms.norm, LARGEST_ORDER), self.precision)

    @property
    def norm(self) -> float:
        return self.terms.norm if self.terms.norm in (1, 2, math.inf) else ANY_ORDER

    def bare(self) -> "Sum":
        """Over the stored values alone, with nothing made of it."""
        return Sum(Terms(self.terms.term, norm=self.terms.norm), self.precision)

    def last_arguments(self) -> tuple[Any, ...]:
        numbers = kernel_numbers(self.finish, self.precision)
        return self.width, self.order, self.divisors, *self.means, *numbers

    def constants(self) -> dict[str, Any]:
        finish = kernel_function(self.finish, self.precision)
        mean, root = self.terms.mean, self.terms.root
        return {"NORM": self.norm, "MEAN": mean, "ROOT": root, "FINISH": finish}


@triton.jit
def raised(term: tl.tensor, largest: tl.tensor, order: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """Powers are taken of shares of the largest term, so that none over- or underflows."""
    share = quotient(term, largest)
    return share * share if NORM == 2 else positive_power(share, from_bits(order, share.dtype))


@triton.jit
def norm_of(
    total: tl.tensor, largest: tl.tensor, order: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    if NORM == 2:
        result = largest * square_root(total)
    else:
        half = positive_power(total, 0.5 / from_bits(order, total.dtype))
        result = largest * half * half
    return tl.where((largest > 0) & (largest < INFINITY), result, largest)


@triton.jit
def without_means(sums: tl.tensor, gaps: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Sums of squared gaps between centred rows, from the uncentred ones and their means' gaps."""
    return tl.maximum(tl.fma(gaps * width.to(gaps.dtype), -gaps, sums), 0.0)


@triton.jit
def entries(
    sums: tl.tensor,
    divisors: tl.tensor,
    width: tl.tensor,
    numbers: tl.tuple,
    MEAN: tl.constexpr,
    ROOT: tl.constexpr,
    FINISH: tl.constexpr,
) -> tl.tensor:
    """What the matrix holds for these sums."""
    return as_kernel(finished(sums, divisors, width, MEAN, ROOT), numbers, FINISH)


@triton.jit
def first_at_least(
    rising: tl.tensor, low: tl.tensor, high: tl.tensor, keys: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    """Bisects ranges, none of which is longer than `longest`."""
    while longest > 0:
        middle = (low + high) >> 1
        is_below = tl.load(rising + middle, low < high, keys) < keys
        low, high = tl.where(is_below, middle + 1, low), tl.where(is_below, high, middle)
        longest >>= 1
    return low
