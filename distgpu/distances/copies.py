"""Find rows that are copies of earlier ones, so that a search need not meet them all."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN, INNER_PRODUCT
from distgpu.backend.protocol import Array, Backend, Rows


class Copies(NamedTuple):
    """A copy may be missed, which only costs time."""

    originals: Array
    """For each row, an equal one that is not later."""
    earlier: Array
    """For each row, how many earlier ones have the same original."""


def find_copies(backend: Backend, rows: Rows) -> Copies:
    """Equal rows have equal products with a random one, so sorting by that puts them together."""
    xp, rows, (count, width) = backend.xp, Rows(rows.values, rows.precision), rows.values.shape
    probe = np.random.default_rng(0).standard_normal((1, width)).astype(rows.precision.dtype)
    products = backend.matrix(rows, Rows(backend.asarray(probe), rows.precision), INNER_PRODUCT)
    order, before = xp.argsort(products[:, 0], kind="stable"), xp.empty(count, np.int32)
    before[order] = xp.roll(order, 1)
    is_new = backend.pair_distances(rows, rows, before, EUCLIDEAN)[order] != 0
    # Zeros of both signs, or NaN, may sort in any order.
    is_new |= xp.roll(order, 1) >= order
    is_new[0] = True
    firsts = xp.flatnonzero(is_new)[xp.cumsum(is_new) - 1]
    found = Copies(xp.empty_like(order), xp.empty_like(order))
    found.originals[order], found.earlier[order] = order[firsts], xp.arange(count) - firsts
    return found
