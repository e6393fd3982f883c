"""One attempt at a job as the client sees it: a task on each worker, which it polls."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, Self

from distgpu.runtime import progress
from distgpu.runtime.member import serve
from distgpu.runtime.watch import Watch
from distgpu.runtime.wire import pack, unpack

POLL_SECONDS, PROGRESS_SECONDS, STOP_SECONDS = 2.0, 0.2, 3.0
STALL_TIMEOUTS = 30
"""A worker that answers may get nothing done for this many times `distgpu.worker-timeout`."""
BYTES_A_TIMEOUT = 1e8
"""A message may take another `distgpu.worker-timeout` for each so many bytes."""


class WorkerLostError(Exception):
    def __init__(self, worker: str, how: str) -> None:
        super().__init__(f"worker {worker} {how}")
        self.worker = worker


class Question(NamedTuple):
    worker: str
    kind: str
    fields: tuple[Any, ...]


class _Poll(NamedTuple):
    call: Future[Any]
    deadline: float


class Attempt:
    """Use it in a `with` block, which stops the tasks. No message is larger than `most_bytes`."""

    def __init__(self, watch: Watch, workers: list[str], most_bytes: float) -> None:
        self._watch, self._workers, self.name = watch, workers, f"distgpu-{uuid.uuid4().hex}"
        self._patience = watch.timeout * (1 + most_bytes / BYTES_A_TIMEOUT)
        self._started = time.monotonic()
        self._tasks: dict[str, Any] = {}
        self._polls: dict[str, _Poll] = {}
        self._seen: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Letting go of a task stops it. Telling it so is quicker, and says when it has stopped."""
        lost = getattr(error, "worker", None)
        with suppress(ConnectionError):
            stops = [
                self._watch.tell(worker, "stop", name=self.name, seconds=STOP_SECONDS)
                for worker in self._tasks
                if worker != lost and worker in self._watch.listed
            ]
            wait(stops, STOP_SECONDS)
        for task in self._tasks.values():
            task.release()
        for poll in self._polls.values():
            poll.call.cancel()

    def start(self) -> None:
        for rank, worker in enumerate(self._workers):
            self._tasks[worker] = self._watch.client.submit(
                serve, self.name, key=(self.name, rank), workers=[worker], priority=1
            )
            self._poll(worker)

    def questions(self, until: Future[Any] | None = None) -> Iterator[Question]:
        """Each needs an `answer`, or its worker waits. Raises if a worker is lost."""
        while not (until and until.done()):
            self._watch.pause(
                [*(poll.call for poll in self._polls.values()), *filter(None, [until])]
            )
            listed = set(self._watch.workers())
            for worker, poll in list(self._polls.items()):
                if self._tasks[worker].status == "error" and worker not in self._seen:
                    self._tasks[worker].result()
                if worker not in listed:
                    raise WorkerLostError(worker, "left the cluster")
                if poll.call.done():
                    if question := self._read(worker, poll.call):
                        yield question
                    if self._polls[worker] is poll:
                        self._poll(worker)
                elif time.monotonic() > poll.deadline:
                    self._watch.workers(now=True)
                    raise WorkerLostError(worker, f"did not answer for {self._watch.timeout:g} s")

    def answer(self, worker: str, value: Any) -> None:
        self._poll(worker, pack(value))

    def _poll(self, worker: str, answer: Any = None) -> None:
        is_followed = worker == self._workers[0] and progress.listener.get()
        seconds = min(PROGRESS_SECONDS if is_followed else POLL_SECONDS, self._watch.timeout / 4)
        call = self._watch.tell(worker, "poll", name=self.name, seconds=seconds, answer=answer)
        self._polls[worker] = _Poll(call, time.monotonic() + self._patience)

    def _read(self, worker: str, call: Future[Any]) -> Question | None:
        if call.cancelled() or call.exception() or call.result() is None:
            self._watch.workers(now=True)
            raise WorkerLostError(worker, "was lost")
        reply, stall = call.result(), STALL_TIMEOUTS * self._watch.timeout
        if not reply:
            if worker in self._seen or self._tasks[worker].done():
                raise WorkerLostError(worker, "stopped its task")
            if time.monotonic() - self._started > stall:
                raise WorkerLostError(worker, f"did not start its task in {stall:g} s")
            return None
        if reply["idle"] > stall:
            raise WorkerLostError(worker, f"got nothing done for {stall:g} s")
        if worker == self._workers[0]:
            for event in unpack(reply["events"]):
                progress.report(event)
        if not reply["question"]:
            return None
        kind, *fields = unpack(reply["question"])
        if kind == "orders" and worker in self._seen:
            raise WorkerLostError(worker, "was restarted")
        self._seen.add(worker)
        return Question(worker, kind, tuple(fields))
