"""Random numbers that depend on a seed and on what they are for, and not on who draws them."""

import numpy as np

from distgpu.backend.protocol import DIGEST_FACTORS, Array

START, STRENGTH, THINNING, SAMPLE, JITTER = range(5)
"""Purposes, which keep one seed's streams apart."""
SPREAD, MIX, _ = map(np.uint64, DIGEST_FACTORS)


def hashed(numbers: Array, salt: Array) -> Array:
    """A random uint64 for each pair of two uint64 arrays, which broadcast."""
    mixed = (numbers + salt) * SPREAD
    return (mixed ^ mixed >> 29) * MIX


def uniform(first: Array, second: Array, seed: int, purpose: int) -> Array:
    """Above 0 and below 1, for each pair of two arrays of whole numbers, which broadcast."""
    salt = np.random.default_rng([seed, purpose]).integers(1 << 63, dtype=np.uint64)
    bits = hashed(hashed(first.astype(np.uint64), salt), second.astype(np.uint64))
    return ((bits >> 12) + 0.5) * 2.0**-52
