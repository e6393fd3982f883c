"""One worker's part in one attempt at a job: a single long task that talks to its peers."""

import asyncio
import gc
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed import Worker, get_worker, secede
from distributed.core import Status

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import pulse
from distgpu.backend.select import get_backend
from distgpu.runtime import dask_rows, progress, results
from distgpu.runtime.alone import Outcome, attempt
from distgpu.runtime.fetching import fetch_chunk
from distgpu.runtime.inputs import Home
from distgpu.runtime.job import Job
from distgpu.runtime.memory import Plan
from distgpu.runtime.peers import Peers
from distgpu.runtime.shard import Shard
from distgpu.runtime.snapshots import Snapshot
from distgpu.runtime.threads import assigned, worker_threads
from distgpu.runtime.wire import PeerLostError, error_of, pack, unpack

if TYPE_CHECKING:
    from distgpu.runtime.desk import Desk

CHECK_SECONDS = 0.1
_LEAVING = (Status.closing, Status.closed, Status.closing_gracefully, Status.failed)


class Orders(NamedTuple):
    job: Job
    n_rows: int
    backend: str
    plan: Plan
    workers: list[str]
    snapshot_share: float
    fetch_seconds: float
    """How long a worker that holds a chunk of the input may take to send it."""
    call: tuple[Any, ...] | None
    """The algorithm and its arguments, for the first worker to pass on."""


class StoppedError(BaseException):
    """Like an interrupt, it passes through whatever catches errors."""


def serve(name: str) -> None:
    """The Dask task of one worker. It tells the client how it ended, even after an error."""
    worker = get_worker()
    member = Member(worker.extensions["distgpu"], name, worker.get_current_task())
    # It waits for its peers, so it must not take the slot that another job's member needs.
    secede()
    member.desk.admit(member)
    try:
        with suppress(StoppedError):
            member.work()
    finally:
        results.finished.pop(member.shard_name, None)
        try:
            member.free_memory()
        finally:
            member.desk.dismiss(member)


