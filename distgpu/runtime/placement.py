"""Decide where a job's rows go. This changes its speed, and never its result."""

import math
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from dask.system import CPU_COUNT

from distgpu.backend.select import count_gpus
from distgpu.runtime.inputs import Home
from distgpu.runtime.job import Job, Tier
from distgpu.runtime.memory import LEAST_BLOCK_ROWS, Demand, Device, NoRoomError, Plan, make_plan
from distgpu.runtime.room import free_room, host_room
from distgpu.runtime.settings import backend_setting, memory_limit, min_task_seconds

# Round figures are enough to tell a job that gains from more workers from one that does not.
GPU_FLOPS, CPU_THREAD_FLOPS, READ_BYTES_A_SECOND, SEND_BYTES_A_SECOND = 4e14, 5e10, 2e9, 5e8
LEG_SECONDS = 30


class Candidate(NamedTuple):
    """A worker that could take part."""

    device: Device
    threads: int
    limit: float
    ceiling: float

    @property
    def flops(self) -> float:
        return GPU_FLOPS if self.device.backend == "gpu" else CPU_THREAD_FLOPS * self.threads


class Share(NamedTuple):
    rows: range
    device: Device
    plan: Plan
    flops: float


def may_travel(job: Job) -> bool:
    """Whether to ask the workers: always for lazy rows, and for a slow job on an array."""
    return job.rows.home is Home.LAZY or _seconds_here(job) >= 2 * _sending_seconds(job)


def travels(job: Job, workers: dict[str, Candidate]) -> bool:
    """Whether sending an array saves time, and there is memory for the copies that it makes."""
    if job.rows.home is Home.LAZY:
        return True
    there = _flops(job) / sum(worker.flops for worker in workers.values())
    room = min(host_room(), sum(worker.device.room.host for worker in workers.values()))
    return _seconds_here(job) >= 2 * (_sending_seconds(job) + there) and 2 * _bytes(job) <= room


def cut(job: Job, demand: Demand, workers: dict[str, Candidate]) -> dict[str, Share]:
    """Equal runs of rows, on the fewest workers that pay and that keep them on their devices."""
    n_rows, able = job.rows.shape[0], _able(job, demand, workers)
    slowest = min(worker.flops for worker in able.values())
    seconds = (_flops(job) / slowest + _bytes(job) / READ_BYTES_A_SECOND) / job.work.rounds
    most = min(len(able), math.ceil(n_rows / _row_step(demand)))
    count = max(1, int(min(most, seconds / max(min_task_seconds(), 1e-12))))
    if min_task_seconds() and _traffic_seconds(job) > seconds * (count - 1):
        count = 1
    while count < most:
        # More workers may have the room that these lack.
        with suppress(NoRoomError):
            shares = _shares(demand, n_rows, dict(list(able.items())[:count]))
            if all(_is_roomy(job, share.plan) for share in shares.values()):
                return shares
        count = min(most, math.ceil(count * 1.1))
    return _shares(demand, n_rows, dict(list(able.items())[:most]))


def leg_rows(job: Job, shares: dict[str, Share]) -> int:
    """How many rows of a single pass these workers are to take at a time."""
    if not all(share.plan.keeps_results for share in shares.values()):
        return job.rows.shape[0]  # nothing is computed until it is read
    seconds = _flops(job) / sum(share.flops for share in shares.values())
    seconds += _bytes(job) / READ_BYTES_A_SECOND / len(shares)
    least = len(shares) * max(share.plan.block_rows for share in shares.values())
    rows = math.ceil(job.rows.shape[0] / math.ceil(seconds / LEG_SECONDS) / least) * least
    return min(rows, job.rows.shape[0])


def describe(shares: dict[str, Share]) -> str:
    counts = Counter(share.device.name for share in shares.values())
    return "; ".join(f"{n} worker{'s' * (n > 1)}, {name}" for name, n in counts.items())


def _able(job: Job, demand: Demand, workers: dict[str, Candidate]) -> dict[str, Candidate]:
    """The workers that can stream the job, those with the most room first."""
    if len(workers) == 1:
        return workers
    able, refusal = {}, None
    for address in sorted(workers, key=lambda address: -workers[address].device.room.device):
        worker = workers[address]
        try:
            make_plan(
                demand, worker.device, math.ceil(job.rows.shape[0] / len(workers)), worker.limit
            )
            able[address] = worker
        except NoRoomError:
            refusal = refusal or {address: worker}
    # A worker that is alone exchanges nothing, so it may yet have room. If not, its plan says so.
    return able or refusal or {}


def _shares(demand: Demand, n_rows: int, workers: dict[str, Candidate]) -> dict[str, Share]:
    count, step = len(workers), _row_step(demand)
    blocks = math.ceil(n_rows / step)
    if count == 1:
        demand = demand.alone()
    edges = [min(n_rows, blocks * rank // count * step) for rank in range(count + 1)]
    shares = {}
    for (address, worker), ends in zip(workers.items(), pairwise(edges), strict=True):
        rows = range(*ends)
        device = _after_sending(demand, worker.device, len(rows))
        plan = make_plan(demand, device, len(rows), worker.limit, worker.ceiling)
        shares[address] = Share(rows, worker.device, plan, worker.flops)
    return shares


def _row_step(demand: Demand) -> int:
    return max(LEAST_BLOCK_ROWS, demand.work.shelving.row_step if demand.work.shelving else 1)


def _after_sending(demand: Demand, device: Device, n_rows: int) -> Device:
    """The device without the room that its rows take once sent, or shelves would use that."""
    if not demand.work.shelving or demand.home is not Home.HOST:
        return device
    room, sent = device.room, n_rows * demand.copied_bytes
    own = room.device - sent * (device.backend == "cpu")
    return device._replace(room=room._replace(device=own, host=room.host - sent))


def _is_roomy(job: Job, plan: Plan) -> bool:
    stays = job.work.rounds == 1 or plan.resident_rows == plan.rows
    return plan.keeps_results and (plan.tier is Tier.DEVICE if job.work.shelving else stays)


def _traffic_seconds(job: Job) -> float:
    """What several workers spend in all on reading one another's shelves."""
    sent = job.work.shelving.sent_bytes if job.work.shelving else 0
    return job.rows.shape[0] * sent / SEND_BYTES_A_SECOND


def _flops(job: Job) -> float:
    return 2.0 * math.prod(job.rows.shape) * job.work.vectors * job.work.rounds


def _bytes(job: Job) -> int:
    return math.prod(job.rows.shape) * job.rows.dtype.itemsize


def _seconds_here(job: Job) -> float:
    setting = backend_setting()
    on_gpu = setting != "cpu" and count_gpus() > 0
    if setting == "gpu" and not on_gpu:
        return math.inf
    if (shelving := job.work.shelving) and shelving.stays:
        room = min(memory_limit(), free_room(on_gpu))
        if job.rows.shape[0] * shelving.row_bytes + shelving.least_bytes + _bytes(job) > room:
            return math.inf
    return _flops(job) / (GPU_FLOPS if on_gpu else CPU_THREAD_FLOPS * CPU_COUNT)


def _sending_seconds(job: Job) -> float:
    return 1 + _bytes(job) / SEND_BYTES_A_SECOND
