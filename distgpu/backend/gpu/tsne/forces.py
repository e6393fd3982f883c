"""The forces on each point. It gathers its own, so that no two programs add to one sum."""

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div
from distgpu.backend.gpu.rows import tile_slots
from distgpu.backend.protocol import Array, Csr
from distgpu.backend.tsne import Cells

GATHERS, GATHERED_AXES = tl.constexpr(4), tl.constexpr(8)
"""A thread loads so many neighbours at once. With more axes, it has registers for only one."""
LANES, TINY = tl.constexpr(WARP), tl.constexpr(2.0**-126)


@triton.jit
def _similarity(squared: tl.tensor, AXES: tl.constexpr) -> tl.tensor:
    if AXES <= 2:
        result = 1 / (1 + squared)
    else:
        base = (AXES - 1) / (AXES - 1 + squared)
        result = tl.sqrt(base) if AXES % 2 else tl.full(base.shape, 1, base.dtype)
        for _ in tl.static_range(AXES // 2):
            result *= base
    return result


@triton.jit
def _coordinates(points: tl.tensor, ids: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    """A tensor for each axis. A tile of them all would be shuffled between threads."""
    found: tl.tuple = ()
    if AXES == 2 and points.dtype.element_ty == tl.float32:  # one gather brings both
        pair = tl.load(points.to(tl.pointer_type(tl.int64)) + ids)
        for axis in tl.static_range(AXES):
            found += ((pair >> 32 * axis).to(tl.int32).to(tl.float32, bitcast=True),)
    else:
        for axis in tl.static_range(AXES):
            found += (tl.load(points + ids.to(tl.int64) * AXES + axis),)
    return found


@triton.jit
def _offsets(own: tl.tuple, others: tl.tuple, AXES: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """On each axis, and the sum of their squares."""
    offsets: tl.tuple = (own[0] - others[0],)
    squared = offsets[0] * offsets[0]
    for axis in tl.static_range(1, AXES):
        offsets += (own[axis] - others[axis],)
        squared = tl.fma(offsets[axis], offsets[axis], squared)
    return offsets, squared


@triton.jit
def _added(forces: tl.tuple, offsets: tl.tuple, factor: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    sums: tl.tuple = ()
    for axis in tl.static_range(AXES):
        sums += (tl.fma(factor, offsets[axis], forces[axis]),)
    return sums


@Kernel
def _attract(
    out: tl.tensor,
    costs: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    """One warp has one point."""
    row = tl.program_id(0).to(tl.int64)
    own, end = _coordinates(positions, row, AXES), tl.load(starts + row + 1)
    STEP: tl.constexpr = GATHERS * LANES if AXES <= GATHERED_AXES else LANES
    cost = tl.full((STEP,), 0, out.dtype.element_ty)
    forces = (cost,) * AXES
    for first in range(tl.load(starts + row), end, STEP):
        entries = first + tl.arange(0, STEP)
        others = tl.load(columns + entries, entries < end, 0)
        affinity = tl.load(weights + entries, entries < end, 0)
        offsets, squared = _offsets(own, _coordinates(positions, others, AXES), AXES)
        similarity = _similarity(squared, AXES)
        forces = _added(forces, offsets, affinity * similarity, AXES)
        if costs is not None:
            cost += affinity * tl.log(tl.maximum(affinity / tl.maximum(similarity, TINY), TINY))
    for axis in tl.static_range(AXES):
        tl.store(out + row * AXES + axis, tl.sum(forces[axis]))
    if costs is not None:
        tl.store(costs + row, tl.sum(cost))


def attract(affinities: Csr, positions: Array, costs: Array | None = None) -> Array:
    out, (count, width) = cp.empty_like(positions), positions.shape
    _attract(count, out, costs, *affinities, positions, AXES=width, num_warps=1)
    return out


@Kernel
def _repel(
    out: tl.tensor,
    centres: tl.tensor,
    masses: tl.tensor,
    reaches: tl.tensor,
    skips: tl.tensor,
    leaves: tl.tensor,
    n_cells: tl.tensor,
    count: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    """Each thread walks the tree for one leaf. A warp's leaves are close, and so are its paths."""
    slots, exists = tile_slots(tl.program_id(0), count, LANES)
    leaf, end = tl.load(leaves + slots), n_cells.to(tl.int32)
    own, total = _coordinates(centres, leaf, AXES), tl.full((LANES,), 0, out.dtype.element_ty)
    forces, cell = (total,) * AXES, tl.full((LANES,), 0, tl.int32)
    while tl.min(cell) < end:
        met = tl.minimum(cell, end - 1)
        offsets, squared = _offsets(own, _coordinates(centres, met, AXES), AXES)
        is_far, similarity = squared >= tl.load(reaches + met), _similarity(squared, AXES)
        mass = tl.load(masses + met) - (cell == leaf).to(total.dtype)
        share = tl.where(is_far & (cell < end), mass * similarity, 0)
        forces, total = _added(forces, offsets, share * similarity, AXES), total + share
        cell = tl.where(is_far, tl.load(skips + met), met + 1)
    for axis in tl.static_range(AXES):
        tl.store(out + axis * count + slots, forces[axis], exists)
    tl.store(out + AXES * count + slots, total, exists)


def repel(cells: Cells, leaves: Array) -> Array:
    (n_cells, width), count = cells.centres.shape, len(leaves)
    out = cp.empty((width + 1, count), cells.centres.dtype)
    _repel(ceil_div(count, WARP), out, *cells, leaves, n_cells, count, AXES=width, num_warps=1)
    return out
