"""Which workers could take part in a job, and with how much memory."""

import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from distgpu.runtime.desk import Description, describe_worker
from distgpu.runtime.memory import Demand, Room
from distgpu.runtime.placement import Candidate
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.runtime.watch import Watch


class Roster:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._setting, self._limit = watch, backend_setting(), memory_limit()
        self._asked: dict[str, Future[Any]] = {}
        self._backend: str | None = None
        self.ceilings: dict[str, float] = {}
        """Lower limits, for workers that have run out of memory."""
        self.is_shared = False
        """Whether other jobs hold memory that they will give back."""

    def survey(self, demand: Demand, awaited: Collection[str] | None) -> dict[str, Candidate]:
        """Ask every worker anew. Wait for the `awaited` ones, or with None for all that answer."""
        watch, started = self._watch, time.monotonic()
        self._asked.clear()
        watch.workers(now=True)
        watch.require_workers(True)
        while True:
            found = self.candidates(demand)
            silent = {worker: call for worker, call in self._asked.items() if not call.done()}
            is_due = any(awaited is None or worker in awaited for worker in silent)
            if found and (not is_due or time.monotonic() - started > watch.timeout):
                # A job that began on GPUs waits for one, rather than going on at a CPU's pace.
                self._backend = next(iter(found.values())).device.backend
                return found
            watch.require_workers(bool(found))
            watch.pause(silent.values())

    def candidates(self, demand: Demand) -> dict[str, Candidate]:
        """Those that have answered and have a GPU, or all if none has. New ones are asked."""
        listed = self._watch.workers()
        self._asked = {w: self._asked.get(w) or self._ask(w, demand) for w in listed}
        replies: dict[str, Description] = {}
        for worker, call in list(self._asked.items()):
            if not call.done():
                continue
            if call.cancelled() or isinstance(call.exception(), OSError):
                del self._asked[
                    worker
                ]  # it died while it was asked, which is no fault of the job's
            else:
                (replies[worker],) = call.result()[worker]
        kinds = {reply.device.backend for reply in replies.values()}
        backend = self._backend or ("gpu" if "gpu" in kinds else "cpu")
        replies = {w: reply for w, reply in replies.items() if reply.device.backend == backend}
        self.is_shared = any(reply.is_shared for reply in replies.values())
        return self._sharing(replies)

    def _ask(self, worker: str, demand: Demand) -> Future[Any]:
        run = self._watch.client.run
        return self._watch.start(
            lambda: run(describe_worker, self._setting, demand, workers=[worker])
        )

    def _sharing(self, replies: dict[str, Description]) -> dict[str, Candidate]:
        """Workers on one machine or one card each see all of its free memory as theirs."""
        hosts = Counter(reply.host for reply in replies.values())
        devices = Counter((reply.host, reply.device_id) for reply in replies.values())
        found = {}
        for worker, reply in replies.items():
            room, machine = reply.device.room, reply.machine
            device = min(room.device, machine.device / devices[reply.host, reply.device_id])
            room = Room(device, min(room.host, machine.host / hosts[reply.host]))
            limit = min(self._limit, self.ceilings.get(worker, self._limit))
            found[worker] = Candidate(reply.device._replace(room=room), reply.threads, limit)
        return found
