"""Move arrays between the host and the GPU, through pinned memory where they are large."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import cupy as cp
import numpy as np

from distgpu.backend.arrays import PIECE_BYTES, pieces_of, reader_count
from distgpu.backend.protocol import Array, Read


def asarray(array: Any) -> Array:
    if not isinstance(array, np.ndarray) or array.nbytes <= 2 * PIECE_BYTES:
        return cp.asarray(array, order="C")
    out = cp.empty(array.shape, array.dtype)
    settle()
    fill(
        out,
        pieces_of(0, len(array), array[0].nbytes),
        lambda start, stop, staging: np.copyto(staging, array[start:stop]),
        reader_count(),
    )
    return out


def download(array: Array) -> np.ndarray:
    return array.get(out=_pinned_like(array, array.nbytes))


def settle() -> None:
    cp.cuda.get_current_stream().synchronize()


def fill(out: Array, pieces: Sequence[tuple[int, int]], read: Read, readers: int) -> None:
    """Each thread reads into pinned memory and copies on its own stream, so the two overlap."""
    first = pieces[0][0]
    largest = max(stop - start for start, stop in pieces) * (out.nbytes // len(out))

    def copy(start: int, stop: int) -> None:
        target = out[start - first : stop - first]
        with out.device:
            staging = _pinned_like(target, largest)
        read(start, stop, staging)
        upload(target, staging)

    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(copy, *zip(*pieces, strict=True)))


def upload(out: Array, array: np.ndarray) -> None:
    with out.device:
        stream = cp.cuda.Stream(non_blocking=True)
        out.data.copy_from_host_async(array.ctypes.data, array.nbytes, stream)
        stream.synchronize()


@contextmanager
def pinned(array: np.ndarray) -> Iterator[bool]:
    """Locking pages that exist takes a fifteenth of the time of allocating pinned ones."""
    runtime = cp.cuda.runtime
    try:
        runtime.hostRegister(array.ctypes.data, array.nbytes, 0)
        is_locked = True
    except runtime.CUDARuntimeError:  # another job has locked it, or the system will not
        is_locked = False
    try:
        yield is_locked
    finally:
        if is_locked:
            runtime.hostUnregister(array.ctypes.data)


def _pinned_like(array: Array, size: int) -> np.ndarray:
    return np.ndarray(array.shape, array.dtype, cp.cuda.alloc_pinned_memory(max(size, 1)))
