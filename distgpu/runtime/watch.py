"""Every wait of the client for its cluster, each with an end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Self
from weakref import WeakSet

from distributed import futures_of

from distgpu.runtime.settings import worker_timeout

TICK_SECONDS = 0.25
EMPTY_TIMEOUTS = 5
"""A cluster may have no worker for this many times `distgpu.worker-timeout`."""


class Watch:
    """Use it in a `with` block, which drops the calls that are still unanswered."""

    def __init__(self, client: Any) -> None:
        self.client, self.timeout = client, worker_timeout()
        self._calls: WeakSet[Future[Any]] = WeakSet()
        self.listed: list[str] = []
        self._asked = self._last_worker = time.monotonic()
        self._is_fresh = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for call in list(self._calls):
            call.cancel()

    def start(self, call: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Make a call in the client's event loop, where its methods do not block."""

        async def run() -> Any:
            return await call()

        if self.client.status not in ("running", "connecting"):
            raise self._lost("its client has closed")
        future = asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)
        self._calls.add(future)
        return future

    def tell(self, worker: str, op: str, **fields: Any) -> Future[Any]:
        """Through the scheduler, since a client often cannot reach the workers."""
        message = {"op": f"distgpu_{op}", **fields}
        return self.start(lambda: self.client.scheduler.proxy(msg=message, worker=worker))

    def pause(self, calls: Collection[Future[Any]]) -> None:
        """Wait a moment, or less if one of these calls ends."""
        if calls:
            wait(calls, TICK_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(TICK_SECONDS)

    def workers(self, now: bool = False) -> list[str]:
        """Those that the scheduler lists, as of a moment ago."""
        if now or not self._is_fresh or time.monotonic() - self._asked >= TICK_SECONDS:
            call, self._asked = self.start(lambda: self.client.scheduler.ncores()), time.monotonic()
            while not wait([call], TICK_SECONDS).done:
                if self.client.status != "running":
                    raise self._lost("the connection closed")
                if time.monotonic() - self._asked > self.timeout:
                    raise self._lost(f"it did not answer for {self.timeout:g} s")
            if call.cancelled() or call.exception():
                raise self._lost("the connection closed")
            self.listed, self._is_fresh = list(call.result()), True
        return self.listed

    def require_workers(self, any_usable: bool) -> None:
        """Call this while waiting. It ends the wait if no worker has been usable for too long."""
        if any_usable:
            self._last_worker = time.monotonic()
        elif time.monotonic() - self._last_worker > (limit := EMPTY_TIMEOUTS * self.timeout):
            raise TimeoutError(
                f"The cluster has had no worker that could take this job for {limit:g} s. Start "
                "one, or raise distgpu.worker-timeout to wait longer."
            )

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
        settling = self.settling(arrays)
        while not settling.done():
            self.pause([settling])
            self.require_workers(bool(self.workers()))
        self.require_computed(arrays, name)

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

    def _lost(self, reason: str) -> ConnectionError:
        return ConnectionError(
            f"The job has lost its Dask scheduler: {reason}. Run it again on a working cluster. "
            "With a checkpoint it goes on from there."
        )
