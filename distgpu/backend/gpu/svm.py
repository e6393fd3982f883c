"""The SVM solver's operations. One program runs all the steps of a working set."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import as_bits, from_bits
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.pairwise import Gram as Gram
from distgpu.backend.gpu.rows import INFINITY
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Csr
from distgpu.backend.svm import FLAT_ULPS, WorkingSet

WORKING_ROWS = 1024
MEMBERS, STRIP = tl.constexpr(WORKING_ROWS), tl.constexpr(128)


@Kernel
def _gather_block(
    block: tl.tensor,
    lines: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
) -> None:
    """The members' entries with one another, side by side, so that a step reads two short runs."""
    places, line = tl.arange(0, MEMBERS), lines + tl.load(slots + tl.program_id(0)) * length
    entries = tl.load(line + tl.load(ids + places, places < size, 0), places < size, 0.0)
    tl.store(block + tl.program_id(0) * MEMBERS + places, entries)


@triton.jit
def _extremes(errors: tl.tensor, can_rise: tl.tensor, can_fall: tl.tensor) -> tl.tuple:
    """The next member to rise, its error, and how far the highest that can fall is above that."""
    lowest, riser = tl.min(tl.where(can_rise, errors, INFINITY), 0, return_indices=True)
    return riser, lowest, tl.max(tl.where(can_fall, errors, -INFINITY)) - lowest


@Kernel
def _descend(
    all_changes: tl.tensor,
    step_count: tl.tensor,
    barred: tl.tensor,
    block: tl.tensor,
    all_errors: tl.tensor,
    all_ids: tl.tensor,
    room: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    tolerance_bits: tl.tensor,
    most_steps: tl.tensor,
    FLAT: tl.constexpr,
    TINY: tl.constexpr,
) -> None:
    """Errors and changes stay in registers. The places past the last member have no room."""
    REAL: tl.constexpr = block.dtype.element_ty
    places, tolerance = tl.arange(0, MEMBERS), from_bits(tolerance_bits, REAL)
    exists = places < size
    ids = tl.load(all_ids + places, exists, 0)
    errors = tl.load(all_errors + ids, exists, 0.0)
    least = tl.load(room + places, exists, 0.0)
    greatest = tl.load(room + size + places, exists, 0.0)
    diagonal = tl.load(block + places * (MEMBERS + 1), exists, 0.0)

    changes, steps = tl.full((MEMBERS,), 0, REAL), 0 * most_steps
    riser, lowest, gap = _extremes(errors, changes < greatest, changes > least)
    while (gap > tolerance) & (steps < most_steps):
        shared = tl.load(block + riser * MEMBERS + places)
        own, excess = tl.load(block + riser * (MEMBERS + 1)), errors - lowest
        flattest = (tl.abs(own) + tl.abs(diagonal)) * FLAT + TINY
        wanted = excess / tl.maximum((own - shared) + (diagonal - shared), flattest)
        faller = tl.argmax(tl.where((changes > least) & (excess > 0), excess * wanted, -1.0), 0)
        # Only NaN could choose a place that has no line.
        slopes = shared - tl.load(block + faller * MEMBERS + places, faller < size, 0.0)

        rises, falls = places == riser, places == faller
        up, down = greatest - changes, changes - least
        step = tl.min(tl.where(rises, up, tl.where(falls, tl.minimum(wanted, down), INFINITY)))
        changes = tl.where(rises, tl.where(step < up, changes + step, greatest), changes)
        changes = tl.where(falls, tl.where(step < down, changes - step, least), changes)
        errors += step * slopes
        riser, lowest, gap = _extremes(errors, changes < greatest, changes > least)
        steps += 1

    changes = tl.minimum(tl.maximum(changes, least), greatest)
    tl.store(all_changes + places, changes, exists)
    tl.store(barred + ids, tl.where(changes == greatest, INFINITY, 0.0), exists)
    tl.store(barred + length + ids, tl.where(changes == least, INFINITY, 0.0), exists)
    tl.store(step_count, steps)


def descend(
    members: WorkingSet,
    lines: Array,
    errors: Array,
    barred: Array,
    tolerance: float,
    most_steps: int,
) -> tuple[Array, Array]:
    (ids, slots, room), size, length = members, len(members.ids), lines.shape[1]
    block, real = cp.empty((size, WORKING_ROWS), lines.dtype), np.finfo(lines.dtype)
    changes, steps = cp.empty(size, lines.dtype), cp.empty(1, np.int64)
    _gather_block(size, block, lines, ids, slots, size, length, num_warps=4)
    _descend(
        1,
        *(changes, steps, barred, block, errors, ids, room, size, length),
        *(as_bits(tolerance, precision_for(lines.dtype)), most_steps),
        FLAT=FLAT_ULPS * float(real.eps),
        TINY=float(real.tiny),
        num_warps=8,
    )
    return changes, steps


@triton.jit
def _two_sum(x: tl.tensor, y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rounded sum, and exactly what it lacks."""
    total = x + y
    taken = total - x
    return total, (x - (total - taken)) + (y - taken)


@Kernel
def _add_lines(
    out: tl.tensor,
    sums: tl.tensor,
    shifts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    lines: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
) -> None:
    """A thread has one sum. The lines of zero weights, often most of them, are not read."""
    strips = tl.cdiv(length, STRIP)
    row, columns = tl.program_id(0) // strips, tl.program_id(0) % strips * STRIP
    columns += tl.arange(0, STRIP)
    inside, places = columns < length, row * length + columns
    rest = tl.full((STRIP,), 0, out.dtype.element_ty)
    total = rest + tl.load(shifts + row)
    if sums is not None:
        total, rest = _two_sum(total, tl.load(sums + places, inside, 0.0))
        rest += tl.load(sums + count * length + places, inside, 0.0)
    for entry in tl.range(tl.load(offsets + row), tl.load(offsets + row + 1), loop_unroll_factor=8):
        weight = tl.load(weights + entry)
        line = tl.load(lines + tl.load(slots + entry) * length + columns, inside & (weight != 0), 0)
        product = weight * line
        total, lost = _two_sum(total, product)
        rest += lost + tl.fma(weight, line, -product)
    total, rest = _two_sum(total, rest)
    tl.store(out + places, total, inside)
    tl.store(out + count * length + places, rest, inside)


def add_lines(sums: Array | None, shifts: Array, matrix: Csr, lines: Array) -> Array:
    count, length = len(shifts), lines.shape[1]
    out, programs = cp.empty((2, count, length), lines.dtype), count * ceil_div(length, STRIP.value)
    _add_lines(programs, out, sums, shifts, *matrix, lines, count, length, num_warps=4)
    return out
