"""Decide where a job's rows go. This changes its speed, and never its result."""

import math
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

from dask.system import CPU_COUNT

from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.select import count_gpus, get_backend, resolve_backend
from distgpu.runtime import progress
from distgpu.runtime.inputs import Home, Input, current_client
from distgpu.runtime.settings import backend_setting, min_task_seconds
from distgpu.runtime.shard import Job, load_shard
from distgpu.runtime.table import LocalTable, Table

BLOCK_ROWS = 256
"""Shards are cut at multiples of this row number, whatever the storage's chunks."""

WORKER_WAIT_SECONDS = 300
FOOTPRINT = 4
"""Room for a shard and its scratch, in multiples of its stored size. Narrow rows need more."""

# Round figures are enough to tell a job that gains from more workers from one that does not.
GPU_FLOPS, CPU_THREAD_FLOPS, READ_BYTES_A_SECOND, SEND_BYTES_A_SECOND = 4e14, 5e10, 2e9, 5e8


class Work(NamedTuple):
    """A job's size: each row meets so many vectors, so many times."""

    vectors: int
    rounds: int = 1


class Device(NamedTuple):
    backend: str
    name: str
    memory: int
    flops: float


def open_table(
    rows: Input, metric: Metric, precision: Precision, work: Work, weights: Input | None = None
) -> Table:
    """Load rows on the current client's workers, or in this process. Use it in a `with` block."""
    setting = backend_setting()
    client: Any = None if rows.home is Home.DEVICE else current_client()
    devices = _workers_to_use(client, setting, rows, work) if client else {}
    if not devices:
        job = Job(resolve_backend(setting), metric, precision)
        if progress.listener.get():
            name = get_backend(job.backend).device_name()
            progress.report(progress.Placed(f"this process, {name}"))
        weighing = () if weights is None else (weights.origin(), weights.data)
        return LocalTable(load_shard(job, rows.origin(), rows.data, *weighing), rows.like)

    from distgpu.runtime.cluster_table import ClusterTable

    ranges = _cut(rows, work, devices)
    counts = Counter(devices[worker].name for worker in ranges)
    names = (f"{count} worker{'s' * (count > 1)}, {name}" for name, count in counts.items())
    progress.report(progress.Placed("; ".join(names)))
    job = Job(next(iter(devices.values())).backend, metric, precision)
    return ClusterTable(client, job, rows, weights, ranges)


def _flops(rows: Input, work: Work) -> float:
    return 2.0 * math.prod(rows.shape) * work.vectors * work.rounds


def _bytes(rows: Input) -> int:
    return math.prod(rows.shape) * rows.dtype.itemsize


def _workers_to_use(client: Any, setting: str, rows: Input, work: Work) -> dict[str, Device]:
    """All for lazy rows. For a NumPy array, all or none: by whether sending it saves time."""
    if rows.home is Home.LAZY:
        return _survey(client, setting)
    on_gpu = setting != "cpu" and count_gpus()
    here = _flops(rows, work) / (GPU_FLOPS if on_gpu else CPU_THREAD_FLOPS * CPU_COUNT)
    sending = 1 + _bytes(rows) / SEND_BYTES_A_SECOND
    if setting == "gpu" and not on_gpu:
        here = math.inf
    if here < 2 * sending:
        return {}
    devices = _survey(client, setting)
    there = _flops(rows, work) / sum(device.flops for device in devices.values())
    return devices if here >= 2 * (sending + there) else {}


def _survey(client: Any, setting: str) -> dict[str, Device]:
    """The workers with a GPU, or all of them if none has one."""
    if not client.nthreads():
        try:
            client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise TimeoutError(
                f"The cluster has had no worker for {WORKER_WAIT_SECONDS} s. Start one, or "
                "call client.wait_for_workers first."
            ) from None
    replies = client.run(_describe, setting, on_error="return")
    # A worker that died while it was asked is no fault of the job's.
    devices = {worker: reply for worker, reply in replies.items() if not isinstance(reply, OSError)}
    for reply in devices.values():
        if isinstance(reply, Exception):
            raise reply
    gpus = {worker: device for worker, device in devices.items() if device[0] == "gpu"}
    found = {worker: Device(*device) for worker, device in (gpus or devices).items()}
    return found or _survey(client, setting)


def _describe(setting: str, dask_worker: Any) -> tuple[str, str, int, float]:
    kind = resolve_backend(setting)
    backend = get_backend(kind)
    if kind == "gpu":
        return kind, backend.device_name(), backend.device_memory(), GPU_FLOPS
    memory = dask_worker.memory_manager.memory_limit or backend.device_memory()
    return kind, backend.device_name(), memory, CPU_THREAD_FLOPS * dask_worker.state.nthreads


def _cut(rows: Input, work: Work, devices: dict[str, Device]) -> dict[str, range]:
    """Equal runs of whole blocks, on the fewest workers that hold them and that pay."""
    n_rows, slowest = rows.shape[0], min(device.flops for device in devices.values())
    seconds = (_flops(rows, work) / slowest + _bytes(rows) / READ_BYTES_A_SECOND) / work.rounds
    paying = seconds / max(min_task_seconds(), 1e-12)
    holding = FOOTPRINT * _bytes(rows) / min(device.memory for device in devices.values())
    blocks = math.ceil(n_rows / BLOCK_ROWS)
    count = min(len(devices), blocks, max(int(paying), math.ceil(holding)))
    edges = [min(n_rows, blocks * shard // count * BLOCK_ROWS) for shard in range(count + 1)]
    return {worker: range(*own) for worker, own in zip(devices, pairwise(edges), strict=False)}


def lazy_backend() -> str:
    """The backend for work that is put off until a Dask array is computed."""
    setting, client = backend_setting(), current_client()
    if client is None:
        return resolve_backend(setting)
    return next(iter(_survey(client, setting).values())).backend
