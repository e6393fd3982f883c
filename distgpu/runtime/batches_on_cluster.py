"""Run a batched job whose results stay on the cluster: in its checkpoint, or held by Dask."""

import time
import uuid
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
from distributed import Client, get_worker

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, pulse
from distgpu.runtime.batches import Batch, BatchedJob, Caller, Recipe
from distgpu.runtime.coordinator import coordinating
from distgpu.runtime.inputs import Home
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.table import Table
from distgpu.runtime.watch import Watch
from distgpu.runtime.wire import PeerLostError

HOST_SHARE = 1 / 3
"""Of the workers' free memory, what results may take."""

_offered: dict[str, Sequence[Array]] = {}
"""By the key of the task that will pick them up, results that wait in this process."""


def run_batches(client: Client, whole: BatchedJob) -> tuple[Any, ...]:
    job, queries = whole.job, whole.queries.on_host()
    with Watch(client) as watch:
        if job.rows.home is not Home.LAZY:
            # A lost batch needs all the rows again, wherever its task runs.
            rows = da.from_array(to_host(job.rows.data), ("auto", -1), name=False)
            job = job._replace(rows=job.rows._replace(data=watch.persist(rows), home=Home.LAZY))
        with coordinating(client, job) as coordinator:
            queries = coordinator.for_workers(queries)
            whole, shares = (
                replace(whole, job=coordinator.job, queries=queries),
                coordinator.place(),
            )
            if not whole.checkpoint:
                room = sum(share.device.room.host for share in shares.values())
                whole.require_room(room * HOST_SHARE, "on the job's workers")
            batches = whole.batches(None if whole.checkpoint else partial(_offer, watch.stall))
            if queries.home is Home.LAZY:
                batches = batches._replace(source=queries)
            holder = _Holder(whole, watch)
            try:
                keeper = JobKeeper(whole.job, whole.checkpoint, holder)
                done = coordinator.run(keeper, (whole.algorithm, batches), shares)
                assert done is not None
                tasks = list(map(holder.task_for, finished := done[0]))
                watch.finish(list(holder.futures.values()), "a result")
                held = (array for array in coordinator.held.values() if array is not None)
                return whole.as_arrays(finished, tasks, *held)
            finally:
                holder.close()


class _Holder(Caller):
    """Has Dask hold each batch's results, as the value of a task that could compute them."""

    def __init__(self, whole: BatchedJob, watch: Watch) -> None:
        super().__init__(whole)
        self._watch = watch
        self.futures: dict[int, Any] = {}
        with watch.sending_models():
            self._recipe = watch.client.submit(copy, whole.recipe(), pure=False)

    def pick_up(self, batch: Batch, key: str, worker: str) -> None:
        """The pin is strict, or an idle worker would steal the task."""
        task, client = partial(_results, key, batch), self._watch.client
        self.futures[batch.start] = client.submit(
            task, self._recipe, key=key, workers=[worker], priority=1
        )

    def unpin(self, key: str) -> None:
        self._watch.unpin([key])

    def task_for(self, batch: Batch) -> Any:
        return self.futures.get(batch.start) or (partial(_results, "", batch), self._recipe)

    def close(self) -> None:
        """An error's traceback may be kept, and must not keep these."""
        self.futures.clear()
        self._recipe = None


def _offer(seconds: float, table: Table, batch: Batch, results: Sequence[Array]) -> None:
    key, deadline = f"batch-{uuid.uuid4().hex}", time.monotonic() + seconds
    _offered[key] = list(map(to_host, results))
    try:
        table.ask("pick_up", batch, key, get_worker().address)
        while key in _offered:
            if time.monotonic() > deadline:
                raise PeerLostError(f"Dask did not take a batch's results for {seconds:g} s")
            pulse.get()()
            time.sleep(0.002)
        table.ask("unpin", key)
    finally:
        _offered.pop(key, None)


def _results(key: str, batch: Batch, recipe: Recipe) -> Sequence[Array]:
    return _offered.pop(key, None) or recipe.results_of(batch)
