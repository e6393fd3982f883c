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
def _digest(out: tl.tensor, bits: tl.tensor, count: tl.tensor, first: tl.tensor) -> None:
    totals = tl.full((BLOCK,), 0, tl.uint64)
    for tile in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        slots = tl.cast(tile, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        totals += tl.where(
            slots < count, mixed(tl.load(bits + slots, slots < count, 0), slots + first), 0
        )
    tl.atomic_add(out, tl.sum(totals).to(tl.int64), sem="relaxed")


def digest(values: Array, first: int) -> int:
    out, bits = cp.zeros(1, np.int64), values.reshape(-1).view(f"u{values.itemsize}")
    _digest(warp_programs(ceil_div(len(bits), BLOCK.value)), out, bits, len(bits), first)
    return to_host(out).item() % 2**64
