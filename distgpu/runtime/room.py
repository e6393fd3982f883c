"""How much memory this process can give a job."""

import math
from typing import Any

import psutil

from distgpu.backend.arrays import reader_count
from distgpu.backend.protocol import cpu_threads
from distgpu.backend.select import get_backend
from distgpu.runtime.disk import free_disk
from distgpu.runtime.inputs import Home
from distgpu.runtime.job import Job, Tier
from distgpu.runtime.memory import Demand, Device, Plan, Room, make_plan
from distgpu.runtime.threads import current_worker

DEVICE_SHARE, HOST_SHARE, DISK_SHARE = 0.9, 0.8, 0.9
"""Of what is free. The rest is for kernels, for gaps in a pool, and for other programs."""
WORKER_SHARE, FATAL_SHARE = 0.7, 0.95
"""Of Dask's limit for a worker, which by default pauses at 0.8 and is killed at 0.95."""
SMALL_BYTES = 256 << 20
"""A job this small is not worth the time that measuring takes."""
KEPT_PLANS = 256

_small_plans: dict[tuple[Any, ...], Plan | None] = {}


def host_room(worker: Any = None) -> float:
    from distributed.system import MEMORY_LIMIT  # a container's or a batch system's, if any

    used = psutil.Process().memory_info()
    # Mapped files count as resident, though the system drops them when it must.
    own = used.rss - getattr(used, "shared", 0)
    room = min(MEMORY_LIMIT - own, psutil.virtual_memory().available) * HOST_SHARE
    if limit := worker and worker.memory_manager.memory_limit:
        # A worker that is already that full still has room for a small job.
        return min(room, max(limit * WORKER_SHARE - own, (limit * FATAL_SHARE - own) / 4))
    return room


def machine_room(backend: str) -> Room:
    host = psutil.virtual_memory().available * HOST_SHARE
    return Room(host if backend == "cpu" else gpu_room(), host)


def measure_room(backend: str, worker: Any = None) -> Room:
    host = host_room(worker)
    return Room(host if backend == "cpu" else gpu_room(), host, free_disk(worker) * DISK_SHARE)


def gpu_room() -> float:
    return get_backend("gpu").free_memory() * DEVICE_SHARE


def free_room(on_gpu: bool) -> float:
    return gpu_room() if on_gpu else host_room()


def describe_device(backend: str, demand: Demand, room: Room) -> Device:
    device = get_backend(backend)
    readers = reader_count() if backend == "gpu" else cpu_threads.get() or reader_count()
    return Device(backend, device.device_name(), device.footprint(demand.searching), readers, room)


def small_plan(job: Job, backend: str, limit: float, most: float = SMALL_BYTES) -> Plan | None:
    """The plan of a job on an array, if that takes too little memory to measure what is free."""
    rows = job.rows
    if rows.home is Home.LAZY or job.weights or limit <= most:
        return None
    key = backend, rows.home, rows.shape, rows.data.dtype, rows.is_ready, job.metric.name, job.work
    if (key, most) not in _small_plans:
        if len(_small_plans) > KEPT_PLANS:
            _small_plans.clear()
        plan = _plan(job, backend, Room(), math.inf)
        results = plan.rows * job.work.result_bytes
        spare = most - plan.device_bytes - plan.host_bytes - results
        _small_plans[key, most] = plan._replace(spare_bytes=spare) if spare > 0 else None
    return _small_plans.get((key, most))


def plan_here(job: Job, backend: str, limit: float, ceiling: float = math.inf) -> Plan:
    """The plan for a job that runs in this process alone."""
    if plan := ceiling == math.inf and small_plan(job, backend, limit):
        return plan
    if backend == "gpu" and job.rows.home is Home.DEVICE:
        plan = _plan(job, backend, Room(gpu_room()), limit, ceiling)
        if plan.tier is Tier.DEVICE:
            return plan
    worker = current_worker() if job.work.shelving else None
    return _plan(job, backend, measure_room(backend, worker), limit, ceiling)


def _plan(job: Job, backend: str, room: Room, *limits: float) -> Plan:
    demand = Demand.of(job).alone()
    return make_plan(demand, describe_device(backend, demand, room), job.rows.shape[0], *limits)
