"""Run a job on a cluster: plan, attempt, and after any loss plan again from the last snapshot."""

import math
import random
import time
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
from distributed import Client, futures_of

from distgpu.backend.arrays import to_host
from distgpu.runtime import progress
from distgpu.runtime.alone import OUT_OF_MEMORY, Outcome, shrunk
from distgpu.runtime.attempt import BYTES_A_TIMEOUT, Attempt, Question, WorkerLostError
from distgpu.runtime.dask_rows import as_source
from distgpu.runtime.desk import CrowdedError
from distgpu.runtime.inputs import Home, Input
from distgpu.runtime.job import Job, OutgrownError
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.member import Orders
from distgpu.runtime.memory import Demand, NoRoomError, Plan
from distgpu.runtime.placement import Share, cut, describe, travels
from distgpu.runtime.results import Holder, lazy_results
from distgpu.runtime.roster import Roster
from distgpu.runtime.table import Algorithm
from distgpu.runtime.watch import Watch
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
    """The job's value and per-row results, or None if its rows had better stay here."""
    with Watch(client) as watch:
        coordinator = _Coordinator(watch, job)
        try:
            return coordinator.run(keeper, (algorithm, *args))
        finally:
            coordinator.held.clear()  # an error's traceback may be kept, as in a notebook


def preview_on_cluster(client: Client, job: Job) -> dict[str, tuple[str, Plan]]:
    with Watch(client) as watch:
        shares = _Coordinator(watch, job).place(None)
    return {worker: (share.device.name, share.plan) for worker, share in shares.items()}


class _Coordinator:
    def __init__(self, watch: Watch, job: Job) -> None:
        self._watch, self._roster = watch, Roster(watch)
        self.held: dict[str, Any] = {}
        """By an input's name, the Dask array whose chunks the workers fetch."""
        weights = job.weights and self._for_workers(job.weights)
        self._job = job._replace(rows=self._for_workers(job.rows), weights=weights)
        self._demand = Demand.of(self._job)

    def _for_workers(self, source: Input) -> Input:
        if source.home is Home.DEVICE:
            return source._replace(data=to_host(source.data), home=Home.HOST)
        source, self.held[source.name] = as_source(source, self._watch.client)
        return source

    def run(self, keeper: JobKeeper, call: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]] | None:
        awaited: set[str] | None = None
        while shares := self.place(awaited, keeper.last_setback):
            progress.report(progress.Placed(describe(shares)))
            awaited = set(shares)
            try:
                return self._attempt(shares, keeper, call)
            except WorkerLostError as error:
                awaited.discard(error.worker)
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
                self._job = self._job._replace(work=outgrown.work)
                self._demand = self._demand._replace(work=outgrown.work)
                self._roster.ceilings.clear()
            except CrowdedError:
                time.sleep(random.uniform(0, TURN_SECONDS))
            except _RegroupError as regroup:
                awaited.update(*regroup.args)
        return None

    def place(self, awaited: set[str] | None, last_loss: str = "") -> dict[str, Share]:
        while True:
            for name, array in self.held.items():
                self._watch.finish(array, name)
            workers = self._roster.survey(self._demand, awaited, last_loss)
            if not travels(self._job, workers):
                return {}
            try:
                return cut(self._job, self._demand, workers)
            except NoRoomError as error:
                if not self._roster.is_shared or error.is_final:
                    raise
            progress.report(progress.Advanced("waiting for another job's memory"))
            time.sleep(random.uniform(0, TURN_SECONDS))

    def _attempt(
        self, shares: dict[str, Share], keeper: JobKeeper, call: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        job, workers, outcomes = self._job, list(shares), {}
        returned = job.rows.shape[0] * sum(dtype.itemsize for dtype in job.work.results)
        most_bytes = returned * (job.rows.home is Home.HOST) + job.work.model_bytes / 16
        fetch_seconds = self._watch.timeout * (1 + self._demand.read_overhead / BYTES_A_TIMEOUT)
        started = ready = time.monotonic()
        with Attempt(self._watch, workers, most_bytes) as attempt:
            attempt.start()
            for question in attempt.questions():
                match question:
                    case Question(worker, "orders", ()):
                        rows, device, plan = shares[worker]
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
                    case Question(worker, "failed", (error, is_full)):
                        # The error itself would make a cycle, which would hold the job's results.
                        raise _FullError(worker) if is_full else copy(error)
                    case Question(worker, "done", fields):
                        outcomes[worker] = Outcome(*fields)
                if len(outcomes) == len(workers):
                    break
            ordered = [outcomes[worker] for worker in workers]
            return ordered[0].value, self._results(attempt, shares, ordered)

    def _take_newcomers(self, working: int, setting_up: float, elapsed: float) -> None:
        """Regroup once more workers would have saved, so far, what regrouping costs."""
        workers = self._roster.candidates(self._demand)
        if len(workers) > working and elapsed > (cost := setting_up + REGROUPING_SECONDS):
            with suppress(NoRoomError):
                shares = cut(self._job, self._demand, workers)
                if elapsed * (1 - working / len(shares)) > cost:
                    raise _RegroupError(shares)

    def _results(
        self, attempt: Attempt, shares: dict[str, Share], outcomes: list[Outcome]
    ) -> tuple[Any, ...]:
        _, function, model, arrays = outcomes[0]
        if arrays is not None:
            return tuple(map(np.concatenate, zip(*(o.arrays or () for o in outcomes), strict=True)))
        if function is None:
            return ()
        holders = [Holder(share.rows, w, f"{attempt.name} {w}") for w, share in shares.items()]
        job, held = self._job, self.held[self._job.rows.name]
        if not all(share.plan.keeps_results for share in shares.values()):
            return lazy_results(job, function, model, [Holder(range(job.rows.shape[0]))], held)
        results = lazy_results(job, function, model, holders, held)
        pinned = _pinned_keys(results)
        # The tasks stay until Dask has what they computed.
        results = tuple(self._watch.client.persist(list(results), optimize_graph=False))
        try:
            for _ in attempt.questions(until=self._watch.settling(results)):
                pass
            self._watch.require_computed(results, self._job.rows.name)
            self._watch.unpin(pinned)
        except BaseException:
            for future in futures_of(results):
                future.release()
            raise
        return results


def _pinned_keys(arrays: tuple[Any, ...]) -> set[Any]:
    layers = (layer for array in arrays for layer in array.dask.layers.values())
    pinned = (layer for layer in layers if callable((layer.annotations or {}).get("workers")))
    return {key for layer in pinned for key in layer}
