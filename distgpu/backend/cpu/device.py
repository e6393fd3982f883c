"""The CPU as a device: its memory and its threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import numba
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Read, Rows, cpu_threads

T = TypeVar("T")

compiled: Callable[..., Any] = partial(numba.njit, nogil=True, cache=True, error_model="numpy")

# BLAS has one thread count for the process, so only one caller at a time may change it.
_blas_lock = threading.Lock()


def device_name() -> str:
    return "CPU"


def device_memory() -> int:
    return psutil.virtual_memory().total


def asarray(array: Any) -> np.ndarray:
    return np.ascontiguousarray(to_host(array))


def fill(out: np.ndarray, pieces: Sequence[tuple[int, int]], read: Read) -> None:
    first = pieces[0][0]
    side_by_side(lambda start, stop: read(start, stop, out[start - first : stop - first]), pieces)


def rehearse(rows: Rows, metric: Metric, n_centres: int) -> None:
    """Numba compiles one loop at a time, so nothing is gained by starting early."""


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _default_threads() -> int:
    """Asked anew each time, so that a caller's `threadpool_limits` holds here too."""
    counts = [library.num_threads for library in _blas().lib_controllers]
    return max(counts, default=psutil.cpu_count() or 1)


def thread_count() -> int:
    return cpu_threads.get() or _default_threads()


def side_by_side(work: Callable[[int, int], T], ranges: Sequence[tuple[int, int]]) -> list[T]:
    """Call `work(start, stop)` for each range, on threads that each give BLAS one thread."""
    threads = min(thread_count(), len(ranges))
    if threads <= 1:
        return [work(*bounds) for bounds in ranges]
    with _blas_lock, _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda bounds: work(*bounds), ranges))


def blocks(count: int, values_each: int, least: int = 1) -> list[tuple[int, int]]:
    """Ranges of about a million values: long beside a call's cost, short beside the cache."""
    step = max(least, (1 << 20) // values_each)
    return [(start, min(start + step, count)) for start in range(0, count, step)]
