"""The GPU backend: Triton kernels on CuPy arrays, which give the CPU backend's bits."""

import cupy as xp

from distgpu.backend.gpu.accumulate import accumulate
from distgpu.backend.gpu.device import asarray, check_device, device_memory, device_name, fill
from distgpu.backend.gpu.divide import divide
from distgpu.backend.gpu.extent import extent
from distgpu.backend.gpu.moves import list_moves
from distgpu.backend.gpu.nearest import nearest
from distgpu.backend.gpu.reference import matrix, pair_distances, prepare
from distgpu.backend.gpu.rehearsal import rehearse
from distgpu.backend.gpu.tracker import track

__all__ = [
    "accumulate",
    "asarray",
    "check_device",
    "device_memory",
    "device_name",
    "divide",
    "extent",
    "fill",
    "list_moves",
    "matrix",
    "nearest",
    "pair_distances",
    "prepare",
    "rehearse",
    "track",
    "xp",
]
