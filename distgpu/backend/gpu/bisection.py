"""Find a cost that about k of a list do not exceed, by counting. One program has one list."""

from dataclasses import dataclass

import triton
import triton.language as tl

from distgpu.backend.gpu.rows import INFINITY

LAST_ID = tl.constexpr((1 << 31) - 1)


@dataclass(frozen=True, eq=False)
class Crew:
    """The threads of a program, and how many entries of its list they take at a time."""

    warps: int
    chunk: int


_SMALL, _LARGE, _LONG_LIST = Crew(1, 128), Crew(8, 2048), 4096


def crew_for(entries: int) -> Crew:
    return _LARGE if entries > _LONG_LIST else _SMALL


@triton.jit
def _turned(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as the float does, either way."""
    TOP: tl.constexpr = bits.dtype.primitive_bitwidth - 1
    return bits ^ (bits >> TOP & (1 << TOP) - 1)


@triton.jit
def _key_of(cost: tl.tensor) -> tl.tensor:
    return _turned(cost.to(tl.int64 if cost.dtype == tl.float64 else tl.int32, bitcast=True))


@triton.jit
def _cost_of(key: tl.tensor) -> tl.tensor:
    return _turned(key).to(tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True)


@triton.jit
def read_entries(
    costs: tl.tensor, ids: tl.tensor, places: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """NaN counts as infinity. With no ids, entries are numbered. Those past the end come last."""
    cost = tl.load(costs + places, places < count, INFINITY)
    numbers = places if ids is None else tl.load(ids + places, places < count).to(tl.int32)
    return tl.where(cost == cost, cost, INFINITY), tl.where(places < count, numbers, LAST_ID)


@triton.jit
def is_before(cost: tl.tensor, number: tl.tensor, bound: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (cost < bound) | ((cost == bound) & (number < end))


@triton.jit
def _bisect(
    costs: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    wanted: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    within: tl.tensor,
    tied: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lower `high` until a wanted number are within it. It is a key, or the end of `tied` ids."""
    while (low < high) & (within > wanted[1]):
        middle, found = (low & high) + ((low ^ high) >> 1), tl.full((CHUNK,), 0, tl.int32)
        for first in range(0, count, CHUNK):
            places = first + tl.arange(0, CHUNK)
            if tied is None:
                found += tl.load(costs + places, places < count, INFINITY) <= _cost_of(middle)
            else:
                cost, number = read_entries(costs, ids, places, count)
                found += is_before(cost, number, tied, middle)
        total = tl.sum(found)
        low = tl.where(total < wanted[0], middle + 1, low)
        high = tl.where(total < wanted[0], high, middle)
        within = tl.where(total < wanted[0], within, total)
    return high, within


@triton.jit
def kth_cost(
    costs: tl.tensor, count: tl.tensor, k: tl.tensor, most: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A bound and how many are within it: from k to `most`, unless they tie or are too few."""
    lows = tl.full((CHUNK,), INFINITY, costs.dtype.element_ty)
    highs, finite = -lows, tl.full((CHUNK,), 0, tl.int32)
    for first in range(0, count, CHUNK):
        cost, _ = read_entries(costs, None, first + tl.arange(0, CHUNK), count)
        lows, highs = (
            tl.minimum(lows, cost),
            tl.where(cost < INFINITY, tl.maximum(highs, cost), highs),
        )
        finite += cost < INFINITY
    within = tl.sum(finite)
    low, high = _key_of(tl.min(lows)), _key_of(tl.max(highs))
    high, bounded = _bisect(costs, None, count, (k, most), low, high, within, None, CHUNK)
    return tl.where(within < k, INFINITY, _cost_of(high)), tl.where(within < k, count, bounded)


@triton.jit
def kth_entry(
    costs: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A cost and an id that from k to `most` entries are before."""
    bound, within = kth_cost(costs, count, k, most, CHUNK)
    low, high = tl.full((), 0, tl.int32), tl.full((), LAST_ID, tl.int32)
    if ids is None:
        high = count
    end, _ = _bisect(costs, ids, count, (k, most), low, high, within, bound, CHUNK)
    return bound, end
