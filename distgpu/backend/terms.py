"""The arithmetic of each metric and Gram kernel, written once for every backend.

As they stand these are NumPy functions. A backend compiles them with its own operations in place
of NumPy's, so they use nothing but operators and the names imported here.
"""

import inspect
import zlib
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeAlias

from numpy import absolute, exp, log, power, tanh, where

Real: TypeAlias = Any
"""A number, an array or a tile."""


def rebound(function: Callable[..., Real], names: Mapping[str, Any]) -> Callable[..., Real]:
    """A copy of a function in which some global names mean something else."""
    return FunctionType(function.__code__, {**function.__globals__, **names})


def fingerprint(function: Callable[..., Real]) -> str:
    """For the name of compiled code, whose cache would not notice a change in this file."""
    return f"{function.__name__}_{zlib.crc32(inspect.getsource(function).encode()):x}"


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
    size = absolute(x) + absolute(y)
    return absolute(x - y) / where(size > 0, size, 1.0)


def relative_entropy(x: Real, y: Real) -> Real:
    return where(x > 0, x * (log(where(x > 0, x, 1.0)) - log(y)), 0.0)


def entropy_to_mean(x: Real, y: Real) -> Real:
    total = where(x + y > 0, x + y, 1.0)
    first, second = where(x > 0, 2 * x / total, 1.0), where(y > 0, 2 * y / total, 1.0)
    return (x * log(first) + y * log(second)) * 0.5


def differ(x: Real, y: Real) -> Real:
    return where(x != y, 1.0, 0.0)


def either(x: Real, y: Real) -> Real:
    return x + y - x * y


def not_both(x: Real, y: Real) -> Real:
    return 1 - x * y


# What a Gram kernel makes of a product, or of a squared distance


def polynomial(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    return power(gamma * value + coef0, degree)


def radial(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    return exp(-gamma * value)


def sigmoid(value: Real, gamma: Real, coef0: Real, degree: Real) -> Real:
    return tanh(gamma * value + coef0)