class Member:
    """A worker in one attempt. It carries the algorithm's messages to its peers and the client."""

    is_in_process = False

    def __init__(self, desk: "Desk", name: str, task: Any) -> None:
        self.desk, self.name, self._task = desk, name, task
        self._worker: Worker = desk.worker
        self.shard_name = f"{name} {self._worker.address}"
        self.events: list[progress.Event] = []
        self.questions: list[list[Any]] = []
        self._last_pulse, self._fetch_seconds = time.monotonic(), 0.0
        self.is_stopped = False
        self.share, self.checks_data = 0.0, False
        self._backend, self._has_failed = "", False
        self._workers: list[str] = []
        self._known: set[int] = set()
        self._inbox: dict[Any, list[Any]] = {}
        self._arrived = threading.Condition()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_pulse

    def work(self) -> None:
        try:
            with (
                assigned(pulse, self._pulse),
                assigned(dask_rows.fetch, self._fetch),
                worker_threads(),
                progress.listening(self.events.append),
            ):
                report: tuple[Any, ...] = ("done", self._attempt(self._ask("orders")))
        except Exception as error:
            is_full = bool(self._backend) and get_backend(self._backend).is_out_of_memory(error)
            report, self._has_failed = ("failed", _sendable(error), is_full), True
        self._ask(*report)

    def _attempt(self, orders: Orders) -> Outcome:
        job, rank = orders.job, orders.workers.index(self._worker.address)
        self._workers, self._backend = orders.workers, orders.backend
        self.share, self._fetch_seconds = orders.snapshot_share, orders.fetch_seconds
        self.checks_data = job.is_lazy or job.work.rounds > 1 or bool(job.work.shelving)
        self.desk.reserve(self, orders.backend, orders.plan)
        peers = Peers(rank, len(orders.workers), self)
        call = peers.broadcast(orders.call)
        shard = Shard(job, get_backend(orders.backend), orders.plan, self.checks_data)
        outcome = attempt(shard, orders.n_rows, peers, self, *call)
        arrays = outcome.arrays and list(map(to_host, outcome.arrays))
        value, digests = None if rank else outcome.value, outcome.digests
        if job.rows.home is not Home.LAZY:
            return Outcome(value, arrays=arrays)
        results.finished[self.shard_name] = arrays or []
        if rank or outcome.function is None:
            return Outcome(value, digests=digests)
        return Outcome(value, outcome.function, to_host(outcome.model), digests=digests)

    def free_memory(self) -> None:
        self._inbox.clear()
        if self._has_failed:
            gc.collect()  # an error's frames hold blocks
        if self._backend:
            get_backend(self._backend).release_memory()

    # To the client

    def recall(self, digest: int | None) -> Snapshot:
        return self._ask("recall", digest)

    def keep(self, snapshot: Snapshot) -> None:
        self._ask("keep", snapshot)

    def ask(self, method: str, *args: Any) -> Any:
        return self._ask("ask", method, args)

    def _ask(self, *question: Any) -> Any:
        self._pulse()  # an error that comes from this worker's closing is not the job's
        self.questions.append(pack(question))
        self.desk.notify()
        return self._wait_for("answer")

    # To the other workers

    def send(self, tag: int, values: dict[int, Any]) -> None:
        packed = {id(value): value for value in values.values()}
        packed = {key: pack(value) for key, value in packed.items()}
        sender = self._workers.index(self._worker.address)

        async def deliver(rank: int, frames: list[Any]) -> None:
            peer = self._worker.rpc(self._workers[rank])
            # A peer's task may not have started yet, and a large message is sent only once it has.
            while rank not in self._known and not await peer.distgpu_post(name=self.name):
                pass
            self._known.add(rank)
            await peer.distgpu_post(name=self.name, key=(tag, sender), frames=frames)

        async def deliver_all() -> None:
            await asyncio.gather(*(deliver(rank, packed[id(values[rank])]) for rank in values))

        self._on_loop(deliver_all)

    def receive(self, tag: int, sender: int) -> Any:
        return self._wait_for((tag, sender))

    def _fetch(self, key: Any) -> Any:
        return self._on_loop(lambda: fetch_chunk(self._worker, key, self._fetch_seconds))

    def _on_loop(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        pending: Future[Any] = asyncio.run_coroutine_threadsafe(call(), self.desk.loop)
        try:
            while not wait([pending], CHECK_SECONDS).done:
                self._pulse()
            # Dask may keep a connection's error. Raised here, it would keep these frames' rows too.
            error = error_of(pending)
            if isinstance(error, OSError | CancelledError):
                raise PeerLostError(f"a worker could not reach another: {error}")
            return pending.result()
        finally:
            pending.cancel()

    # From the worker's event loop

    def deliver(self, key: Any, frames: list[Any]) -> None:
        with self._arrived:
            self._inbox[key] = frames
            self._arrived.notify_all()

    def stop(self) -> None:
        with self._arrived:
            self.is_stopped = True
            self._arrived.notify_all()

    def _wait_for(self, key: Any) -> Any:
        with self._arrived:
            while key not in self._inbox:
                self._pulse()
                self._arrived.wait(CHECK_SECONDS)
            frames = self._inbox.pop(key)
        return unpack(frames)

    def _pulse(self) -> None:
        """Show a sign of life, and stop if the job has ended. Dask cannot interrupt a task."""
        self._last_pulse = time.monotonic()
        task = self._worker.state.tasks.get(self._task)
        is_wanted = task is not None and task.state in ("executing", "long-running")
        if self.is_stopped or not is_wanted or self._worker.status in _LEAVING:
            self._has_failed |= self.shard_name not in results.finished
            raise StoppedError


def _sendable(error: Exception) -> Exception:
    """A copy without the frames, which hold blocks. They go along as text."""
    try:
        copy = unpack(pack(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(error, ValueError | OSError):
        copy.add_note("On the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy
