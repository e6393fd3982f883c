"""The functions of `backend.terms` on float64 numbers, in forms that Numba turns into SIMD code.

A call to the C library's `log` or `pow` would make a loop take one number at a time.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba import extending

from distgpu.backend.terms import fma, rebound, scale_for, share_of

_inlined: Callable[..., Any] = partial(numba.njit, forceinline=True, error_model="numpy")
_intrinsic: Any = extending.intrinsic

LN_2 = math.log(2)
FRACTION_BITS, BIAS = 52, 1023
ROOT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
LIFT = 54
"""This power of two makes any positive number a normal one."""
ATANH_SERIES = tuple(2 / n for n in range(19, 0, -2))
EXP2_SERIES = tuple(LN_2**n / math.factorial(n) for n in range(13, 0, -1))
LOWEST_LOG = -1076 * LN_2
"""Its exponential rounds to 0."""
ROUNDING = 1.5 * 2.0**FRACTION_BITS
"""Adding it leaves the nearest whole number in a sum's last bits."""
SQUARINGS = 4


@_intrinsic
def _same_bits(context: Any, number: Any) -> Any:
    """A float64 as an int64, or the reverse."""
    target = numba.int64 if number == numba.float64 else numba.float64

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(number), generate


@_intrinsic
def fused(context: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z with one rounding on any processor, as on a GPU."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return x(x, x, x), generate


@_inlined
def _where(condition: bool, chosen: float, otherwise: float) -> float:
    return chosen if condition else otherwise


@_inlined(fastmath={"contract"})
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = coefficients[0]
    for place in range(1, len(coefficients)):
        total = total * x + coefficients[place]
    return total


@_inlined
def _log_parts(x: float) -> tuple[float, float]:
    """The exponent of the power of two that is nearest to `x`, and the logarithm of the rest."""
    lift = _where(x < 1, LIFT, 0)
    bits = _same_bits(x * _where(x < 1, 2.0**LIFT, 1.0))
    exponent = (bits - ROOT_HALF_BITS) >> FRACTION_BITS
    rest = _same_bits(bits - (exponent << FRACTION_BITS))
    ratio = (rest - 1) / (rest + 1)
    whole = _where(x > 0, np.float64(np.int32(exponent - lift)), -np.inf)
    return whole, ratio * _polynomial(ATANH_SERIES, ratio * ratio)


@_inlined
def _log_ratio(x: float, y: float) -> float:
    (x_whole, x_rest), (y_whole, y_rest) = _log_parts(x), _log_parts(y)
    return (x_whole - y_whole) * LN_2 + (x_rest - y_rest)


@_inlined
def _exp_parts(x: float) -> tuple[float, float]:
    """For x <= 0, a power of two and a small rest, with exp(x) = power * (1 + rest)."""
    exponent = _where(x < LOWEST_LOG, LOWEST_LOG, x) * (1 / LN_2)
    rounded = exponent + ROUNDING
    lifted = _same_bits((_same_bits(rounded) + BIAS + LIFT) << FRACTION_BITS)
    fraction = exponent - (rounded - ROUNDING)
    return lifted * 2.0**-LIFT, fraction * _polynomial(EXP2_SERIES, fraction)


@_inlined
def _exp(x: float) -> float:
    power, rest = _exp_parts(x)
    return power * (1 + rest)


@_inlined
def _tanh(x: float) -> float:
    power, rest = _exp_parts(-2 * abs(x))
    less_one = power * rest + (power - 1)
    return math.copysign(less_one / (2 + less_one), x)


@_inlined
def _power(base: float, degree: float) -> float:
    if degree >= 1 << SQUARINGS or degree != np.floor(degree):
        return base**degree
    result = 1.0
    for bit in range(SQUARINGS):
        result, base = result * _where(int(degree) >> bit & 1, base, 1.0), base * base
    return result


@_inlined
def share_power(part: float, largest: float, order: float) -> float:
    """(part / largest)^order, for 0 <= part <= largest."""
    return _exp(-abs(_log_ratio(part, largest)) * order)


_NAMES = {
    "where": _where,
    "fma": _inlined(fma),
    "log_ratio": _log_ratio,
    "scale_for": _inlined(rebound(scale_for, {"where": _where})),
    "share_of": _inlined(share_of),
    "exp": _exp,
    "tanh": _tanh,
    "power": _power,
}


@cache
def on_numbers(function: Callable[..., float]) -> Callable[..., float]:
    return _inlined(rebound(function, _NAMES))
