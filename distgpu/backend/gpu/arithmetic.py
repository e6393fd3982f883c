"""The functions of `backend.terms`, with Triton's operations in place of NumPy's."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from distgpu.backend.gpu.rows import INFINITY
from distgpu.backend.precision import Precision
from distgpu.backend.terms import Real, fingerprint, rebound

MOST_SQUARED_DEGREE, LOG2_E = tl.constexpr(1024), tl.constexpr(math.log2(math.e))
LIFT = tl.constexpr(2.0**24)
"""It makes any positive float32 a normal one, and cancels in a ratio."""
ROOT_HALF_BITS = tl.constexpr(int(np.float32(0.5**0.5).view(np.int32)))
EXPONENT_BITS, LOG_OF_A_UNIT = tl.constexpr(-1 << 23), tl.constexpr(math.log(2) * 2.0**-23)


# The interpreter replaces the names in `tl` while it runs, so they are looked up only then.
@triton.jit
def _absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def _where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, chosen, otherwise)


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.fma(x, y, z)


@triton.jit
def _scale_for(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """It keeps the sum from 2^-126 to 2^126, where a card divides in one step."""
    return tl.minimum(tl.where(tl.abs(x) > 1, 0.125, LIFT), tl.where(tl.abs(y) > 1, 0.125, LIFT))


@triton.jit
def share_of(part: tl.tensor, whole: tl.tensor) -> tl.tensor:
    return part / whole if whole.dtype == tl.float64 else libdevice.fast_dividef(part, whole)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def _log_parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lifted float32's exponent, left where it is in its bits, and the log of the rest."""
    bits = (x * LIFT).to(tl.int32, bitcast=True)
    exponent = (bits - ROOT_HALF_BITS) & EXPONENT_BITS
    f = (bits - exponent).to(tl.float32, bitcast=True) - 1
    # A minimax fit of log(1 + f), within 7e-9.
    fit = tl.fma(tl.fma(tl.fma(f, 0.08733559, -0.14441857), f, 0.14979304), f, -0.16552338)
    fit = tl.fma(tl.fma(tl.fma(fit, f, 0.19953611), f, -0.2500249), f, 0.33334225)
    whole = tl.where(x > 0, exponent.to(tl.float32), -INFINITY)
    return whole, tl.fma(tl.fma(fit, f, -0.49999982) * f, f, f)


@triton.jit
def _log_ratio(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Each side's part is taken before the two are broadcast, so once for many pairs."""
    if x.dtype == tl.float64:
        result = tl.log(x) - tl.log(y)
    else:
        x_whole, x_rest = _log_parts(x)
        y_whole, y_rest = _log_parts(y)
        result = tl.fma(x_whole - y_whole, LOG_OF_A_UNIT, x_rest - y_rest)
    return result


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `tl.sqrt` is in float64 only."""
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, so that equal ratios of counts tie."""
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def positive_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.log2(base) * exponent)


@triton.jit
def share_power(share: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """For a sum whose root is taken, which undoes what a card's rough logarithm costs."""
    if share.dtype == tl.float64:
        result = positive_power(share, exponent)
    else:
        result = tl.exp2(libdevice.fast_log2f(share) * exponent)
    return result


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
    """As a small correction of 1 or -1, or near 0 of x by a Pade approximant. It has no branch."""
    is_large = tl.abs(x) >= (0.125 if x.dtype == tl.float64 else 0.5)
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    above = tl.where(is_large, decay, square * tl.fma(square, 14.0, 315.0))
    pade = tl.fma(tl.fma(square, -15.0, -420.0), square, -945.0)
    below = tl.where(is_large, tl.fma(decay, -0.5, -0.5), pade)
    base = tl.where(is_large, libdevice.copysign(tl.full(x.shape, 1, x.dtype), x), x)
    return tl.fma(base, share_of(above, below), base)


_NAMES = {
    "tl": tl,
    "Real": tl.tensor,
    "absolute": _absolute,
    "where": _where,
    "fma": _fma,
    "scale_for": _scale_for,
    "share_of": share_of,
    "exp": _exp,
    "log_ratio": _log_ratio,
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


@lru_cache
def as_bits(number: float, precision: Precision) -> int:
    """A kernel takes no floats, and an array of one would cost a copy to the device."""
    with np.errstate(over="ignore"):
        return int(precision.dtype.type(number).view(f"i{precision.dtype.itemsize}"))


@triton.jit
def from_bits(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int64 if tl.float64 == REAL else tl.int32).to(REAL, bitcast=True)
