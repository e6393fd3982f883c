"""Insert offered neighbours into sorted lists. One warp has one list, and takes 32 at a time."""

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.bisection import is_before
from distgpu.backend.gpu.launch import WARP, Kernel
from distgpu.backend.lists import Lists
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours

CHUNK = tl.constexpr(WARP)


@triton.jit
def _places_in(
    costs: tl.tensor, entries: tl.tensor, length: tl.tensor, cost: tl.tensor, entry: tl.tensor
) -> tl.tensor:
    """How many of a list are before each offer."""
    places, left = tl.full((CHUNK,), 0, tl.int32), length + 1
    while left > 1:
        probes = places + (left >> 1) - 1
        is_past = is_before(tl.load(costs + probes), tl.load(entries + probes) | 1, cost, entry)
        places, left = tl.where(is_past, probes + 1, places), left - (left >> 1)
    return places


@triton.jit
def _insert(
    costs: tl.tensor,
    entries: tl.tensor,
    length: tl.tensor,
    cost: tl.tensor,
    entry: tl.tensor,
    places: tl.tensor,
    enters: tl.tensor,
) -> None:
    lanes = tl.arange(0, CHUNK)
    is_repeat = (entry[:, None] == entry[None, :]) & (lanes[:, None] < lanes[None, :])
    enters &= tl.max(is_repeat.to(tl.int32), 0) == 0
    leads = is_before(cost[:, None], entry[:, None], cost[None, :], entry[None, :])
    ranks = places + tl.sum((leads & enters[:, None]).to(tl.int32), 0)
    places = tl.where(enters, places, length)
    # From the back, so that nothing is overwritten before it has moved.
    for end in range(length, tl.min(places), -CHUNK):
        old = end - CHUNK + lanes
        moved = old + tl.sum((places[:, None] <= old[None, :]).to(tl.int32), 0)
        moves = (moved > old) & (moved < length)
        old_cost, old_entry = tl.load(costs + old, moves), tl.load(entries + old, moves)
        tl.debug_barrier()
        tl.store(costs + moved, old_cost, moves)
        tl.store(entries + moved, old_entry, moves)
    tl.debug_barrier()
    tl.store(costs + ranks, cost, enters & (ranks < length))
    tl.store(entries + ranks, entry, enters & (ranks < length))
    tl.debug_barrier()


@Kernel
def _merge_lists(
    costs: tl.tensor,
    entries: tl.tensor,
    targets: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    offered: tl.tensor,
    ids: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
) -> None:
    start = tl.load(edges + tl.program_id(0))
    row, order = tl.load(targets + start), order + start
    costs, entries, length = costs + row * length, entries + row * length, length.to(tl.int32)
    width = width.to(tl.int32)
    count = (tl.load(edges + tl.program_id(0) + 1) - start).to(tl.int32) * width
    for first in range(0, count, CHUNK):
        slots = first + tl.arange(0, CHUNK)
        offers = tl.load(order + slots // width, slots < count, 0) * width + slots % width
        cost, entry = tl.load(offered + offers), 2 * tl.load(ids + offers, slots < count, -1) + 1
        places = _places_in(costs, entries, length, cost, entry)
        enters = (entry > 0) & (places < length)
        enters &= tl.load(entries + places, enters) | 1 != entry
        if tl.max(enters.to(tl.int32)) > 0:
            _insert(costs, entries, length, cost, entry, places, enters)


def merge_lists(lists: Lists, targets: Array, offers: Neighbours) -> None:
    order = cp.argsort(targets)
    targets = targets[order]
    edges = cp.flatnonzero(cp.diff(targets, prepend=-1, append=-1))
    shapes = lists.costs.shape[1], offers.ids.shape[1]
    _merge_lists(len(edges) - 1, *lists, targets, order, edges, *offers, *shapes, num_warps=1)
