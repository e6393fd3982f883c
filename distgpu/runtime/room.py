"""How much memory this process can give a job."""

from functools import lru_cache
from typing import Any

import psutil

from distgpu.backend.arrays import reader_count
from distgpu.backend.protocol import cpu_threads
from distgpu.backend.select import get_backend
from distgpu.runtime.inputs import Home
from distgpu.runtime.job import Job
from distgpu.runtime.memory import Demand, Device, Plan, Room, make_plan

DEVICE_SHARE, HOST_SHARE = 0.9, 0.8
"""Of what is free. The rest is for kernels, for gaps in a pool, and for other programs."""
WORKER_SHARE = 0.7
"""Of Dask's limit for a worker, which by default pauses at 0.8."""
SMALL_BYTES = 256 << 20
"""A job this small is not worth the time that measuring takes."""


def host_room(worker: Any = None) -> float:
    from distributed.system import MEMORY_LIMIT  # a container's or a batch system's, if any

    limit = MEMORY_LIMIT * HOST_SHARE
    if worker and worker.memory_manager.memory_limit:
        limit = min(limit, worker.memory_manager.memory_limit * WORKER_SHARE)
    used = psutil.Process().memory_info()
    # Mapped files count as resident, though the system drops them when it must.
    own = used.rss - getattr(used, "shared", 0)
    return min(limit - own, psutil.virtual_memory().available * HOST_SHARE)


def machine_room(backend: str) -> Room:
    host = psutil.virtual_memory().available * HOST_SHARE
    return Room(host if backend == "cpu" else _gpu_room(), host)


def measure_room(backend: str, worker: Any = None) -> Room:
    host = host_room(worker)
    return Room(host if backend == "cpu" else _gpu_room(), host)


def _gpu_room() -> float:
    return get_backend("gpu").free_memory() * DEVICE_SHARE


def describe_device(backend: str, demand: Demand, room: Room) -> Device:
    device = get_backend(backend)
    readers = reader_count() if backend == "gpu" else cpu_threads.get() or reader_count()
    return Device(backend, device.device_name(), device.footprint(demand.searching), readers, room)


def plan_here(job: Job, backend: str, limit: float) -> Plan:
    """The plan for a job that runs in this process alone."""
    if job.work.shared_bytes:
        job = job._replace(work=job.work._replace(shared_bytes=0))
    demand, n_rows = Demand.of(job), job.rows.shape[0]
    ample, size = _ample_plan(demand, backend, n_rows)
    if size <= SMALL_BYTES < limit:
        return ample
    if backend == "gpu" and demand.home is Home.DEVICE:
        room = Room(_gpu_room())
    else:
        room = measure_room(backend)
    return make_plan(demand, describe_device(backend, demand, room), n_rows, limit)


@lru_cache(maxsize=256)
def _ample_plan(demand: Demand, backend: str, n_rows: int) -> tuple[Plan, int]:
    plan = make_plan(demand, describe_device(backend, demand, Room()), n_rows, Room().device)
    results = n_rows * sum(dtype.itemsize for dtype in demand.work.results)
    size = plan.device_bytes + plan.host_bytes + results
    return plan._replace(spare_bytes=SMALL_BYTES - size), size
