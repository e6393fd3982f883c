"""Run a job on a cluster: plan, attempt, and after any loss plan again from the last snapshot."""

import math
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from copy import copy
from typing import Any

import numpy as np
from distributed import Client

from distgpu.backend.arrays import to_host
from distgpu.runtime import progress
from distgpu.runtime.alone import OUT_OF_MEMORY, Outcome, shrunk
from distgpu.runtime.attempt import BYTES_A_TIMEOUT, Attempt, Question, WorkerLostError
from distgpu.runtime.columns import RowFunction
from distgpu.runtime.dask_rows import as_source
from distgpu.runtime.desk import CrowdedError
from distgpu.runtime.inputs import Home, Input
from distgpu.runtime.job import DamagedError, Job, OutgrownError
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.member import Orders
from distgpu.runtime.memory import Demand, NoRoomError, OverLimitError, Plan
from distgpu.runtime.placement import Share, cut, describe, leg_rows, travels
from distgpu.runtime.results import Holder, lazy_results, map_table
from distgpu.runtime.roster import Roster
from distgpu.runtime.table import Algorithm
from distgpu.runtime.watch import Watch, releasing_on_error
from distgpu.runtime.wire import PeerLostError

TURN_SECONDS = 1.0
REGROUPING_SECONDS = 2.0
"""What moving to more workers is taken to cost, beside reading the rows again."""


class _FullError(Exception):
    """A worker ran out of memory."""


class _RegroupError(Exception):
    """Workers have joined that are worth taking."""


def run_on_cluster(
    client: Client, job: Job, keeper: JobKeeper, algorithm: Algorithm, args: tuple[Any, ...]
) -> tuple[Any, tuple[Any, ...]] | None:
    """The job's value and per-row results, or None if it is quicker in the calling process."""
    with coordinating(client, job) as coordinator:
        return coordinator.run(keeper, (algorithm, *args))


def map_on_cluster(client: Client, job: Job, function: RowFunction, model: Any) -> tuple[Any, ...]:
    """`function` of all the rows. A pass has no snapshots, so a long one is cut into legs.

    Dask holds each leg's results, and so a lost worker costs only the present leg.
    """
    with coordinating(client, job) as coordinator:
        whole, legs, start = coordinator.job, [], 0
        while start < (n_rows := whole.rows.shape[0]):
            coordinator.job = whole.part(range(start, n_rows))
            shares = coordinator.place()
            stop = start + leg_rows(coordinator.job, shares)
            if stop < n_rows:
                coordinator.job, shares = whole.part(range(start, stop)), {}
            done = coordinator.run(JobKeeper(job), (map_table, function, to_host(model)), shares)
            assert done is not None
            legs.append(done[1])
            start = stop
    return legs[0] if len(legs) == 1 else tuple(map(np.concatenate, zip(*legs, strict=True)))


def preview_on_cluster(client: Client, job: Job) -> dict[str, tuple[str, Plan]]:
    with coordinating(client, job) as coordinator:
        shares = coordinator.place(takes_turns=False)
    return {worker: (share.device.name, share.plan) for worker, share in shares.items()}


@contextmanager
def coordinating(client: Client, job: Job) -> Iterator["_Coordinator"]:
    with Watch(client) as watch, closing(_Coordinator(watch, job)) as coordinator:
        yield coordinator


