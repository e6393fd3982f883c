"""From each row's nearest neighbours to the joint probabilities that a layout is to match."""

import math
from types import ModuleType

from distgpu.backend.protocol import Array, Csr, pulse
from distgpu.runtime.spread import Spread
from distgpu.spectral.matrix import Matrix

FIRST_PRECISION, FIRST_STRIDE, BISECTIONS = 2.0**48, 32, 25
"""They find a precision from 2^-16 to 2^112, to within about a millionth."""


def joint_probabilities(rows: Spread, distances: Array, ids: Array, perplexity: float) -> Csr:
    """Symmetric, and with a sum of 1."""
    xp = rows.backend.xp
    halves = conditional_probabilities(xp, distances, perplexity).ravel() / (2 * rows.total)
    own, others = xp.repeat(rows.numbers(), ids.shape[1]), ids.ravel()
    both_ways = (own, others), (others, own), (halves, halves)
    return Matrix(rows, rows, *map(xp.concatenate, both_ways)).csr


def conditional_probabilities(xp: ModuleType, distances: Array, perplexity: float) -> Array:
    """For each row, the Gaussian over its neighbours that has this perplexity, or is nearest to it.

    Distances count only in proportion to the row's longest, so their scale changes nothing.
    """
    longest = distances.max(axis=1, keepdims=True)
    gaps = xp.square(distances / xp.where(longest > 0, longest, 1))
    gaps -= gaps.min(axis=1, keepdims=True)
    precisions = xp.full_like(longest, FIRST_PRECISION)
    for turn in range(BISECTIONS):
        pulse.get()()
        weights = xp.exp(gaps * -precisions)
        totals = weights.sum(axis=1, keepdims=True)
        entropies = xp.log(totals) + precisions * (weights * gaps).sum(1, keepdims=True) / totals
        factor = 2 ** (FIRST_STRIDE / 2**turn)
        is_wide = entropies > math.log(perplexity)
        precisions = xp.where(is_wide, precisions * factor, precisions / factor)
    return weights / totals
