"""The GPU backend: Triton kernels on CuPy arrays, which give the CPU backend's bits."""

import cupy as xp

from distgpu.backend.gpu.accumulate import accumulate
from distgpu.backend.gpu.device import asarray, check_device, device_memory, device_name, fill
from distgpu.backend.gpu.extent import extent
from distgpu.backend.gpu.moves import list_moves
from distgpu.backend.gpu.nearest import nearest
from distgpu.backend.gpu.reference import matrix, pair_distances, prepare
from distgpu.backend.gpu.tracker import Tracker as track

__all__ = [
    "accumulate",
    "asarray",
    "check_device",
    "device_memory",
    "device_name",
    "extent",
    "fill",
    "list_moves",
    "matrix",
    "nearest",
    "pair_distances",
    "prepare",
    "track",
    "xp",
]
