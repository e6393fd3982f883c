"""The current GPU: what it is, and how rows get onto it."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from distgpu.backend.protocol import Array, Read

OLDEST_ARCHITECTURE = 80
READERS = 16
PIECE_BYTES = 8 << 20
STAGING_BYTES = 2 << 30


class Card(NamedTuple):
    name: str
    architecture: int
    multiprocessors: int
    memory: int


def current_card() -> Card:
    return _card(cp.cuda.runtime.getDevice())


@cache
def _card(device: int) -> Card:
    facts = cp.cuda.runtime.getDeviceProperties(device)
    architecture = facts["major"] * 10 + facts["minor"]
    return Card(
        facts["name"].decode(), architecture, facts["multiProcessorCount"], facts["totalGlobalMem"]
    )


def check_device() -> None:
    card = current_card()
    if card.architecture < OLDEST_ARCHITECTURE:
        raise RuntimeError(f"the {card.name} is older than compute capability 8.0")


def bind_context() -> None:
    """Make this thread's CUDA context current. Creating it may fail, which dask-cuda only logs."""
    cp.cuda.runtime.free(0)


def device_name() -> str:
    return current_card().name


def device_memory() -> int:
    return current_card().memory


def asarray(array: Any) -> Array:
    if not isinstance(array, np.ndarray) or array.nbytes <= 2 * PIECE_BYTES:
        return cp.asarray(array, order="C")
    out, step = cp.empty(array.shape, array.dtype), max(1, PIECE_BYTES // array[0].nbytes)
    pieces = [(start, min(start + step, len(out))) for start in range(0, len(out), step)]
    fill(out, pieces, lambda start, stop, staging: np.copyto(staging, array[start:stop]))
    return out


def fill(out: Array, pieces: Sequence[tuple[int, int]], read: Read) -> None:
    """Each thread reads into pinned memory and copies on its own stream, so the two overlap."""
    first, row_bytes = pieces[0][0], out.nbytes // len(out)
    largest = max(stop - start for start, stop in pieces) * row_bytes
    readers = min(READERS, len(os.sched_getaffinity(0)), max(1, STAGING_BYTES // largest))
    stream = cp.cuda.Stream.ptds

    def copy(start: int, stop: int) -> None:
        with cp.cuda.Device(out.device.id):
            pinned = cp.cuda.alloc_pinned_memory(largest)
            staging = np.ndarray((stop - start, *out.shape[1:]), out.dtype, pinned)
            read(start, stop, staging)
            target = out.data + (start - first) * row_bytes
            target.copy_from_host_async(pinned.ptr, staging.nbytes, stream)
            stream.synchronize()

    # The pool may have handed out memory that kernels on this stream still use.
    cp.cuda.get_current_stream().synchronize()
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(copy, *zip(*pieces, strict=True)))
