"""Jobs whose results belong to a second input, the queries, which they take in batches.

A finished batch goes to the caller's arrays, to a checkpoint or to Dask. One that is then lost is
computed again from the two inputs.
"""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import reader_count, to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.alone import run_in_task
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.gathering import Gathering
from distgpu.runtime.inputs import Home, Input, current_client
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import in_form_of, readable, run
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.results import from_tasks
from distgpu.runtime.settings import JobSettings
from distgpu.runtime.table import Algorithm, Table

if TYPE_CHECKING:
    from distgpu.runtime.checkpoint import Checkpoint

MODULUS = 2**63
"""Digests are sums within this, so that they fit an int64."""


class Batch(NamedTuple):
    start: int
    stop: int
    queries_digest: int
    rows_digest: int

    @classmethod
    def spanning(cls, parts: list["Batch"]) -> "Batch":
        digest = sum(part.queries_digest for part in parts) % MODULUS
        return parts[-1]._replace(start=parts[0].start, queries_digest=digest)


class Batches(NamedTuple):
    """What an algorithm sees of its queries, and of where their results go."""

    run_id: str
    rows: range
    """The numbers of the queries in their whole input."""
    name: str
    table_name: str
    is_hashed: bool
    checkpoint: "Checkpoint | None"
    deliver: Callable[[Table, Batch, Sequence[Array]], None] | None
    source: Input | None = None
    """The queries, if a worker can read them. If not, the caller gives each batch."""

    def part(self, table: Table, rows: range) -> Input:
        if self.source:
            return self.source.part(rows)
        return table.ask("part", rows, table.backend.xp is np)

    def hand_in(self, table: Table, finished: list[Batch], results: Sequence[Array]) -> None:
        """Store and deliver the last batch's results. The workers all have them, and take turns."""

        def in_turn() -> None:
            if len(finished) % table.peers.size != table.peers.rank:
                return
            if self.checkpoint:
                self.checkpoint.write_results(finished[-1], results)
            if self.deliver:
                self.deliver(table, finished[-1], results)

        table.peers.run(in_turn)

    def changed(self) -> ValueError:
        return ValueError(
            f"{self.name} or {self.table_name} changed while the job was reading them, or since. "
            "Write them to files that nothing else changes, and run it again."
        )


@dataclass(frozen=True, eq=False)
class BatchedJob:
    """`algorithm(table, batches)` hands in every batch, and returns the list of them.

    A batch has up to `job.work.vectors` queries.
    """

    job: Job
    algorithm: Algorithm
    queries: Input
    results: tuple[np.dtype, ...]
    """The type of each result for one query."""
    checkpoint: "Checkpoint | None" = None

    def run(self, lazily: bool = False) -> tuple[Any, ...]:
        """The results in the form that suits the queries, or `lazily`, which needs a checkpoint."""
        if lazily or self.queries.home is Home.LAZY:
            if client := current_client():
                from distgpu.runtime.batches_on_cluster import run_batches

                return run_batches(client, self)
            if self.checkpoint:
                finished, recipe = self._run(Caller(self), self.batches(None)), self.recipe()
                tasks = [(partial(recipe.results_of, batch),) for batch in finished]
                return self.as_arrays(finished, tasks)
        return tuple(in_form_of(self.queries, array) for array in self._gather())

    def batches(self, deliver: Any) -> Batches:
        is_hashed = bool(self.checkpoint) or Home.LAZY in (self.queries.home, self.job.rows.home)
        names, first = (self.queries.name, self.job.rows.name), self.queries.first_row
        rows = range(first, first + self.queries.shape[0])
        return Batches(uuid.uuid4().hex, rows, *names, is_hashed, self.checkpoint, deliver)

    def recipe(self) -> "Recipe":
        return Recipe(self, JobSettings.current())

    def results_of(self, batch: Batch, runner: Callable[..., list[Batch]]) -> Sequence[Array]:
        """A batch's results, from the checkpoint or else computed again."""
        if self.checkpoint and (kept := self.checkpoint.read_results(batch)):
            return kept
        rows = range(batch.start, batch.stop)
        work = self.job.work._replace(rounds=math.ceil(len(rows) / self.job.work.vectors))
        job, queries = self.job._replace(work=work), self.queries.part(rows)
        own = replace(self, job=job, queries=queries, checkpoint=None)
        batches, caller = own.batches(partial(_to_caller, False)), Caller(own)
        again = runner(own, caller, batches._replace(is_hashed=True))
        if Batch.spanning(again) != Batch(0, len(rows), *batch[2:]):
            raise batches.changed()
        return caller.arrays

    def as_arrays(self, finished: list[Batch], tasks: list[Any], *held: Any) -> tuple[Any, ...]:
        """Dask arrays from a task or a future for each batch. They keep `held` alive."""
        sizes = tuple(batch.stop - batch.start for batch in finished)
        return from_tasks(tasks, sizes, self.results, held)

    @property
    def result_bytes(self) -> int:
        return self.queries.shape[0] * sum(dtype.itemsize for dtype in self.results)

    def _run(self, caller: "Caller", batches: Batches) -> list[Batch]:
        return run(self.job, self.algorithm, batches, checkpoint=self.checkpoint, caller=caller)[0]

    def _gather(self) -> Sequence[Array]:
        on_device, caller = self.queries.home is Home.DEVICE, Caller(self)
        caller.require_room(self.result_bytes)
        finished = self._run(caller, self.batches(partial(_to_caller, on_device)))
        for batch in finished:
            if batch not in caller.taken:  # an earlier run finished it
                caller.take(batch, self.results_of(batch, BatchedJob._run))
        return caller.arrays


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a Dask task needs to compute a batch's results again."""

    whole: BatchedJob
    settings: JobSettings

    def results_of(self, batch: Batch) -> Sequence[np.ndarray]:
        return self.whole.results_of(batch, self._run)

    def _run(self, own: BatchedJob, caller: "Caller", batches: Batches) -> list[Batch]:
        from distgpu.runtime.fetching import fetching_in_task

        keeper = JobKeeper(job := readable(own.job), caller=caller)
        with fetching_in_task():
            return run_in_task(job, self.settings, keeper, own.algorithm, batches).value


class Caller(Gathering):
    """Answers the algorithm from the calling process, and gathers what it is given."""

    def __init__(self, whole: BatchedJob) -> None:
        super().__init__(whole.queries)
        self._whole = whole
        self.taken: set[Batch] = set()

    def part(self, rows: range, on_host: bool) -> Input:
        part = self._whole.queries.part(rows)
        return part.on_host() if on_host else part

    def take(self, batch: Batch, results: Sequence[Array]) -> None:
        self.taken.add(batch)
        self.put(range(batch.start, batch.stop), results)


def reading_bytes(queries: Input, batch_rows: int) -> int:
    """What the threads that read a stored batch take, beside its rows."""
    if not isinstance(queries.data, Dataset):
        return 0
    piece_rows, overhead, _ = queries.part(range(batch_rows)).reading()
    return overhead * min(reader_count(), math.ceil(batch_rows / piece_rows) + 1)


def _to_caller(on_device: bool, table: Table, batch: Batch, results: Sequence[Array]) -> None:
    table.ask("take", batch, results if on_device else list(map(to_host, results)))
