"""The current GPU: what it is, and how much memory it has left."""

import sys
from functools import cache
from typing import Any, NamedTuple

import cupy as cp

from distgpu.backend.gpu.transfer import buffers

OLDEST_ARCHITECTURE = 80


class Card(NamedTuple):
    name: str
    architecture: int
    multiprocessors: int


def current_card() -> Card:
    return _card(cp.cuda.runtime.getDevice())


@cache
def _card(device: int) -> Card:
    facts = cp.cuda.runtime.getDeviceProperties(device)
    architecture = facts["major"] * 10 + facts["minor"]
    return Card(facts["name"].decode(), architecture, facts["multiProcessorCount"])


def check_device() -> None:
    card = current_card()
    if card.architecture < OLDEST_ARCHITECTURE:
        raise RuntimeError(f"the {card.name} is older than compute capability 8.0")


def bind_context() -> None:
    """Make this thread's CUDA context current. Creating it may fail, which dask-cuda only logs."""
    cp.cuda.runtime.free(0)


def device_name() -> str:
    return current_card().name


def device_id() -> str:
    return cp.cuda.Device().pci_bus_id


def free_memory() -> int:
    free = cp.cuda.runtime.memGetInfo()[0]
    if pool := _cupy_pool():
        room = free + pool.free_bytes()
        return min(room, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else room
    return free + _rmm_pool_bytes()


def _cupy_pool() -> Any:
    owner = getattr(cp.cuda.get_allocator(), "__self__", None)
    return owner if hasattr(owner, "free_bytes") else None


def _rmm_pool_bytes() -> int:
    """RMM does not say how much of its pool is in use. If that matters, the job shrinks."""
    rmm = sys.modules.get("rmm")
    resource = rmm and rmm.mr.get_current_device_resource()
    while resource and not hasattr(resource, "pool_size"):
        resource = getattr(resource, "upstream_mr", None)
    return resource.pool_size() if resource else 0


def release_memory() -> None:
    if pool := _cupy_pool():
        pool.free_all_blocks()
    buffers.free_all_blocks()


def is_out_of_memory(error: BaseException) -> bool:
    """Loading a kernel or starting cuBLAS takes memory too, from outside any pool."""
    words = ("CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
