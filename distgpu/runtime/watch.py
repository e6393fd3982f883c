"""Every wait of the client for its cluster, each with an end."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakSet

import dask.config
from distributed import futures_of

from distgpu.runtime.settings import worker_timeout
from distgpu.runtime.wire import error_of

TICK_SECONDS = 0.25
EMPTY_TIMEOUTS = 5
"""A cluster may have no worker for this many times `distgpu.worker-timeout`."""
STALL_TIMEOUTS = 30
"""A worker that the job needs may get nothing done for this many."""


@contextmanager
def releasing_on_error(arrays: Any) -> Iterator[None]:
    """An error's traceback may be kept, as in a notebook, and its futures would stay wanted."""
    try:
        yield
    except BaseException:
        for future in futures_of(arrays):
            future.release()
        raise


class Watch:
    """A job's calls to its cluster. Use it in a `with` block, which drops the unanswered ones."""

    def __init__(self, client: Any) -> None:
        self.client, self.timeout = client, worker_timeout()
        self.stall = STALL_TIMEOUTS * self.timeout
        self._generation = client.generation
        self._pings: dict[str, tuple[float, Future[Any] | None]] = {}
        self._calls: WeakSet[Future[Any]] = WeakSet()
        self.listed: list[str] = []
        self._asked = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for call in list(self._calls):
            call.cancel()

    def start(self, call: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Make a call in the client's event loop, where its methods do not block."""

        async def run() -> Any:
            return await call()

        self._require_client()
        future = asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)
        self._calls.add(future)
        return future

    def tell(self, worker: str, op: str, **fields: Any) -> Future[Any]:
        """Call a worker's handler, through the scheduler, since a client often cannot reach it."""
        message = {"op": op, **fields}
        return self.start(lambda: self.client.scheduler.proxy(msg=message, worker=worker))

    def pause(self, calls: Collection[Future[Any]]) -> None:
        """Wait a moment, or less if one of these calls ends."""
        if calls:
            wait(calls, TICK_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(TICK_SECONDS)

    def workers(self, now: bool = False) -> list[str]:
        """The workers that the scheduler lists: as of a moment ago, or `now`."""
        if now or time.monotonic() - self._asked >= TICK_SECONDS:
            self._asked = time.monotonic()
            self.listed = list(self._ask_scheduler("ncores"))
        return self.listed

    def scheduler_address(self) -> str:
        """The address that the scheduler gives to others."""
        return self._ask_scheduler("identity", n_workers=0)["address"]

    def unpin(self, keys: Iterable[Any]) -> None:
        """Free tasks from their workers. On an empty cluster, even a loosely pinned one waits."""
        self._ask_scheduler("set_restrictions", worker=dict.fromkeys(keys))

    def limit_vacancy(self, since: float, reason: str = "") -> None:
        """End the wait for a usable worker if there has been none for too long."""
        if time.monotonic() - since > (limit := EMPTY_TIMEOUTS * self.timeout):
            raise TimeoutError(
                f"The cluster has had no worker that could take this job for {limit:g} s"
                f"{reason and f': {reason}'}. Start one, or raise distgpu.worker-timeout to wait "
                "longer."
            )

    def limit_silence(self) -> None:
        """Raise if a worker has long been silent. Dask may give ordinary tasks to a frozen one."""
        now = time.monotonic()
        self._pings = {worker: self._pings.get(worker, (now, None)) for worker in self.workers()}
        for worker, (sent, ping) in self._pings.items():
            if ping is None or (ping.done() and not error_of(ping)):
                if now - sent > self.timeout:
                    self._pings[worker] = now, self.tell(worker, "ping")
            elif now - sent > self.stall:
                raise TimeoutError(
                    f"The job is waiting for Dask, whose worker {worker} has not answered for "
                    f"{self.stall:g} s. End that worker, or set distributed.scheduler.worker-ttl "
                    "so that Dask does."
                )
            elif ping.done():
                self._pings[worker] = sent, self.tell(worker, "ping")

    def sending_models(self) -> Any:
        """Hush Dask's warning of large graphs. Models are in them, for the scheduler to resend."""
        return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"})

    def persist(self, arrays: Any, **options: Any) -> Any:
        with self.sending_models():
            return self.client.persist(arrays, **options)

    def settling(self, arrays: Any) -> Future[Any]:
        """Ends once each of the futures behind some Dask arrays has a value, or never will."""
        futures = futures_of(arrays)

        async def settle() -> None:
            for future in futures:
                if future.status != "finished":
                    await future.exception()
                if future.status in ("error", "cancelled"):
                    return

        return self.start(settle)

    def finish(self, arrays: Any, name: str) -> None:
        """Wait for some persisted Dask arrays, and raise what kept any from being computed."""
        settling, staffed = self.settling(arrays), time.monotonic()
        while not wait([settling], TICK_SECONDS).done:
            if self.workers():
                staffed = time.monotonic()
            self.limit_vacancy(staffed)
            self.limit_silence()
        self.require_computed(arrays, name)

    def compute(self, arrays: Any, name: str) -> Any:
        """Persist Dask arrays and wait for them. If one task fails, no further one is begun."""
        with releasing_on_error(held := self.persist(arrays)):
            self.finish(held, name)
        return held

    def require_computed(self, arrays: Any, name: str) -> None:
        for future in futures_of(arrays):
            if future.status == "error":
                future.result()
            if future.status == "cancelled":
                self.workers(now=True)
                raise ValueError(
                    f"A chunk of {name} is gone, and nothing can rebuild it: it was cancelled, or "
                    "it comes from data that was scattered to a worker which is now lost. Send "
                    "the data again, or give it as files."
                )

    def _ask_scheduler(self, op: str, **fields: Any) -> Any:
        call = self.start(lambda: getattr(self.client.scheduler, op)(**fields))
        # Ticks are counted, since this process may itself be suspended for a while.
        for _ in range(math.ceil(self.timeout / TICK_SECONDS)):
            is_answered = wait([call], TICK_SECONDS).done
            self._require_client()
            if is_answered and error_of(call):
                raise self._lost("the connection closed")
            if is_answered:
                return call.result()
        raise self._lost(f"it did not answer for {self.timeout:g} s")

    def _require_client(self) -> None:
        if self.client.generation != self._generation:
            raise CancelledError("The job was cancelled, because its cluster was restarted.")
        if self.client.status == "connecting":
            raise self._lost("the connection closed")
        if self.client.status != "running":
            raise self._lost("its client has closed")

    def _lost(self, reason: str) -> ConnectionError:
        return ConnectionError(
            f"The job has lost its Dask scheduler: {reason}. Run it again on a working cluster. "
            "With a checkpoint it goes on from there."
        )
