"""Which workers could take part in a job, and with how much memory."""

import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import CancelledError, Future
from itertools import islice
from typing import Any

from distgpu.runtime.desk import Description, describe_worker
from distgpu.runtime.memory import Demand, Room
from distgpu.runtime.placement import Candidate
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.runtime.watch import Watch
from distgpu.runtime.wire import error_of


class Roster:
    """Asks the workers what they can give a job, and remembers their answers."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._setting, self._limit = watch, backend_setting(), memory_limit()
        self._asked: dict[str, Future[Any]] = {}
        self._silent: dict[str, Future[Any]] = {}
        self._backend: str | None = None
        self.ceilings: dict[str, float] = {}
        """Lower limits, for workers that have run out of memory."""
        self.is_shared = False
        """Whether other jobs hold memory that they will give back."""
        self._obstacle = ""

    def survey(
        self, demand: Demand, awaited: Collection[str] | None, last_loss: str
    ) -> dict[str, Candidate]:
        """Ask every worker anew. Wait for the `awaited` ones, or with None for all that answer."""
        watch, started = self._watch, time.monotonic()
        for call in self._asked.values():
            call.cancel()
        self._asked.clear()
        watch.workers(now=True)
        while True:
            found = self.candidates(demand)
            is_due = any(awaited is None or worker in awaited for worker in self._silent)
            if found and (not is_due or time.monotonic() - started > watch.timeout):
                # A job that began on GPUs waits for one, rather than going on at a CPU's pace.
                self._backend = next(iter(found.values())).device.backend
                return found
            if not found:
                watch.limit_vacancy(started, self._obstacle or last_loss)
            watch.pause(self._silent.values())

    def candidates(self, demand: Demand) -> dict[str, Candidate]:
        """The workers that have answered, only those with a GPU if any has. It asks new ones."""
        listed = self._watch.workers()
        self._asked = {w: self._asked.get(w) or self._ask(w, demand) for w in listed}
        self._silent = {worker: call for worker, call in self._asked.items() if not call.done()}
        self._obstacle = "".join(f"worker {w} does not answer" for w in islice(self._silent, 1))
        replies: dict[str, Description] = {}
        for worker in listed:
            if worker in self._silent:
                continue
            if isinstance(reply := self._reply(worker), str):
                self._obstacle = f"worker {worker} {reply}"
                del self._asked[worker]
            else:
                replies[worker] = reply
        kinds = {reply.device.backend for reply in replies.values()}
        backend = self._backend or ("gpu" if "gpu" in kinds else "cpu")
        replies = {w: reply for w, reply in replies.items() if reply.device.backend == backend}
        self.is_shared = any(reply.is_shared for reply in replies.values())
        return self._sharing(replies)

    def _reply(self, worker: str) -> Description | str:
        """Its description, or why it is of no use for now."""
        call = self._asked[worker]
        error = error_of(call)
        if error is None:
            return call.result()[worker][0]
        # A worker that is set up wrongly stops a job from starting, but not from going on.
        is_there = worker in self._watch.workers(now=True)
        if is_there and not self._backend and not isinstance(error, OSError | CancelledError):
            raise error
        return f"failed with {error!r}"

    def _ask(self, worker: str, demand: Demand) -> Future[Any]:
        run, asking = self._watch.client.run, (self._setting, demand, self._watch.stall)
        return self._watch.start(lambda: run(describe_worker, *asking, workers=[worker]))

    def _sharing(self, replies: dict[str, Description]) -> dict[str, Candidate]:
        """Split the free memory of each machine and card among its workers, as each sees it all."""
        hosts = Counter(reply.host for reply in replies.values())
        devices = Counter((reply.host, reply.device_id) for reply in replies.values())
        found = {}
        for worker, reply in replies.items():
            room, machine = reply.device.room, reply.machine
            device = min(room.device, machine.device / devices[reply.host, reply.device_id])
            room = Room(
                device,
                min(room.host, machine.host / hosts[reply.host]),
                room.disk / hosts[reply.host],
            )
            limits = self._limit, self.ceilings.get(worker, self._limit)
            found[worker] = Candidate(reply.device._replace(room=room), reply.threads, *limits)
        return found
