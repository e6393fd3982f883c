"""Run a job with shelves whose results Dask then holds, each chunk on the worker that made it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from distributed import Client, get_worker

from distgpu.runtime.alone import run_in_task
from distgpu.runtime.coordinator import coordinating
from distgpu.runtime.fetching import fetching_in_task
from distgpu.runtime.gathering import require_room_on
from distgpu.runtime.handover import Handover, offer
from distgpu.runtime.job import Job
from distgpu.runtime.memory import chunk_rows
from distgpu.runtime.results import from_tasks
from distgpu.runtime.settings import JobSettings, memory_limit
from distgpu.runtime.shelf_keeper import ShelfKeeper
from distgpu.runtime.shelves import RowResults, results_on_host, runs
from distgpu.runtime.table import ShelvedCall, Table
from distgpu.runtime.watch import releasing_on_error

if TYPE_CHECKING:
    from distgpu.runtime.checkpoint import Checkpoint


class _Part(NamedTuple):
    """One worker's results. They are one task's, so that losing them costs one run of the job."""

    rows: range
    step: int
    digest: int | None
    """Of all the job's rows."""

    @property
    def chunks(self) -> list[range]:
        return list(runs(self.rows, self.step))

    def results(self, function: RowResults) -> list[Sequence[np.ndarray]]:
        return [results_on_host(function, rows) for rows in self.chunks]


@dataclass(frozen=True, eq=False)
class _Recipe:
    job: Job
    call: ShelvedCall
    checkpoint: "Checkpoint | None"
    settings: JobSettings

    def results_of(self, part: _Part) -> list[Sequence[np.ndarray]]:
        """Compute a part again, by running the whole job in this task."""

        def compute(table: Table) -> tuple[Any, None]:
            return part.results(self.call(table)[1]), None

        keeper = ShelfKeeper(self.job, self.checkpoint)
        keeper.expect(part.digest)
        with closing(keeper), fetching_in_task():
            return run_in_task(self.job, self.settings, keeper, compute).value


def run_lazily(
    client: Client, job: Job, call: ShelvedCall, checkpoint: "Checkpoint | None"
) -> tuple[Any, tuple[Any, ...]]:
    (n_rows, width), work = job.rows.shape, job.work
    step = chunk_rows(width * job.rows.dtype.itemsize, work, memory_limit())
    with coordinating(client, job) as coordinator:
        watch, shares = coordinator.watch, coordinator.place()
        require_room_on(shares.values(), n_rows * work.result_bytes)
        again = coordinator.job._replace(work=work._replace(needs_results=False))
        recipe = _Recipe(again, call, checkpoint, JobSettings.current())
        with (
            closing(handover := Handover(watch, recipe)),
            closing(keeper := ShelfKeeper(job, checkpoint, handover)),
        ):
            done = coordinator.run(keeper, (_hand_over, call, step, watch.stall), shares)
            assert done is not None
            value, holders = done[0]
            futures = [
                future
                for part, worker in holders
                for future in _split(client, handover.futures[part], len(part.chunks), worker)
            ]
        with releasing_on_error(futures):
            watch.finish(futures, "a result")
            watch.unpin(future.key for future in futures)
        sizes = tuple(len(rows) for part, _ in holders for rows in part.chunks)
        return value, from_tasks(futures, sizes, work.results, coordinator.held)


def _split(client: Client, whole: Any, count: int, worker: str) -> list[Any]:
    """A future for each chunk of a part. Without the pin, Dask copies the whole part about."""
    pin: dict[str, Any] = {"workers": [worker], "allow_other_workers": True}
    return client.map(getitem, [whole] * count, range(count), pure=False, **pin)


def _hand_over(table: Table, call: ShelvedCall, step: int, seconds: float) -> tuple[Any, None]:
    value, function = call(table)
    part = _Part(table.shelves.own, step, table.ask("rows_digest"))
    offer(seconds, table, part, part.results(function))
    return (value, table.peers.share((part, get_worker().address))), None
