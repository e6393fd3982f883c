"""Find rows that are copies of earlier ones, so that a search need not meet them all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN, INNER_PRODUCT
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.backend.selection import Neighbours


class _Copies(NamedTuple):
    """A copy may be missed, which only costs time."""

    originals: Array
    """For each row, an equal one that is not later."""
    earlier: Array
    """For each row, how many earlier ones have the same original."""


def _find_copies(backend: Backend, rows: Rows) -> _Copies:
    """Equal rows have equal products with a random one, so sorting by that puts them together."""
    xp, rows, (count, width) = backend.xp, Rows(rows.values, rows.precision), rows.values.shape
    probe = np.random.default_rng(0).standard_normal((1, width)).astype(rows.precision.dtype)
    products = backend.matrix(rows, Rows(backend.asarray(probe), rows.precision), INNER_PRODUCT)
    order, before = xp.argsort(products[:, 0], kind="stable"), xp.empty(count, np.int32)
    before[order] = xp.roll(order, 1)
    gaps = backend.pair_distances(rows, rows, before, EUCLIDEAN)
    is_new = gaps.view(f"i{gaps.itemsize}")[order] != 0  # as a float, CuPy takes a tiny gap for 0
    # Zeros of both signs, or NaN, may sort in any order.
    is_new |= xp.roll(order, 1) >= order
    is_new[0] = True
    firsts = xp.flatnonzero(is_new)[xp.cumsum(is_new) - 1]
    found = _Copies(xp.empty_like(order), xp.empty_like(order))
    found.originals[order], found.earlier[order] = order[firsts], xp.arange(count) - firsts
    return found


def without_copies(
    backend: Backend,
    search: Callable[..., Neighbours],
    x: Rows,
    y: Rows,
    k: int,
    limits: Array | None,
) -> Neighbours:
    """`search(x, y, limits)`, in the first k copies of a row, once for equal queries."""
    xp, places = backend.xp, slice(None)
    kept = xp.flatnonzero(_find_copies(backend, y).earlier < k)
    if limits is None:
        distinct, inverse = xp.unique(_find_copies(backend, x).originals, return_inverse=True)
        if len(distinct) < len(inverse):
            x, places = x.take(distinct), inverse
    if len(kept) == len(y.values):
        return search(x, y, limits).take(places)
    costs, ids = search(x, y.take(kept), None if limits is None else xp.searchsorted(kept, limits))
    return Neighbours(costs, kept[ids]).take(places)
