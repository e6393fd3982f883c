"""Turn fixed-point sums into means: the one step that takes float64, whatever the rows' type."""

import cupy as cp
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import tile_slots
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array

BLOCK = tl.constexpr(512)


@Kernel
def _divide(
    out: tl.tensor,
    sums: tl.tensor,
    divisors: tl.tensor,
    units: tl.tensor,
    count: tl.tensor,
    limbs: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    slots, exists = tile_slots(tl.program_id(0), count, BLOCK)
    divisor = tl.load(divisors + slots // WIDTH).to(tl.float64)
    divisor = tl.where(divisor > 0, divisor, 1.0)
    mean = tl.zeros((BLOCK,), tl.float64)
    for limb in range(limbs):
        share = tl.load(sums + count * limb + slots).to(tl.float64) / divisor
        mean += share * tl.load(units + limb * WIDTH + slots % WIDTH)
    tl.store(out + slots, mean, exists)


def divide(sums: Array, divisors: Array, units: Array, precision: Precision) -> Array:
    limbs, n_clusters, width = sums.shape
    out = cp.empty((n_clusters, width), precision.dtype)
    _divide(
        ceil_div(out.size, BLOCK.value), out, sums, divisors, units, out.size, limbs, WIDTH=width
    )
    return out
