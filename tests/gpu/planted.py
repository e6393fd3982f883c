"""A float32 kernel that can be made to slip into float64."""

import triton.language as tl

from distgpu.backend.gpu.launch import Kernel


@Kernel
def third(values, WIDEN: tl.constexpr):
    value = tl.load(values)
    if WIDEN:
        value = value.to(tl.float64)
    tl.store(values, value * value / 3)
