"""The CPU as a device: its memory and its threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

import numba
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Read, Rows, cpu_threads, pulse

T = TypeVar("T")

BLOCK_VALUES = 1 << 20
"""Long beside a call's cost, and short beside the cache."""

compiled: Callable[..., Any] = partial(numba.njit, nogil=True, cache=True, error_model="numpy")
borrowing: Callable[..., Any] = partial(compiled, _nrt=False)
"""For what a hot loop calls. It may make no array, and spares the atomic count of references."""

# BLAS has one thread count for the process, so only one caller at a time may change it.
_blas_lock = threading.Lock()


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba compiles a loop again for each mix of those and writable arrays."""
    view = array.view()
    view.flags.writeable = False
    return view


def device_name() -> str:
    return "CPU"


def device_id() -> str:
    return "CPU"


def free_memory() -> int:
    return psutil.virtual_memory().available


def release_memory() -> None:
    """NumPy keeps no pool."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError)


def asarray(array: Any) -> np.ndarray:
    return np.ascontiguousarray(to_host(array))


download = asarray
upload = np.copyto


def settle() -> None:
    """Every operation has ended when it returns."""


def pinned(array: np.ndarray) -> AbstractContextManager[bool]:
    return nullcontext(True)


def fill(out: np.ndarray, pieces: Sequence[tuple[int, int]], read: Read, readers: Executor) -> None:
    def copy(start: int, stop: int) -> None:
        read(start, stop, out[start - pieces[0][0] : stop - pieces[0][0]])

    list(readers.map(copy, *zip(*pieces, strict=True)))


def rehearse(rows: Rows, metric: Metric, n_centres: int) -> None:
    """Numba compiles one loop at a time, so nothing is gained by starting early."""


@cache
def _blas() -> ThreadpoolController:
    import_module("scipy.linalg")  # Numba's products use its BLAS, which is found only if loaded.
    return ThreadpoolController().select(user_api="blas")


def _default_threads() -> int:
    """Asked anew each time, so that a caller's `threadpool_limits` holds here too."""
    counts = [library.num_threads for library in _blas().lib_controllers]
    return max(counts) if counts else psutil.cpu_count() or 1


def thread_count() -> int:
    return cpu_threads.get() or _default_threads()


def side_by_side(
    work: Callable[[int, int], T], ranges: Sequence[tuple[int, int]], one_blas_thread: bool = False
) -> list[T]:
    """Call `work(start, stop)` for each range, on threads that each give BLAS one thread.

    A lone range leaves BLAS its own threads, unless its bits reach a result.
    """
    threads, go_on = min(thread_count(), len(ranges)) if len(ranges) > 1 else 1, pulse.get()

    def call(bounds: tuple[int, int]) -> T:
        go_on()
        return work(*bounds)

    if threads <= 1 and not one_blas_thread:
        return list(map(call, ranges))
    with _blas_lock, _blas().limit(limits=1):
        if threads <= 1:
            return list(map(call, ranges))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(call, ranges))


def on_one_thread(function: Callable[..., T], *args: Any) -> T:
    """A call to BLAS or LAPACK whose bits reach a result."""
    return side_by_side(lambda *_: function(*args), [(0, 0)], one_blas_thread=True)[0]


def one_a_thread(make: Callable[[], T]) -> Callable[[], T]:
    """For buffers that outlast a tile. A Dask worker's `malloc` maps and unmaps each new one."""
    made = cache(lambda thread: make())
    return lambda: made(threading.get_ident())


def blocks(count: int, values_each: int, least: int = 1) -> list[tuple[int, int]]:
    """Ranges of about `BLOCK_VALUES` values."""
    step = max(least, BLOCK_VALUES // values_each)
    return [(start, min(start + step, count)) for start in range(0, count, step)]
