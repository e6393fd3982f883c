"""A hash of rows that is the same however they are cut into blocks."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.protocol import DIGEST_FACTORS, Array

BLOCK = tl.constexpr(1024)
SPREAD, FIRST_MIX, SECOND_MIX = map(tl.constexpr, DIGEST_FACTORS)


@triton.jit
def mixed(bits: tl.tensor, positions: tl.tensor) -> tl.tensor:
    x = bits.to(tl.uint64) + (positions + 1).to(tl.uint64) * SPREAD
    x = (x ^ (x >> 30)) * FIRST_MIX
    x = (x ^ (x >> 27)) * SECOND_MIX
    return x ^ (x >> 31)


@Kernel
def _digest(
    out: tl.tensor,
    bits: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    shares: tl.tensor,
) -> None:
    """Some programs share each run."""
    run, totals = tl.program_id(0) // shares, tl.full((BLOCK,), 0, tl.uint64)
    start = run * step - first % step
    end = tl.minimum(start + step, count)
    for tile in range(
        tl.maximum(start, 0) + tl.program_id(0) % shares * BLOCK, end, shares * BLOCK
    ):
        slots = tile + tl.arange(0, BLOCK)
        totals += tl.where(
            slots < end, mixed(tl.load(bits + slots, slots < end, 0), slots + first), 0
        )
    tl.atomic_add(out + run, tl.sum(totals).to(tl.int64), sem="relaxed")


def digest_runs(values: Array, first: int, step: int) -> np.ndarray:
    bits = values.reshape(-1).view(f"u{values.itemsize}")
    out = cp.zeros(ceil_div(first % step + len(bits), step), np.int64)
    shares = ceil_div(warp_programs(ceil_div(len(bits), BLOCK.value)), len(out))
    _digest(len(out) * shares, out, bits, len(bits), first, step, shares)
    return to_host(out).view(np.uint64)


def digest(values: Array, first: int) -> int:
    return digest_runs(values, first, first + values.size + 1).item() if values.size else 0
