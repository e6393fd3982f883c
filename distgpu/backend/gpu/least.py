"""The k lowest of each row's costs: trim its list to a few more, and rank those by counting."""

import math

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.bisection import crew_for, is_before, kth_entry, read_entries
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours

SAMPLED_SHARE, RANKED = tl.constexpr(16), tl.constexpr(128)
MOST_RANKED = 4096
"""Ranking takes k^2 steps, so a library sorts longer lists."""
PROGRAMS_A_MULTIPROCESSOR = 8
SHORTEST_PART = 1024
"""Shorter parts would save less than the launch that joins them."""


@triton.jit
def _trim(
    costs: tl.tensor,
    ids: tl.tensor,
    kept_ids: tl.tensor,
    count: tl.tensor,
    sampled: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Move to the front those that are no worse than the best of the first few, and count them."""
    bound, end = kth_entry(costs, ids, sampled, k, most, CHUNK)
    kept = 0 * count
    for first in range(0, count, CHUNK):
        cost, number = read_entries(costs, ids, first + tl.arange(0, CHUNK), count)
        stays = is_before(cost, number, bound, end).to(tl.int32)
        staying = tl.sum(stays)
        if staying > 0:
            places = kept + tl.cumsum(stays) - 1
            tl.debug_barrier()
            tl.store(costs + places, cost, stays != 0)
            tl.store(kept_ids + places, number, stays != 0)
        kept += staying
    tl.debug_barrier()
    return kept


@Kernel
def _choose(
    best_costs: tl.tensor,
    best_ids: tl.tensor,
    costs: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    NUMBERED: tl.constexpr,
    CREW: tl.constexpr,
    SORTED: tl.constexpr,
) -> None:
    """One part of one row. Without `NUMBERED` its ids are its columns, and `ids` is scratch."""
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    start, output = length * part // parts, tl.program_id(0) * k
    costs, ids = costs + row * length + start, ids + row * length + start
    count = length * (part + 1) // parts - start if counts is None else tl.load(counts + row)
    count, k, most = count.to(tl.int32), k.to(tl.int32), most.to(tl.int32)

    sampled = tl.minimum(count, tl.maximum(count // SAMPLED_SHARE, 4 * most))
    if not NUMBERED or count > most:
        count = _trim(costs, ids if NUMBERED else None, ids, count, sampled, k, most, CREW.chunk)
    if count > most:
        count = _trim(costs, ids, ids, count, count, k, most, CREW.chunk)

    STEP: tl.constexpr = RANKED if CREW.warps == 1 else 32 * CREW.warps
    for first in range(0, count, STEP):
        places = first + tl.arange(0, STEP)
        cost, number = read_entries(costs, ids, places, count)
        ranks = 0 * places if SORTED else places
        for other in tl.range(0, count * SORTED, loop_unroll_factor=4):
            ranks += is_before(tl.load(costs + other), tl.load(ids + other), cost, number)
        is_chosen = (ranks < k) & (places < count)
        tl.store(best_costs + output + ranks, cost, is_chosen)
        tl.store(best_ids + output + ranks, number + start, is_chosen)


def _launch(
    best: Neighbours, costs: Array, ids: Array | None, counts: Array | None, entries: int
) -> None:
    (count, length), k = costs.shape, best.ids.shape[1]
    parts, is_sorted = len(best.ids) // count, k <= MOST_RANKED
    crew = crew_for(entries)
    _choose(
        count * parts,
        *(*best, costs, cp.empty(costs.shape, np.int32) if ids is None else ids, counts),
        *(length, parts, k, k + (k // 8 + 16) * is_sorted),
        NUMBERED=ids is not None,
        CREW=crew,
        SORTED=is_sorted,
        num_warps=crew.warps,
    )
    if not is_sorted:
        for keys in best.ids, best.costs:
            order = cp.argsort(keys, axis=1, kind="stable")
            for array in best:
                array[:] = cp.take_along_axis(array, order, 1)


def choose(best: Neighbours, costs: Array, ids: Array, counts: Array) -> None:
    """Fill `best` from each row's first so many ids and costs, never NaN. They are overwritten."""
    _launch(best, costs, ids, counts, 4 * best.ids.shape[1])


def least(costs: Array, k: int) -> Neighbours:
    """A few long rows are cut into parts to fill the card, and those parts' best then compete."""
    (count, length), programs = (
        costs.shape,
        PROGRAMS_A_MULTIPROCESSOR * current_card().multiprocessors,
    )
    parts = max(1, min(programs // count, math.isqrt(length // k) // 4, length // SHORTEST_PART))
    found = Neighbours.empty(cp, count * parts, k, costs.dtype)
    _launch(found, costs, None, None, length // parts)
    if parts == 1:
        return found
    best = Neighbours.empty(cp, count, k, costs.dtype)
    _launch(best, found.costs.reshape(count, -1), found.ids.reshape(count, -1), None, parts * k)
    return best


def least_of_first(costs: Array, counts: Array, k: int) -> Neighbours:
    """As `least`, among each row's first so many costs, which are k or more."""
    best = Neighbours.empty(cp, len(costs), k, costs.dtype)
    _launch(best, costs, None, counts, costs.shape[1])
    return best
