"""Arrays that may stay on this process's device from one call to the next, as an index's do."""

import os
from typing import Any

import numpy as np

from distgpu.backend.arrays import on_gpu, to_host
from distgpu.backend.protocol import Backend
from distgpu.backend.select import count_gpus, get_backend, resolve_backend
from distgpu.runtime.dataset import LAZY_CHUNK_BYTES, Dataset
from distgpu.runtime.inputs import Home, current_client, is_dask
from distgpu.runtime.room import SMALL_BYTES, free_room
from distgpu.runtime.settings import backend_setting, memory_limit

KEPT_SHARE, SCRATCH_SHARE = 1 / 2, 1 / 4
"""Shares of the memory limit, or of the free memory if that is less."""
MOST_HOST_SCRATCH, MOST_GPU_SCRATCH = 1 << 30, 8 << 30
PLANNED_CHUNK_ROWS = 1 << 16
CHUNK_COPIES = 8
"""How many copies of a chunk a thread may hold while it copies stored rows."""


def backend_here(home: Home) -> Backend | None:
    """This process's backend, or None if arrays with this home are left to a cluster."""
    name = resolve_backend(backend_setting())
    if (home is Home.LAZY or (name == "gpu" and not count_gpus())) and current_client():
        return None
    return get_backend(name)


def may_stay(backend: Backend, home: Home, size: int) -> bool:
    is_there = home is (Home.HOST if backend.xp is np else Home.DEVICE)
    return is_there or size <= _room(backend, size) * KEPT_SHARE


def scratch_room(backend: Backend, wanted: int) -> int:
    most = MOST_HOST_SCRATCH if backend.xp is np else MOST_GPU_SCRATCH
    return int(min(_room(backend, wanted) * SCRATCH_SHARE, most))


def room_beside(array: Any) -> float:
    """What is free where an array is."""
    return free_room(on_gpu(array))


def _room(backend: Backend, wanted: int) -> float:
    if wanted <= SMALL_BYTES:
        return min(memory_limit(), 4 * SMALL_BYTES)
    return min(memory_limit(), free_room(backend.xp is not np))


def as_dask(array: Any) -> Any:
    import dask.array as da

    if isinstance(array, Dataset):
        share = memory_limit() / (CHUNK_COPIES * (os.cpu_count() or 1))
        return array.in_chunks(array.runs(int(min(share, LAZY_CHUNK_BYTES))))
    return array if is_dask(array) else da.from_array(to_host(array), name=False)


def lazy_zeros(like: Any) -> Any:
    """A stand-in for rows that an earlier job has yet to make, to plan a later one with."""
    import dask.array as da

    return da.zeros(like.shape, dtype=like.dtype, chunks=(PLANNED_CHUNK_ROWS, -1))


def end_to_end(arrays: list[Any], dtype: Any) -> Any:
    """One array for `write_arrays`, which reads none of those that are lazy."""
    if len(arrays) == 1 and not isinstance(arrays[0], Dataset):
        return arrays[0]
    import dask.array as da

    return da.concatenate([as_dask(array).astype(dtype) for array in arrays])
