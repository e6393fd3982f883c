"""The fuzzy simplicial set: how strongly each row is linked to its neighbours, on one device."""

import math
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.backend.selection import Neighbours

LEAST_BANDWIDTH = 1e-3
"""As a share of a row's mean distance."""
UNKNOWN = -1
UNKNOWN_DISTANCE, CLASS_DISTANCE = 1.0, 2.5
LEAST_ABSENT, MOST_ABSENT = 1e-8, 1e-4
"""The range of the weight that a set is given for a link which only the other set has."""


class Weighting(NamedTuple):
    """How distances become the weights of links."""

    connectivity: float
    """How many neighbours, beside a row's copies, have a weight of 1."""
    cutoff: float
    """Rows that are so far apart are not linked."""
    union_share: float
    """A link weighs this share of its two directions' union, and the rest of their product."""
    target_weight: float


class Links(NamedTuple):
    """By row, and then by column. Each row has one to itself, which weighs 0."""

    rows: Array
    columns: Array
    weights: Array


def memberships(backend: Backend, distances: Array, connectivity: float, cutoff: float) -> Array:
    """Float32 weights for rising distances. Those past the first sum to log2 of the width."""
    xp, is_near = backend.xp, distances < cutoff
    counts, copies = is_near.sum(axis=1), (distances <= 0).sum(axis=1)
    rows, near = xp.arange(len(distances)), xp.where(is_near, distances.clip(0), 0)
    lasts = (counts - 1).clip(0)
    scales = near[rows, lasts][:, None]
    near = (near / xp.where(scales > 0, scales, 1)).astype(np.float32, copy=False)

    def nearest(rank: int) -> Array:
        return near[rows, xp.minimum(copies + (rank - 1), lasts)][:, None] if rank else 0

    rank, part = int(connectivity), connectivity % 1
    reach = nearest(rank) + part * (nearest(rank + 1) - nearest(rank))
    gaps = xp.where(is_near, (near - reach).clip(0), np.float32("inf"))
    # Column by column, since the order of a library's sum depends on the number of rows.
    means = reduce(add, near.T) / counts.clip(1).astype(np.float32)
    widths = xp.maximum(backend.umap.bandwidths(gaps), LEAST_BANDWIDTH * means)
    return xp.exp(gaps / -widths[:, None])


def fuzzy_set(
    backend: Backend, lists: Neighbours, weighting: Weighting, target: Array | Neighbours | None
) -> Links:
    """A target is each row's class, or its neighbours by a continuous value."""
    xp, is_continuous = backend.xp, isinstance(target, Neighbours)
    pairs = _Pairs(backend, [lists, target] if isinstance(target, Neighbours) else [lists])
    there, back = pairs.both_ways(0, weighting.connectivity, weighting.cutoff)
    share = weighting.union_share
    weights = share * _union(there, back) + (1 - share) * (there * back)
    if target is not None:
        if is_continuous:
            ways = pairs.both_ways(1, 1.0, math.inf)
            there, back = (_intersection(xp, weights, own, weighting.target_weight) for own in ways)
        else:
            ends = target[pairs.rows], target[pairs.columns]
            there = back = weights * _class_factors(xp, *ends, weighting.target_weight)
        # Each row gets a link of full weight again. A weight's bits rise as it does.
        highest = xp.full(len(lists.ids), 1 << 23, np.int32)
        xp.maximum.at(highest, pairs.rows, there.view(np.int32))
        highest = highest.view(np.float32)
        weights = _union(there / highest[pairs.rows], back / highest[pairs.columns])
    return Links(pairs.rows, pairs.columns, weights)


class _Pairs:
    """The distinct pairs of rows in some lists, in both directions, and each row with itself."""

    def __init__(self, backend: Backend, lists: list[Neighbours]) -> None:
        xp, count = backend.xp, len(lists[0].ids)
        own = xp.arange(count)[:, None]
        keys = [way for _, ids in lists for way in (own * count + ids, ids * count + own)]
        ends = np.cumsum([way.size for way in keys]).tolist()
        keys = xp.concatenate([way.ravel() for way in (*keys, own * (count + 1))])
        distinct, places = xp.unique(keys, return_inverse=True)
        self._backend, self._lists, self._places = backend, lists, xp.split(places, ends)
        self.rows, self.columns = distinct // count, distinct % count

    def both_ways(self, number: int, connectivity: float, cutoff: float) -> Array:
        """By one of the lists, each pair's weight for its row, and for its column."""
        xp = self._backend.xp
        with_own = xp.pad(self._lists[number].costs, ((0, 0), (1, 0)))
        weights = memberships(self._backend, with_own, connectivity, cutoff)[:, 1:].ravel()
        ways = xp.zeros((2, len(self.rows)), np.float32)
        for way in range(2):
            ways[way][self._places[2 * number + way]] = weights
        return ways * (self.rows != self.columns)


def _union(there: Array, back: Array) -> Array:
    return there + back - there * back


def _class_factors(xp: Array, first: Array, second: Array, weight: float) -> Array:
    apart = math.exp(-CLASS_DISTANCE / (1 - weight)) if weight < 1 else 0.0
    factors = xp.where(first == second, np.float32(1), np.float32(apart))
    is_unknown = (first == UNKNOWN) | (second == UNKNOWN)
    return xp.where(is_unknown, np.float32(math.exp(-UNKNOWN_DISTANCE)), factors)


def _intersection(xp: Array, data: Array, target: Array, weight: float) -> Array:
    """The weighted product of two sets. A link that one lacks counts as half of its weakest."""

    def filled(own: Array, most: float) -> tuple[Array, Array]:
        absent = min(max(float(xp.where(own > 0, own, 1).min()) / 2, LEAST_ABSENT), most)
        return xp.where(own > 0, own, absent), own > absent

    (left, in_left), (right, in_right) = filled(data, 1.0), filled(target, MOST_ABSENT)
    larger = max(weight, 1 - weight)
    product = left ** ((1 - weight) / larger) * right ** (weight / larger)
    return xp.where(in_left | in_right, product, data + target)
