"""Run a job in the calling process."""

import gc
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.runtime.columns import RowFunction
from distgpu.runtime.job import DamagedError, Job, OutgrownError
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.memory import Plan
from distgpu.runtime.peers import Peers
from distgpu.runtime.progress import listening
from distgpu.runtime.room import plan_here
from distgpu.runtime.settings import JobSettings
from distgpu.runtime.shard import Shard
from distgpu.runtime.snapshots import Keeper
from distgpu.runtime.table import Algorithm, Table
from distgpu.runtime.threads import assigned, worker_threads

OUT_OF_MEMORY = "a device ran out of memory"


_turns = threading.Lock()
_has_turn = ContextVar("has_turn", default=False)


class Outcome(NamedTuple):
    """What one worker has when its algorithm ends."""

    value: Any
    function: RowFunction | None = None
    model: Array = None
    arrays: Sequence[Array] | None = None
    """The per-row results, `function(block, model)`, if the plan had room to keep them."""
    digests: dict[int, int] | None = None
    """For each chunk of results, the digest of the rows that it was made from."""
    chunk_rows: int = 0


def attempt(
    shard: Shard, n_rows: int, peers: Peers, keeper: Keeper, algorithm: Algorithm, *args: Any
) -> Outcome:
    """Run an algorithm once, and free its rows."""
    try:
        value, columns = algorithm(Table(shard, n_rows, peers, keeper, _run_aside), *args)
    finally:
        shard.close()
    if columns is None:
        return Outcome(value)
    return Outcome(
        value,
        columns.function,
        columns.model,
        columns.arrays,
        shard.chunk_digests,
        shard.plan.chunk_rows,
    )


def _run_aside(job: Job, backend: Backend, room: int, algorithm: Algorithm, *args: Any) -> Any:
    """Run a job inside another, in the room that the outer plan has left, and return its value."""
    name = "cpu" if backend.xp is np else "gpu"
    with listening(None):
        return run_alone(job, name, math.inf, JobKeeper(job), algorithm, *args, ceiling=room).value


def shrunk(plan: Plan) -> int:
    """The ceiling to try once a plan has run out of memory, as when another process took it."""
    return max(plan.least_bytes, plan.device_bytes // 2)


def run_alone(
    job: Job,
    backend: str,
    limit: float,
    keeper: JobKeeper,
    algorithm: Algorithm,
    *args: Any,
    ceiling: float = math.inf,
) -> Outcome:
    device = get_backend(backend)
    while True:
        plan = plan_here(job, backend, limit, ceiling)
        try:
            shard = Shard(job, device, plan, keeper.checks_data)
            return attempt(shard, plan.rows, Peers(), keeper, algorithm, *args)
        except OutgrownError as outgrown:
            job = job._replace(work=outgrown.work)
            continue
        except DamagedError as error:
            keeper.forget(str(error))
            continue
        except Exception as error:
            if not device.is_out_of_memory(error):
                raise
            keeper.set_back(OUT_OF_MEMORY)
            ceiling = shrunk(plan)
        gc.collect()
        device.release_memory()


def run_in_task(
    job: Job, settings: JobSettings, keeper: JobKeeper, algorithm: Algorithm, *args: Any
) -> Outcome:
    """`run_alone` within an ordinary Dask task, such as one that computes a lost result again."""
    backend = resolve_backend(settings.backend)
    with taking_turns(), worker_threads():
        return run_alone(job, backend, settings.limit, keeper, algorithm, *args)


@contextmanager
def taking_turns() -> Iterator[None]:
    """Let one task at a time run a job, since each plans for all the memory that is free.

    A job's rows may be another's lazy results, so a task that has the turn passes it on.
    """
    with nullcontext() if _has_turn.get() else _turns, assigned(_has_turn, True):
        yield
