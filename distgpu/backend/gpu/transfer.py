"""Move arrays between the host and the GPU, through pinned memory where they are large."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import cupy as cp
import numpy as np

from distgpu.backend.arrays import PIECE_BYTES, copying, reader_count
from distgpu.backend.protocol import Array, Read

buffers = cp.cuda.PinnedMemoryPool()
"""Apart from the small buffers of reading, which are worth keeping between jobs."""

_streams = threading.local()


def asarray(array: Any) -> Array:
    if not isinstance(array, np.ndarray) or array.nbytes <= 2 * PIECE_BYTES:
        return cp.asarray(array, order="C")
    out = cp.empty(array.shape, array.dtype)
    settle()
    with ThreadPoolExecutor(reader_count()) as readers:
        fill(out, *copying(array), readers)
    return out


def download(array: Array) -> np.ndarray:
    with array.device:
        out = np.ndarray(array.shape, array.dtype, buffers.malloc(max(array.nbytes, 1)))
        return array.get(_own_stream(), out=out)


def moment() -> Any:
    """When the work that this thread has started so far will have ended."""
    return cp.cuda.get_current_stream().record(cp.cuda.Event(disable_timing=True))


def download_after(array: Array, moment: Any) -> np.ndarray:
    """An array that has settled by some moment, without waiting for the work after that."""
    _own_stream().wait_event(moment)
    return array.get(_own_stream())


def settle() -> None:
    cp.cuda.get_current_stream().synchronize()


def fill(out: Array, pieces: Sequence[tuple[int, int]], read: Read, readers: Executor) -> None:
    """Each thread reads into pinned memory and copies on its own stream, so the two overlap."""
    first = pieces[0][0]
    largest = max(stop - start for start, stop in pieces) * (out.nbytes // len(out))

    def copy(start: int, stop: int) -> None:
        target = out[start - first : stop - first]
        with out.device:
            staging = np.ndarray(target.shape, out.dtype, cp.cuda.alloc_pinned_memory(largest))
        read(start, stop, staging)
        upload(target, staging)

    list(readers.map(copy, *zip(*pieces, strict=True)))


def upload(out: Array, array: np.ndarray) -> None:
    with out.device:
        stream = _own_stream()
        out.data.copy_from_host_async(array.ctypes.data, array.nbytes, stream)
        stream.synchronize()


def _own_stream() -> Any:
    """This thread's, on the current device. It does not wait for the default stream."""
    streams, device = vars(_streams), str(cp.cuda.runtime.getDevice())
    if device not in streams:
        streams[device] = cp.cuda.Stream(non_blocking=True)
    return streams[device]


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
