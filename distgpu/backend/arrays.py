"""Arrays on the host and on a GPU, for code that may run where CuPy is missing."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

PIECE_BYTES = 8 << 20
MOST_READERS = 16

_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory


def on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(array, "__cuda_array_interface__")


def to_gpu(array: Any) -> Any:
    """As a CuPy array, without a copy if it is on a GPU already."""
    import cupy

    if isinstance(array, cupy.ndarray):
        return array
    if on_gpu(array) and hasattr(array, "__dlpack__"):
        return cupy.from_dlpack(array)
    return cupy.asarray(array)


def to_host(array: Any) -> np.ndarray:
    """A NumPy or CuPy array as a NumPy array."""
    return array.get() if hasattr(array, "get") else np.asarray(array)


def placeholder(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that take no memory, for a plan that needs only a shape and a type."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def pieces_of(start: int, stop: int, row_bytes: int) -> list[tuple[int, int]]:
    """Cut rows that are in memory into ranges for threads to copy."""
    step = max(1, PIECE_BYTES // row_bytes)
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


def runs_within(totals: np.ndarray, most: float, longest: int = sys.maxsize) -> list[range]:
    """From running totals, runs of items that add up to `most` or less, or are single."""
    runs, start = [], 0
    while start < len(totals):
        fitting = int(np.searchsorted(totals, most + (totals[start - 1] if start else 0), "right"))
        runs.append(range(start, max(start + 1, min(fitting, start + longest))))
        start = runs[-1].stop
    return runs


def copying(array: np.ndarray) -> tuple[list[tuple[int, int]], Callable[..., None]]:
    """The pieces of an array in memory, and how to read one, as `Backend.fill` takes them."""
    pieces = pieces_of(0, len(array), array.nbytes // len(array))
    return pieces, lambda start, stop, out: np.copyto(out, array[start:stop])


def reader_count() -> int:
    return min(MOST_READERS, os.cpu_count() or 1)
