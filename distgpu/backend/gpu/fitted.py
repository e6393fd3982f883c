"""Float32 fits of the functions whose own arithmetic would be slow or rough on a card."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from distgpu.backend.gpu.arithmetic import LOG2_E, jitted, share_of
from distgpu.backend.precision import FLOAT32, Precision
from distgpu.backend.terms import Real, entropy_to_mean, radial

HALF_LN_2, LEAST_NORMAL = tl.constexpr(math.log(2) / 2), tl.constexpr(2.0**-126)
LOG2_E_REST = tl.constexpr(LOG2_E.value - float(np.float32(LOG2_E.value)))
AS_EXPONENT = tl.constexpr(1.5 * 2.0**23 + 127)
"""Adding it leaves the nearest whole number in a sum's last bits, as an exponent is stored."""


@triton.jit
def _entropy_to_mean(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """(x + y) (log 2 + b log b + (1 - b) log(1 - b)) / 2, where b is the smaller one's share.

    A card's rough logarithm is enough for b log b, and the rest is a minimax fit, within 3e-8.
    Near b = 1/2 they would cancel, so there it is a series in 1 - 2 b.
    """
    total = x + tl.maximum(y, LEAST_NORMAL)
    inverse = share_of(tl.full(total.shape, 1, tl.float32), total)
    b, lead = tl.fma(tl.minimum(x, y), inverse, LEAST_NORMAL), (x - y) * inverse
    fit = tl.fma(tl.fma(tl.fma(b, 0.062118346, -0.009649048), b, 0.053200645), b, 0.08147618)
    fit = tl.fma(tl.fma(fit, b, 0.25013488), b, -0.5000032)
    far = tl.fma(tl.fma(libdevice.fast_log2f(b), HALF_LN_2, fit), b, HALF_LN_2)
    square = lead * lead
    return total * tl.where(square < 1 / 64, square * tl.fma(square, 0.0419293, 0.24999948), far)


@triton.jit
def _radial(value: tl.tensor, gamma: tl.tensor, rest: tl.tensor, _: tl.tensor) -> tl.tensor:
    """Only the result is rounded. `rest` is what float32 rounded off `gamma`."""
    slope = gamma * -LOG2_E
    rest = tl.fma(gamma, -LOG2_E, -slope) - tl.fma(gamma, LOG2_E_REST, rest * LOG2_E)
    value = tl.minimum(value, 127 / tl.abs(slope), propagate_nan=tl.PropagateNan.ALL)
    stored = tl.fma(value, slope, AS_EXPONENT)
    f = tl.fma(value, rest, tl.fma(value, slope, AS_EXPONENT - stored))
    # A minimax fit of 2^f, within 2e-9.
    fit = tl.fma(tl.fma(tl.fma(f, 1.5353369e-4, 1.3398874e-3), f, 9.618437e-3), f, 0.055503325)
    fit = tl.fma(tl.fma(tl.fma(fit, f, 0.24022648), f, 0.6931472), f, 1.0)
    return fit * (stored.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)


_FITS: dict[Callable[..., Real], Any] = {entropy_to_mean: _entropy_to_mean, radial: _radial}


@cache
def fitted(function: Callable[..., Real], precision: Precision) -> Any:
    """As `jitted`."""
    if precision != FLOAT32 or function not in _FITS:
        return jitted(function)
    _FITS[function].__reduce_ex__ = lambda protocol: (fitted, (function, precision))
    return _FITS[function]