class _Coordinator:
    def __init__(self, watch: Watch, job: Job) -> None:
        self.watch, self._roster = watch, Roster(watch)
        self._held: list[tuple[str, Any]] = []
        """Each input's name, and any Dask array whose chunks the workers fetch. Rows come first."""
        self.job = job.with_inputs(self.for_workers)
        self._demand = Demand.of(self.job)
        self._awaited: set[str] | None = None
        """The workers whose answers a survey waits for: at first all, then the last ones used."""
        self._model_key = f"model-{uuid.uuid4().hex}"

    @property
    def held(self) -> list[Any]:
        """The Dask arrays that must live as long as a result that could be computed again."""
        return [array for _, array in self._held if array is not None]

    def for_workers(self, source: Input) -> Input:
        source, array = as_source(source.on_host(), self.watch.client)
        self._held.append((source.name, array))
        return source

    def close(self) -> None:
        """An error's traceback may be kept, as in a notebook, and must not keep the inputs."""
        self._held.clear()

    def run(
        self, keeper: JobKeeper, call: tuple[Any, ...], shares: dict[str, Share] | None = None
    ) -> tuple[Any, tuple[Any, ...]] | None:
        while shares := shares or self.place(keeper.last_setback):
            progress.report(progress.Placed(describe(shares)))
            self._awaited = set(shares)
            try:
                return self._attempt(shares, keeper, call)
            except WorkerLostError as error:
                self._awaited.discard(error.worker)
                keeper.set_back(str(error))
            except PeerLostError as error:
                keeper.set_back(str(error))
            except _FullError as error:
                (worker,) = error.args
                ceilings, lower = self._roster.ceilings, shrunk(shares[worker].plan)
                # Each of many workers may need its turn, so only one that cannot shrink counts.
                keeper.set_back(OUT_OF_MEMORY, counts=lower >= ceilings.get(worker, math.inf))
                ceilings[worker] = lower
            except OutgrownError as outgrown:
                self.job = self.job._replace(work=outgrown.work)
                self._demand = self._demand._replace(work=outgrown.work)
            except DamagedError as error:
                keeper.forget(str(error))
            except CrowdedError:
                time.sleep(random.uniform(0, TURN_SECONDS))
            except _RegroupError as regroup:
                self._awaited.update(*regroup.args)
            shares = None
        return None

    def place(self, last_loss: str = "", takes_turns: bool = True) -> dict[str, Share]:
        while True:
            for name, array in self._held:
                self.watch.finish(array, name)
            workers = self._roster.survey(self._demand, self._awaited, last_loss)
            if not travels(self.job, workers):
                return {}
            try:
                return cut(self.job, self._demand, workers)
            except NoRoomError as error:
                if isinstance(error, OverLimitError) or not (
                    takes_turns and self._roster.is_shared
                ):
                    raise
            progress.report(progress.Advanced("waiting for another job's memory"))
            time.sleep(random.uniform(0, TURN_SECONDS))

    def _attempt(
        self, shares: dict[str, Share], keeper: JobKeeper, call: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        job, workers, outcomes = self.job, list(shares), {}
        returned = job.rows.shape[0] * job.work.result_bytes
        most_bytes = returned * (job.rows.home is Home.HOST) + job.work.model_bytes / 16
        fetch_seconds = self.watch.timeout * (1 + self._demand.reading.overhead / BYTES_A_TIMEOUT)
        started = ready = time.monotonic()
        with Attempt(self.watch, workers, most_bytes) as attempt:
            attempt.start()
            for question in attempt.questions():
                match question:
                    case Question(worker, "orders", ()):
                        rows, device, plan, _ = shares[worker]
                        first = call if worker == workers[0] else None
                        own = job.part(rows), job.rows.shape[0], device.backend, plan
                        orders = Orders(*own, workers, keeper.share, fetch_seconds, first)
                        attempt.answer(worker, orders)
                    case Question(worker, "recall", (digest,)):
                        attempt.answer(worker, keeper.recall(digest))
                        ready = time.monotonic()
                    case Question(worker, "keep", (snapshot,)):
                        keeper.keep(snapshot)
                        self._take_newcomers(
                            len(workers), ready - started, time.monotonic() - ready
                        )
                        attempt.answer(worker, None)
                    case Question(worker, "ask", (method, args)):
                        attempt.answer(worker, keeper.ask(method, *args))
                    case Question(worker, "failed", (error, is_full)):
                        # The error itself would make a cycle, which would hold the job's results.
                        raise _FullError(worker) if is_full else copy(error)
                    case Question(worker, "done", (outcome,)):
                        outcomes[worker] = outcome
                if len(outcomes) == len(workers):
                    break
            ordered = [outcomes[worker] for worker in workers]
            return ordered[0].value, self._results(attempt, shares, ordered)

    def _take_newcomers(self, working: int, setting_up: float, elapsed: float) -> None:
        """Regroup once more workers would have saved, so far, what regrouping costs."""
        workers = self._roster.candidates(self._demand)
        if len(workers) > working and elapsed > (cost := setting_up + REGROUPING_SECONDS):
            with suppress(NoRoomError):
                shares = cut(self.job, self._demand, workers)
                if elapsed * (1 - working / len(shares)) > cost:
                    raise _RegroupError(shares)

    def _results(
        self, attempt: Attempt, shares: dict[str, Share], outcomes: list[Outcome]
    ) -> tuple[Any, ...]:
        _, function, model, arrays, *_ = outcomes[0]
        if arrays is not None:
            return tuple(map(np.concatenate, zip(*(o.arrays or () for o in outcomes), strict=True)))
        if function is None:
            return ()
        are_kept = all(share.plan.keeps_results for share in shares.values())

        def holding(worker: str) -> tuple[str, ...]:
            return (worker, f"{attempt.name} {worker}") if are_kept else ()

        holders = [
            Holder(rows, plan.chunk_rows, outcome.digests, *holding(w))
            for (w, (rows, _, plan, _)), outcome in zip(shares.items(), outcomes, strict=True)
        ]
        _, held = self._held[0]
        results = lazy_results(self.job, function, model, holders, held, self._model_key)
        if not are_kept:
            return results
        pinned = _pinned_keys(results)
        # The tasks stay until Dask has what they computed.
        results = tuple(self.watch.persist(list(results), optimize_graph=False))
        with releasing_on_error(results):
            for _ in attempt.questions(until=self.watch.settling(results)):
                pass
            self.watch.require_computed(results, self.job.rows.name)
            self.watch.unpin(pinned)
        return results


def _pinned_keys(arrays: tuple[Any, ...]) -> set[Any]:
    layers = (layer for array in arrays for layer in array.dask.layers.values())
    pinned = (layer for layer in layers if callable((layer.annotations or {}).get("workers")))
    return {key for layer in pinned for key in layer}
