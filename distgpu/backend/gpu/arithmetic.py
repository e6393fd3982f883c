"""The functions of `backend.terms`, with Triton's operations in place of NumPy's."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from distgpu.backend.precision import Precision
from distgpu.backend.terms import Real, fingerprint, rebound

MOST_SQUARED_DEGREE, LOG2_E = tl.constexpr(1024), tl.constexpr(math.log2(math.e))


# The interpreter replaces the names in `tl` while it runs, so they are looked up only then.
@triton.jit
def _absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def _where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, chosen, otherwise)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def positive_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.log2(base) * exponent)


@triton.jit
def _power(base: tl.tensor, degree: tl.tensor) -> tl.tensor:
    """For one degree, of 0 or more. Squaring is faster than a logarithm, and loses less."""
    is_whole = tl.floor(degree) == degree
    if is_whole & (degree <= MOST_SQUARED_DEGREE):
        result, bits = tl.full(base.shape, 1, base.dtype), degree.to(tl.int32)
        while bits > 0:
            result = tl.where((bits & 1) == 1, result * base, result)
            base *= base
            bits >>= 1
    else:
        result = positive_power(tl.where(is_whole, tl.abs(base), base), degree)
        result = tl.where((base < 0) & (tl.floor(degree * 0.5) * 2 != degree), -result, result)
    return result


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the exponentials cancel, it is a Pade approximant. The library's branches."""
    is_large = tl.abs(x) >= (0.125 if x.dtype == tl.float64 else 0.5)
    square, decay = x * x, tl.exp2(tl.minimum(x * (-2 * LOG2_E), 100.0))
    above = tl.where(is_large, 1 - decay, x * tl.fma(square + 105, square, 945.0))
    below = tl.where(is_large, 1 + decay, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0))
    return above / below if x.dtype == tl.float64 else libdevice.fast_dividef(above, below)


_NAMES = {
    "tl": tl,
    "Real": tl.tensor,
    "absolute": _absolute,
    "where": _where,
    "exp": _exp,
    "log": _log,
    "power": _power,
    "tanh": _tanh,
}


@cache
def jitted(function: Callable[..., Real]) -> Any:
    """A Triton function, for a kernel to take as a constant of its own and call on tiles.

    Triton's cache then knows it by its source. On a card its float32 divisions are not correctly
    rounded, so x / x need not be 1.
    """
    copy = rebound(function, _NAMES)
    copy.__qualname__ = fingerprint(function)
    result = triton.jit(copy)
    # No module holds it, so a launch that names it could not otherwise be pickled.
    result.__reduce_ex__ = lambda protocol: (jitted, (function,))
    return result


def as_bits(number: float, precision: Precision) -> int:
    """A kernel takes no floats, and an array of one would cost a copy to the device."""
    with np.errstate(over="ignore"):
        return int(precision.dtype.type(number).view(f"i{precision.dtype.itemsize}"))


@triton.jit
def from_bits(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int64 if tl.float64 == REAL else tl.int32).to(REAL, bitcast=True)
