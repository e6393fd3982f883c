"""The tree of Barnes and Hut, built by sorting the points along a Z-shaped curve.

On that curve, each cell's points are a run. Only leaves and cells with several children are kept,
since a lone child has its parent's centre.
"""

from functools import cache
from types import ModuleType

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.backend.tsne import Cells

CODE_BITS, MOST_LEVELS = 60, 24
"""Points that share a cell of the last level count as one leaf. Float32 could not part them."""
TABLE_BITS, LEVEL_BITS = MOST_LEVELS // 2, MOST_LEVELS.bit_length()


def build_tree(
    xp: ModuleType, positions: Array, low: float, high: float, angle: float
) -> tuple[Cells, Array]:
    """The cells, and each point's leaf. Centres are measured from `low`."""
    real, n_axes = positions.dtype, positions.shape[1]
    levels = min(CODE_BITS // n_axes, MOST_LEVELS)
    unit = max((high - low) / (1 << levels), float(np.finfo(real).tiny))
    places = xp.minimum(((positions - low) / unit).astype(np.int64), (1 << levels) - 1).T.copy()
    unsorted = _codes(xp, places)
    order = xp.argsort(unsorted)
    codes = unsorted[order]

    # Every cell that is kept is a point's leaf, or the least one that holds two successive points.
    sizes = xp.asarray(1 << n_axes * np.arange(levels + 1))
    shared = xp.searchsorted(sizes, codes[1:] ^ codes[:-1], "right")
    members = xp.concatenate([codes, codes[1:]])
    heights = xp.concatenate([xp.zeros_like(codes), shared])
    starts = xp.searchsorted(codes, members & -sizes[heights])
    keys = xp.unique(_key(starts, heights))
    starts, heights = keys >> LEVEL_BITS, MOST_LEVELS - (keys & (1 << LEVEL_BITS) - 1)
    ends = xp.searchsorted(codes, codes[starts] | sizes[heights] - 1, "right")

    masses, centres = ends - starts, xp.empty((len(keys), n_axes), real)
    for axis, along in enumerate(places):
        running = xp.concatenate([xp.zeros(1, np.int64), along[order].cumsum()])
        centres[:, axis] = ((running[ends] - running[starts]) // masses).astype(real) * unit
    reaches = xp.asarray(_reaches(unit, angle, real))[heights]
    skips = xp.searchsorted(keys, ends << LEVEL_BITS).astype(np.int32)
    leaves = xp.searchsorted(keys, _key(xp.searchsorted(codes, unsorted), 0))
    return Cells(centres, masses.astype(real), reaches, skips), leaves


def _key(starts: Array, heights: Array) -> Array:
    """It puts a cell before those inside it."""
    return starts << LEVEL_BITS | MOST_LEVELS - heights


def _reaches(unit: float, angle: float, real: np.dtype) -> np.ndarray:
    """By height, the squared distance from which a cell's width is within the angle."""
    with np.errstate(divide="ignore", over="ignore"):
        reaches = np.square(unit * 2.0 ** np.arange(1, MOST_LEVELS + 1) / angle)
        return np.append(0, reaches).astype(real)


def _codes(xp: ModuleType, places: Array) -> Array:
    """The bits of each point's places on the axes, interleaved."""
    table = xp.asarray(_spaced_bits(len(places)))
    upper, lower = table[places >> TABLE_BITS], table[places & len(table) - 1]
    spaced = upper << TABLE_BITS * len(places) | lower
    return sum(bits << axis for axis, bits in enumerate(spaced))


@cache
def _spaced_bits(gap: int) -> np.ndarray:
    numbers, bits = np.arange(1 << TABLE_BITS)[:, None], np.arange(TABLE_BITS)
    return ((numbers >> bits & 1) << bits * gap).sum(axis=1)
