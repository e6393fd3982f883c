"""The lightest edges between components, and the nearest exemplar of each cluster."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.density import Edges
from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, tile_slots
from distgpu.backend.protocol import Array

EDGES, ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(64), tl.constexpr(32)
"""With more than one edge a thread, Triton would shuffle them to meet what they gather."""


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
