"""UMAP's bandwidths, and one epoch of its layout. A thread has one row, or a part of a wide one."""

import cupy as cp
import triton
import triton.language as tl
from triton.language.extra import libdevice

from distgpu.backend import umap
from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div
from distgpu.backend.precision import power_of_two
from distgpu.backend.protocol import Array

OCTAVES, HALVINGS = tl.constexpr(umap.OCTAVES), tl.constexpr(umap.HALVINGS)
SOFTENING, TOUCHING = tl.constexpr(umap.SOFTENING), tl.constexpr(umap.TOUCHING)
MULTIPLIER, INCREMENT = tl.constexpr(umap.MULTIPLIER), tl.constexpr(umap.INCREMENT)
LONGEST_MOVE, GOLDEN = tl.constexpr(umap.LONGEST_MOVE), tl.constexpr(umap.GOLDEN)
HIGHEST_POWER = tl.constexpr(umap.HIGHEST_POWER)
WARPS, THREAD_AXES = 2, 4
THREADS = tl.constexpr(WARPS * WARP)


@Kernel
def _bisect(out: tl.tensor, gaps: tl.tensor, count: tl.tensor, width: tl.tensor) -> None:
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS), count - 1)
    goal = tl.log2(width.to(tl.float32))
    octaves, steps = tl.full((THREADS,), 0, tl.float32), tl.full((THREADS,), OCTAVES, tl.float32)
    for _ in range(HALVINGS):
        totals, rates = tl.full((THREADS,), 0, tl.float32), -tl.exp2(-octaves)
        for column in range(1, width):
            totals += tl.exp(tl.load(gaps + rows * width + column) * rates)
        steps *= 0.5
        octaves += tl.where(totals > goal, -steps, steps)
    tl.store(out + rows, tl.exp2(octaves))


def bandwidths(gaps: Array) -> Array:
    out = cp.empty(len(gaps), gaps.dtype)
    _bisect(ceil_div(len(gaps), THREADS.value), out, gaps, *gaps.shape, num_warps=WARPS)
    return out


@triton.jit
def _place(places: tl.tensor, rows: tl.tensor, axes: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(places + rows.to(tl.int64) * WIDTH + axes, axes < WIDTH, 0)


@triton.jit
def _square_and_power(away: tl.tensor, a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    square = tl.sum(away * away, 1)[:, None]
    return square, tl.minimum(a * tl.exp2(b * libdevice.fast_log2f(square)), HIGHEST_POWER)


@triton.jit
def _clipped(move: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(move, -LONGEST_MOVE), LONGEST_MOVE)


@Kernel
def _move(
    out: tl.tensor,
    places: tl.tensor,
    others: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    marks: tl.tensor,
    paces: tl.tensor,
    keys: tl.tensor,
    draws: tl.tensor,
    forces: tl.tensor,
    left: tl.tensor,
    count: tl.tensor,
    n_others: tl.tensor,
    PUSHES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    AXES: tl.constexpr,
) -> None:
    """All rows draw as many links, so no thread waits for a hub's. Spare ones copy the last row."""
    numbers = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, axes = tl.minimum(numbers, count - 1), tl.arange(0, AXES)[None, :]
    a, b = tl.load(forces), tl.load(forces + 1)
    pull, push = tl.load(forces + 2), tl.load(forces + 3)
    rates = tl.load(paces + rows) * (tl.load(forces + 4) * left.to(tl.float32))
    bits = tl.load(keys + rows) + (left * GOLDEN).to(tl.uint32)
    phases, states = (bits >> 16).to(tl.float32) * (1 / 65536), bits ^ bits >> 15
    starts = tl.load(offsets + rows)
    lengths = (tl.load(offsets + rows + 1) - starts).to(tl.int32)
    longest, own = tl.max(lengths), _place(places, rows, axes, WIDTH)
    for _ in range(draws):
        links, counts, most = starts, lengths, longest
        while most > 1:
            halves = counts >> 1
            is_past = tl.load(marks + links + halves - 1, halves > 0, 0) <= phases
            links += tl.where(is_past, halves, 0)
            counts -= halves
            most -= most >> 1
        phases += 1
        away = own - _place(others, tl.load(columns + links), axes, WIDTH)
        square, power = _square_and_power(away, a, b)
        strength = libdevice.fast_dividef(-(b + b) * power, (square + TOUCHING) * (1 + power))
        own += _clipped(strength * away) * (rates * pull)
        for _push in range(PUSHES):
            states = states * MULTIPLIER + INCREMENT
            away = own - _place(others, states.to(tl.int64) * n_others >> 32, axes, WIDTH)
            square, power = _square_and_power(away, a, b)
            strength = libdevice.fast_dividef((b + b) * push, (square + SOFTENING) * (1 + power))
            own += _clipped(strength * away) * rates
    tl.store(out + numbers * WIDTH + axes, own, (numbers < count) & (axes < WIDTH))


def epoch(
    places: Array, others: Array, pulls: umap.Pulls, forces: Array, pushes: int, left: int
) -> Array:
    out, (count, width) = cp.empty_like(places), places.shape
    axes = power_of_two(width)
    rows = max(1, THREADS.value * min(axes, THREAD_AXES) // axes)
    _move(
        ceil_div(count, rows),
        *(out, places, others, *pulls, forces, left, count, len(others)),
        PUSHES=pushes,
        WIDTH=width,
        ROWS=rows,
        AXES=axes,
        num_warps=WARPS,
    )
    return out
