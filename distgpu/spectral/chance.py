"""Random numbers that depend on a seed and on what they are for, and not on who draws them."""

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.neighbors.descent import hashed

START, STRENGTH, THINNING, SAMPLE, JITTER = range(5)


def uniform(first: Array, second: Array, seed: int, purpose: int) -> Array:
    """Above 0 and below 1, for each pair of two arrays of whole numbers, which broadcast."""
    salt = np.random.default_rng([seed, purpose]).integers(1 << 63, dtype=np.uint64)
    bits = hashed(hashed(first.astype(np.uint64), salt), second.astype(np.uint64))
    return ((bits >> 12) + 0.5) * 2.0**-52
