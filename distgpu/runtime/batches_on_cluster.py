"""Run a batched job whose results stay on the cluster: in its checkpoint, or held by Dask."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
from distributed import Client

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.batches import Batch, BatchedJob, Caller
from distgpu.runtime.coordinator import coordinating
from distgpu.runtime.gathering import require_room_on
from distgpu.runtime.handover import Handover, offer
from distgpu.runtime.inputs import Home
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.table import Table
from distgpu.runtime.watch import Watch


def run_batches(client: Client, whole: BatchedJob) -> tuple[Any, ...]:
    job = whole.job
    if job.rows.home is not Home.LAZY:
        # A lost batch needs all the rows again, wherever its task runs.
        with Watch(client) as watch:
            rows = watch.persist(da.from_array(to_host(job.rows.data), ("auto", -1), name=False))
        job = job._replace(rows=job.rows._replace(data=rows, home=Home.LAZY))
    with coordinating(client, job) as coordinator:
        watch, queries = coordinator.watch, coordinator.for_workers(whole.queries)
        whole = replace(whole, job=coordinator.job, queries=queries)
        shares = coordinator.place()
        if not whole.checkpoint:
            require_room_on(shares.values(), whole.result_bytes)
        batches = whole.batches(None if whole.checkpoint else partial(_offer, watch.stall))
        if queries.home is Home.LAZY:
            batches = batches._replace(source=queries)
        with closing(_Holder(whole, watch)) as holder:
            keeper = JobKeeper(whole.job, whole.checkpoint, holder)
            done = coordinator.run(keeper, (whole.algorithm, batches), shares)
            assert done is not None
            tasks = list(map(holder.task_for, finished := done[0]))
            watch.finish([holder.futures[b] for b in finished if b in holder.futures], "a result")
            return whole.as_arrays(finished, tasks, *coordinator.held)


class _Holder(Caller, Handover):
    """Gives the workers their queries, and has Dask hold each batch's results."""

    def __init__(self, whole: BatchedJob, watch: Watch) -> None:
        Caller.__init__(self, whole)
        Handover.__init__(self, watch, whole.recipe())


def _offer(seconds: float, table: Table, batch: Batch, results: Sequence[Array]) -> None:
    offer(seconds, table, batch, list(map(to_host, results)))
