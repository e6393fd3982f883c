"""Choose the members of a level that are also on the next.

Each gets a random rank, and those go up that are farthest from any that outranks them. So every
cluster keeps its first member until the others have shrunk as far, however small it is. A random
choice would leave small clusters off the upper levels, where no search could find them.
"""

from functools import partial
from operator import add

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import DIGEST_FACTORS, Array
from distgpu.backend.selection import Neighbours
from distgpu.index.graph.candidates import Candidates
from distgpu.index.graph.space import Space
from distgpu.runtime.shelves import Shelf
from distgpu.runtime.subset import CHOOSING_BYTES, Subset

RANKS = 4
"""The purpose of a random number."""
SPREAD, MIX, _ = (np.uint32(factor >> 32 | 1) for factor in DIGEST_FACTORS)
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


def promote(
    space: Space, candidates: Candidates, levels: Shelf, level: int, count: int, n_old: int = 0
) -> None:
    """Put `count` members on `level`. The first `n_old` rows outrank all others."""
    subset, salt = candidates.subset, candidates.book.random(RANKS, level).integers(1 << 32)
    if (count := min(count, subset.count)) <= 0:
        return
    claims = subset.shelves.new((), np.uint64)
    for own, rows, near in candidates.batches():
        if own:
            claims.write(own, _claims(space, rows, near, np.uint32(salt), n_old))
    least = _threshold(subset, claims, count)
    for own in subset.shelves.batches(CHOOSING_BYTES):
        chosen = subset.numbers.read(own)[claims.read(own) >= least]
        levels.write(chosen, space.xp.full(len(chosen), level, np.int8))


def _ranks(rows: Array, salt: np.uint32) -> Array:
    """A random rank for each row. No two rows have the same."""
    mixed = (rows.astype(np.uint32) + salt) * SPREAD
    return (mixed ^ mixed >> 15) * MIX


def _claims(space: Space, rows: Array, near: Neighbours, salt: np.uint32, n_old: int) -> Array:
    """The cost to the nearest that outranks a row, and then its rank, as one integer."""
    xp, ranks = space.xp, _ranks(rows, salt)
    outranks = (near.ids >= 0) & ((near.ids < n_old) | (_ranks(near.ids, salt) > ranks[:, None]))
    first = xp.arange(len(rows)), outranks.argmax(axis=1)
    gaps = xp.where(outranks[first], near.costs[first], near.costs.dtype.type(np.inf))
    bits = (gaps.view(f"i{gaps.itemsize}") >> 8 * gaps.itemsize - 32).astype(np.int64)
    rising = (1 << 31) + xp.where(bits < 0, -(bits & (1 << 31) - 1), bits)
    return rising.astype(np.uint64) << 32 | ranks


def _threshold(subset: Subset, claims: Shelf, k: int) -> np.uint64:
    """A value that just k claims reach, found digit by digit from counts: no claim travels."""
    xp, found = subset.table.backend.xp, 0

    def counts(shift: int, lowest: int) -> np.ndarray:
        total = np.zeros(DIGITS + 1, np.int64)
        for own in filter(None, subset.shelves.batches(CHOOSING_BYTES)):
            # Claims with other leading digits end up past the last, the lower ones by wrapping.
            digits = xp.minimum((claims.read(own) >> shift) - np.uint64(lowest), DIGITS)
            total += to_host(xp.bincount(digits.astype(np.int32), minlength=DIGITS + 1))
        return total[:DIGITS]

    for shift in range(64 - DIGIT_BITS, -1, -DIGIT_BITS):
        falling = subset.table.peers.fold(partial(counts, shift, found << DIGIT_BITS), add)[::-1]
        skipped = int(falling.cumsum().searchsorted(k))
        found, k = found << DIGIT_BITS | DIGITS - 1 - skipped, k - falling[:skipped].sum()
        if k == falling[skipped]:
            break
    return np.uint64(found << shift)
