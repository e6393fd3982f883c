"""The lightest edges between components, and the soft memberships of rows in clusters."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend import density
from distgpu.backend.density import Edges, Exits, Partings
from distgpu.backend.gpu.arithmetic import quotient
from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, tile_slots
from distgpu.backend.protocol import Array

EDGES, ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(64), tl.constexpr(32)
"""With more than one edge a thread, Triton would shuffle them to meet what they gather."""
NESTED, LEAST_GAP = tl.constexpr(density.NESTED), tl.constexpr(density.LEAST_GAP)
LANES = tl.constexpr(WARP)


@triton.jit
def _lower(places: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> None:
    """Looking first spares most of the atomics, which would queue at a large component."""
    tl.atomic_min(places, values, chosen & (values < tl.load(places, chosen, 0)), sem="relaxed")


@Kernel
def _offer_edges(
    chosen: tl.tensor,
    lightest: tl.tensor,
    ends: tl.tensor,
    weights: tl.tensor,
    components: tl.tensor,
    count: tl.tensor,
    degree: tl.tensor,
) -> None:
    """A first pass, with no `chosen`, finds the least weights, and a second their edges."""
    first = tl.cast(tl.program_id(0), tl.int64) * EDGES
    numbers, exists = first + tl.arange(0, EDGES), tl.arange(0, EDGES) < count - first
    # Dividing in 64 bits for each edge would take longer than reading it.
    rows = ((first % degree).to(tl.int32) + tl.arange(0, EDGES)) // degree.to(tl.int32)
    own = tl.load(components + first // degree + rows, exists, 0)
    other = tl.load(components + tl.load(ends + numbers, exists, 0), exists, 0)
    leaves = own != other
    weight = tl.load(weights + numbers, leaves, 0)
    for end in tl.static_range(2):
        side = other if end else own
        if chosen is None:
            _lower(lightest + side, weight, leaves)
        else:
            _lower(chosen + side, numbers, leaves & (weight == tl.load(lightest + side, leaves, 0)))


def lightest_edges(edges: Edges, components: Array, count: int) -> Array:
    """Weights are compared by their bits, as integers, which are in the same order."""
    ends, bits = edges.ends, edges.weights.view(f"i{edges.weights.itemsize}")
    lightest = cp.full(count, np.iinfo(bits.dtype).max, bits.dtype)
    chosen, programs = cp.full(count, ends.size, np.int64), ceil_div(ends.size, EDGES.value)
    for out in None, chosen:
        _offer_edges(
            programs,
            out,
            lightest,
            ends,
            bits,
            components,
            ends.size,
            ends.shape[1],
            num_warps=EDGES.value // WARP,
        )
    return chosen


@Kernel
def _least_in_runs(
    out: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    runs: tl.tensor,
) -> None:
    run = tl.program_id(0) % runs
    rows, exists = tile_slots(tl.program_id(0) // runs, count, ROWS)
    start, end = tl.load(offsets + run), tl.load(offsets + run + 1)
    least = tl.full((ROWS, COLUMNS), INFINITY, out.dtype.element_ty)
    for first in range(start, end, COLUMNS):
        columns = tl.arange(0, COLUMNS)[None, :] + first
        tile = tl.load(values + rows[:, None] * width + columns, columns < end, INFINITY)
        least = tl.minimum(least, tile)
    tl.store(out + rows * runs + run, tl.min(least, 1), exists)


def least_in_runs(values: Array, offsets: Array) -> Array:
    (count, width), runs = values.shape, len(offsets) - 1
    out = cp.empty((count, runs), values.dtype)
    _least_in_runs(ceil_div(count, ROWS.value) * runs, out, values, offsets, count, width, runs)
    return out


@triton.jit
def _share(near: tl.tensor, far: tl.tensor) -> tl.tensor:
    return tl.where(near < far, quotient(near, far), 1)


@triton.jit
def _score(lateness: tl.tensor) -> tl.tensor:
    """With correct rounding none is above the latest's, so that no exponential overflows."""
    gap = tl.maximum(1 - lateness, LEAST_GAP)
    return quotient(tl.full(gap.shape, 2, gap.dtype), gap)


@triton.jit
def _levels(row: tl.tensor, columns: tl.tensor, count: tl.tensor, own: tl.tensor) -> tl.tensor:
    levels = tl.load(row + columns, columns < count, INFINITY).to(own.dtype)
    return tl.where(levels == NESTED, own, levels)


@Kernel
def _memberships(
    out: tl.tensor,
    all_levels: tl.tensor,
    places: tl.tensor,
    deaths: tl.tensor,
    chosen_deaths: tl.tensor,
    exit_clusters: tl.tensor,
    exit_levels: tl.tensor,
    distances: tl.tensor,
    n_clusters: tl.tensor,
    ARE_NEW: tl.constexpr,
    TINY: tl.constexpr,
) -> None:
    """One warp has one row. It finds the extremes, then the weights, and then scales those."""
    REAL: tl.constexpr = out.dtype.element_ty
    row, count, lanes = tl.program_id(0).to(tl.int64), n_clusters.to(tl.int32), tl.arange(0, LANES)
    cluster, own = tl.load(exit_clusters + row), tl.load(exit_levels + row).to(REAL)
    parting, death = all_levels + tl.load(places + cluster) * count, tl.load(deaths + cluster)
    out, distances, death = out + row * count, distances + row * count, death.to(REAL)

    nearest, lowest = tl.full((LANES,), INFINITY, REAL), tl.full((LANES,), INFINITY, REAL)
    latest = lanes
    for first in range(0, count, LANES):
        columns = first + lanes
        nearest = tl.minimum(nearest, tl.load(distances + columns, columns < count, INFINITY))
        levels = _levels(parting, columns, count, own)
        latest, lowest = tl.where(levels < lowest, columns, latest), tl.minimum(lowest, levels)
    least_distance, least_level = tl.min(nearest), tl.min(lowest)
    peak = tl.load(chosen_deaths + tl.min(tl.where(lowest == least_level, latest, count - 1)))
    in_any = _share(tl.minimum(peak.to(REAL), own), least_level)

    totals = tl.full((LANES,), 0, REAL)
    for first in range(0, count, LANES):
        columns = first + lanes
        nearness = _share(least_distance, tl.load(distances + columns, columns < count, INFINITY))
        nearness = tl.maximum(nearness, tl.full((LANES,), TINY, REAL))
        lateness = _share(death, _levels(parting, columns, count, own))
        if ARE_NEW:
            top = _score(_share(death, least_level))
            weights = tl.sqrt(nearness) * tl.exp(_score(lateness) - top)
        else:
            weights = nearness * tl.exp(tl.exp(-1 / tl.maximum(lateness, LEAST_GAP)))
        tl.store(out + columns, weights, columns < count)
        totals += tl.where(columns < count, weights, 0)

    factor = quotient(in_any, tl.sum(totals))
    tl.debug_barrier()
    for first in range(0, count, LANES):
        columns = first + lanes
        tl.store(out + columns, tl.load(out + columns, columns < count) * factor, columns < count)


def memberships(partings: Partings, exits: Exits, distances: Array, are_new: bool) -> Array:
    out, tiny = cp.empty_like(distances), float(np.finfo(distances.dtype).tiny)
    arrays = out, *partings, *exits, distances
    _memberships(len(out), *arrays, out.shape[1], ARE_NEW=are_new, TINY=tiny, num_warps=1)
    return out
