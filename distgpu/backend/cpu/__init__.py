"""The CPU backend: each operation's readable definition, and the oracle of the GPU's."""

import numpy as xp

from distgpu.backend.cpu.accumulate import accumulate, divide, extent, list_moves
from distgpu.backend.cpu.device import asarray, device_memory, device_name, fill, rehearse
from distgpu.backend.cpu.nearest import nearest, track
from distgpu.backend.cpu.reference import matrix, pair_distances, prepare

__all__ = [
    "accumulate",
    "asarray",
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
