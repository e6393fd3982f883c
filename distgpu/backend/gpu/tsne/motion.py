"""One step of the descent, and how far the points then reach, in one launch each."""

import cupy as cp
import triton.language as tl

from distgpu.backend import tsne
from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.arithmetic import as_bits, from_bits
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, tile_slots
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.tsne import Motion, Pace, degrees_of_freedom

VALUES, SCANNED = tl.constexpr(512), tl.constexpr(4096)
GAIN_RISE, GAIN_FALL = tl.constexpr(tsne.GAIN_RISE), tl.constexpr(tsne.GAIN_FALL)
LEAST_GAIN = tl.constexpr(tsne.LEAST_GAIN)


@Kernel
def _move(
    out: tl.tensor,
    positions: tl.tensor,
    velocities: tl.tensor,
    gains: tl.tensor,
    attraction: tl.tensor,
    repulsion: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    exaggeration: tl.tensor,
    momentum: tl.tensor,
    learning_rate: tl.tensor,
    AXES: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    REAL: tl.constexpr = out.dtype.element_ty
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    exists = places < count * AXES
    pull = from_bits(exaggeration, REAL) * tl.load(attraction + places, exists)
    push = tl.load(repulsion + places % AXES * count + places // AXES, exists) / tl.load(total)
    gradient = FACTOR * (pull - push)
    velocity, gain = tl.load(velocities + places, exists), tl.load(gains + places, exists)
    gain = tl.where(velocity * gradient < 0, gain + GAIN_RISE, gain * GAIN_FALL)
    gain = tl.where(gain < LEAST_GAIN, LEAST_GAIN, gain)
    gradient *= gain
    velocity = from_bits(momentum, REAL) * velocity - from_bits(learning_rate, REAL) * gradient
    tl.store(positions + places, tl.load(positions + places, exists) + velocity, exists)
    tl.store(velocities + places, velocity, exists)
    tl.store(gains + places, gain, exists)
    tl.store(out + places, gradient, exists)


def move(motion: Motion, attraction: Array, repulsion: Array, pace: Pace) -> Array:
    out, (count, width) = cp.empty_like(attraction), attraction.shape
    numbers = (as_bits(number, precision_for(out.dtype)) for number in pace)
    _move(
        ceil_div(out.size, VALUES.value),
        *(out, *motion, attraction, repulsion, repulsion[-1].sum(keepdims=True), count, *numbers),
        AXES=width,
        FACTOR=2 + 2 / degrees_of_freedom(width),
    )
    return out


@Kernel
def _ends(out: tl.tensor, positions: tl.tensor, count: tl.tensor) -> None:
    places, _ = tile_slots(tl.program_id(0), count, SCANNED)
    values = tl.load(positions + places)
    values = tl.where(values == values, values, INFINITY)
    tl.store(out + 2 * tl.program_id(0), tl.min(values))
    tl.store(out + 2 * tl.program_id(0) + 1, tl.max(values))


def ends(positions: Array) -> tuple[float, float]:
    """The host has to wait for them anyway, so it takes the ends of the programs' ends."""
    out = cp.empty((ceil_div(positions.size, SCANNED.value), 2), positions.dtype)
    _ends(len(out), out, positions, positions.size, num_warps=8)
    found = to_host(out)
    return float(found.min()), float(found.max())
