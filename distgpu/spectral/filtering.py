"""Correct approximate eigenvectors by a Chebyshev polynomial, which damps all higher eigenvalues.

For a vector x with the value t and the residual r, p(L) x - p(t) x is a polynomial in L times r.
Computing that small difference, and not p(L) x, lets float32 products reach float64 accuracy.
"""

import math

import numpy as np

from distgpu.backend.protocol import Array, pulse
from distgpu.spectral.matrix import Matrix

HIGHEST, HIGHEST_CUT = 2.0, 1.5
GROWTH = 10.0
"""The logarithm of what an eigenvalue of 0 gains. Much more would drown the others in float32."""


def filtered(laplacian: Matrix, residuals: Array, values: np.ndarray) -> Array:
    xp, cut = laplacian.xp, min(values[-1], HIGHEST_CUT)
    middle, half = (HIGHEST + cut) / 2, (HIGHEST - cut) / 2
    degree = math.ceil(GROWTH / math.acosh(middle / half))
    weights = (laplacian.on_diagonal() * middle - laplacian.weights) * (2 / half)
    doubled = laplacian.weighted(weights.astype(np.float32))
    del weights
    gains = np.polynomial.chebyshev.chebvander((middle - values) / half, degree - 1).T
    plus = residuals.astype(np.float32)
    last, current = xp.zeros_like(plus), plus
    for factors in xp.asarray((2 * gains[1:]).astype(np.float32, order="C")):
        pulse.get()()
        last, current = current, doubled.times(current, less=last, plus=plus, factors=factors)
    return current
