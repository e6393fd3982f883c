"""One attempt at a job as the client sees it: a task on each worker, which it polls."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, NamedTuple, Self

from distgpu.runtime import progress
from distgpu.runtime.member import serve
from distgpu.runtime.watch import Watch
from distgpu.runtime.wire import PeerLostError, error_of, pack, packed_bytes, unpack

POLL_SECONDS, PROGRESS_SECONDS, STOP_SECONDS = 2.0, 0.2, 3.0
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
    sent: float


class Attempt:
    """A task on each worker. Use it in a `with` block, which stops them.

    `most_bytes` is the size of the largest message, which sets how long a reply may take.
    """

    def __init__(self, watch: Watch, workers: list[str], most_bytes: float) -> None:
        self._watch, self._workers, self.name = watch, workers, f"distgpu-{uuid.uuid4().hex}"
        self._most_bytes = most_bytes
        self._started = time.monotonic()
        self._tasks: dict[str, Any] = {}
        self._polls: dict[str, _Poll] = {}
        self._seen: set[str] = set()
        self._ended: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Letting go of a task stops it. Telling it so is quicker, and says when it has stopped."""
        try:
            with suppress(ConnectionError, CancelledError):
                self._stop(error)
        finally:
            for task in self._tasks.values():
                task.release()
            for poll in self._polls.values():
                poll.call.cancel()

    def _stop(self, error: object) -> None:
        watch, lost = self._watch, getattr(error, "worker", None)
        stops = {
            worker: watch.tell(worker, "distgpu_stop", name=self.name, seconds=STOP_SECONDS)
            for worker in self._tasks
            if worker != lost and worker in watch.listed
        }
        deadline = time.monotonic() + STOP_SECONDS
        while stops and time.monotonic() < deadline:
            watch.pause(stops.values())
            # A dead worker never answers. An interrupt must not wait for the scheduler's list.
            is_loss = isinstance(error, WorkerLostError | PeerLostError)
            listed = watch.workers() if is_loss else watch.listed
            stops = {w: call for w, call in stops.items() if w in listed and not call.done()}

    def start(self) -> None:
        for rank, worker in enumerate(self._workers):
            self._tasks[worker] = self._watch.client.submit(
                serve, self.name, key=(self.name, rank), workers=[worker], priority=1
            )

    def questions(self, until: Future[Any] | None = None) -> Iterator[Question]:
        """Yield what the workers ask, and raise if one is lost. A worker waits for its `answer`."""
        while not (until and until.done()):
            for worker in self._workers:
                if worker not in self._polls and worker not in self._ended:
                    self._poll(worker)
            calls = [poll.call for poll in self._polls.values()]
            self._watch.pause([*calls, until] if until else calls)
            if until:
                self._watch.limit_silence()
            self._require_tasks()
            for worker, poll in list(self._polls.items()):
                if poll.call.done():
                    del self._polls[worker]
                    if question := self._read(worker, poll.call):
                        yield question
                elif time.monotonic() - poll.sent > self._patience:
                    raise self._loss(worker, f"did not answer for {self._patience:.0f} s")

    def answer(self, worker: str, value: Any) -> None:
        frames = pack(value)
        # All the workers' answers pass through one scheduler.
        self._most_bytes = max(self._most_bytes, packed_bytes(frames) * len(self._workers))
        self._poll(worker, frames)

    @property
    def _patience(self) -> float:
        return self._watch.timeout * (1 + self._most_bytes / BYTES_A_TIMEOUT)

    def _require_tasks(self) -> None:
        if any(task.cancelled() for task in self._tasks.values()):
            self._watch.workers(now=True)  # losing the scheduler cancels them too
            raise CancelledError("The job was cancelled through Dask.")
        listed = set(self._watch.workers())
        for worker, task in self._tasks.items():
            if worker not in listed:
                raise WorkerLostError(worker, "left the cluster")
            if task.status == "error":
                raise self._loss(worker, f"could not run its task: {task.exception()!r}")
            # A worker may hear that its task was cancelled before this client does.
            ended = self._ended.get(worker)
            if task.status == "finished" or (ended and time.monotonic() - ended > self._patience):
                raise WorkerLostError(worker, "stopped its task")

    def _loss(self, worker: str, how: str) -> WorkerLostError:
        self._watch.workers(now=True)  # the fault may be the scheduler's
        return WorkerLostError(worker, how)

    def _poll(self, worker: str, answer: Any = None) -> None:
        is_followed = worker == self._workers[0] and progress.listener.get()
        seconds = min(PROGRESS_SECONDS if is_followed else POLL_SECONDS, self._watch.timeout / 4)
        fields = {"name": self.name, "seconds": seconds, "answer": answer}
        call = self._watch.tell(worker, "distgpu_poll", **fields)
        self._polls[worker] = _Poll(call, time.monotonic())

    def _read(self, worker: str, call: Future[Any]) -> Question | None:
        # A worker that was restarted at the same address knows no such call, and answers None.
        if error_of(call) or call.result() is None:
            raise self._loss(worker, "was lost")
        reply, stall = call.result(), self._watch.stall
        if not reply:
            if worker in self._seen:
                self._ended[worker] = time.monotonic()
            elif time.monotonic() - self._started > stall:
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
