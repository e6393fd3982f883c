"""The arithmetic of each metric and Gram kernel, written once for every backend.

As they stand these are NumPy functions. A backend compiles them with its own operations in place
of NumPy's, so they use nothing but operators, the operations below and the names imported here.
"""

import inspect
import zlib
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from numpy import absolute, exp, log, power, tanh, where

Real: TypeAlias = Any
"""A number, an array or a tile."""


def rebound(function: Callable[..., Real], names: Mapping[str, Any]) -> Callable[..., Real]:
    """A copy of a function in which some global names mean something else."""
    return FunctionType(function.__code__, {**function.__globals__, **names})


def fingerprint(function: Callable[..., Real], *helpers: ModuleType) -> str:
    """For the name of compiled code, whose cache would not notice a change in these sources."""
    source = inspect.getsource(function) + "".join(map(inspect.getsource, helpers))
    return f"{function.__name__}_{zlib.crc32(source.encode()):x}"


# Operations that each backend has its own form of


def fma(x: Real, y: Real, z: Real) -> Real:
    """A backend may round it once."""
    return x * y + z


def log_ratio(x: Real, y: Real) -> Real:
    """For shares, or sums of two. A backend keeps exponents apart, so small ones lose no digits."""
    return log(x) - log(y)


def scale_for(x: Real, y: Real) -> Real:
    """A power of two that keeps a pair's sum in range. A small x cannot take it out."""
    return where(absolute(x) > 1, 0.5, 1.0)


def share_of(part: Real, whole: Real) -> Real:
    """`whole` is in the range that the backend's `scale_for` keeps."""
    return part / whole


# What one column adds to a distance


def gap(x: Real, y: Real) -> Real:
    return absolute(x - y)


def span(x: Real, y: Real) -> Real:
    return absolute(x + y)


def squared_gap(x: Real, y: Real) -> Real:
    return (x - y) * (x - y)


def product(x: Real, y: Real) -> Real:
    return x * y


def plus(x: Real, y: Real) -> Real:
    return x + y


def relative_gap(x: Real, y: Real) -> Real:
    scale = scale_for(x, y)
    size = fma(absolute(y), scale, absolute(x * scale))
    size_or_one = fma(where(x == 0, 1.0, 0.0), where(y == 0, 1.0, 0.0), size)
    return share_of(absolute(fma(y, -scale, x * scale)), size_or_one)


def relative_entropy(x: Real, y: Real) -> Real:
    """x log(x / y) - x + y. Over shares the last two sum to 0, and undo the shares' rounding."""
    excess, t = x - y, log_ratio(x, y)
    # Where the parts cancel, it is the series of (x - y) (t / (1 - exp(-t)) - 1).
    square = t * t
    series = t * fma(t, fma(square, fma(square, 1 / 30240, -1 / 720), 1 / 12), 0.5)
    return where(x > 0, where(absolute(t) < 1 / 3, excess * series, fma(x, t, -excess)), y)


def entropy_to_mean(x: Real, y: Real) -> Real:
    """Only the logarithm of x + y is new for each pair."""
    first, second = x * log_ratio(x + x, x + y), y * log_ratio(y + y, x + y)
    return (where(x > 0, first, 0.0) + where(y > 0, second, 0.0)) * 0.5


def differ(x: Real, y: Real) -> Real:
    return where(x != y, 1.0, 0.0)


def either(x: Real, y: Real) -> Real:
    return x + y - x * y


def not_both(x: Real, y: Real) -> Real:
    return 1 - x * y


# What a Gram kernel makes of a product, or of a squared distance


def polynomial(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    return power(fma(gamma, value, coef0), degree)


def radial(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    return exp(-gamma * value)


def sigmoid(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    return tanh(fma(gamma, value, coef0))
