"""Points to a mesh's nodes, and back. Nodes add their shares in fixed point, so in any order."""

from importlib import import_module
from types import ModuleType

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import tile_slots
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.tsne import STENCIL, Mesh

POINTS, NODES = tl.constexpr(64), tl.constexpr(STENCIL)
WHOLE = tl.constexpr(2.0**31)
"""One point, in fixed point."""


def fft() -> ModuleType:
    """It calls cuFFT directly, where `cupy.fft` may go through nvmath. It is slow to import."""
    return import_module("cupyx.scipy.fft")


@triton.jit
def _stencils(
    positions: tl.tensor,
    points: tl.tensor,
    low: tl.tensor,
    density: tl.tensor,
    side: tl.tensor,
    AXES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """In a column for each point, the flat numbers of its nodes, and their shares of it."""
    REAL: tl.constexpr = positions.dtype.element_ty
    corners = tl.arange(0, NODES**AXES)[:, None]
    nodes, shares = 0, 1.0
    for axis in tl.static_range(AXES):
        coordinate = tl.load(positions + points[None, :] * AXES + axis)
        place = (coordinate - from_bits(low, REAL)) * from_bits(density, REAL)
        step = corners // NODES**axis % NODES
        away = tl.abs(place - tl.floor(place) - (step - 1).to(REAL))
        rest = 2 - away
        shares *= tl.where(away < 1, 4 - 3 * away * away * rest, rest * rest * rest) / 6
        nodes = nodes * side.to(tl.int32) + place.to(tl.int32) + step
    return nodes, shares


@Kernel
def _spread(
    totals: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    density: tl.tensor,
    side: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    points, exists = tile_slots(tl.program_id(0), count, POINTS)
    nodes, shares = _stencils(positions, points, low, density, side, AXES)
    tl.atomic_add(totals + nodes, (shares * WHOLE).to(tl.int64), exists[None, :], sem="relaxed")


@Kernel
def _interpolate(
    out: tl.tensor,
    fields: tl.tensor,
    field_size: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    density: tl.tensor,
    side: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    points, exists = tile_slots(tl.program_id(0), count, POINTS)
    nodes, shares = _stencils(positions, points, low, density, side, AXES)
    for field in tl.static_range(AXES + 1):
        values = tl.load(fields + field * field_size + nodes)
        tl.store(out + field * count + points, tl.sum(values * shares, 0), exists)


def _at_points(kernel: Kernel, positions: Array, mesh: Mesh, *args: Array) -> None:
    (count, width), precision = positions.shape, precision_for(positions.dtype)
    grid = as_bits(mesh.low, precision), as_bits(1 / mesh.spacing, precision), mesh.side
    kernel(ceil_div(count, POINTS.value), *args, positions, count, *grid, AXES=width, num_warps=2)


def spread(positions: Array, mesh: Mesh) -> Array:
    totals = cp.zeros((mesh.side,) * positions.shape[1], cp.int64)
    _at_points(_spread, positions, mesh, totals)
    return cp.multiply(totals, 1 / WHOLE.value, dtype=positions.dtype)


def interpolate(fields: Array, positions: Array, mesh: Mesh) -> Array:
    out, size = cp.empty((len(fields), len(positions)), fields.dtype), fields.size // len(fields)
    _at_points(_interpolate, positions, mesh, out, cp.ascontiguousarray(fields), size)
    return out
