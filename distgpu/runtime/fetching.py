"""Bring a chunk that the cluster holds to a worker that has no Dask dependency on it."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Worker, secede
from distributed.worker import get_data_from_worker

from distgpu.runtime.dask_rows import fetch
from distgpu.runtime.settings import worker_timeout
from distgpu.runtime.threads import assigned, current_worker
from distgpu.runtime.watch import EMPTY_TIMEOUTS
from distgpu.runtime.wire import PeerLostError

RETRY_SECONDS = 0.1


async def fetch_chunk(worker: Worker, key: Any, seconds: float) -> Any:
    while key not in worker.data:
        holders = (await worker.scheduler.who_has(keys=[key]))[key]
        if not holders:
            raise PeerLostError("a chunk of the input was lost")
        holder = random.choice(holders)
        try:
            async with asyncio.timeout(seconds):
                reply: Any = await get_data_from_worker(worker.rpc, [key], holder)
        except TimeoutError:
            raise PeerLostError(
                f"worker {holder}, which holds a chunk of the input, did not answer"
            ) from None
        if key in reply.get("data", ()):
            return reply["data"][key]
        await asyncio.sleep(RETRY_SECONDS)  # the holder is busy, or has just passed it on
    return worker.data[key]


@contextmanager
def fetching_in_task() -> Iterator[None]:
    """Let an ordinary task read such chunks one by one, and wait while Dask rebuilds a lost one."""
    if (worker := current_worker()) is None:
        yield
        return
    secede()  # rebuilding may need this task's slot
    with assigned(fetch, lambda key: _fetch_patiently(worker, key)):
        yield


def _fetch_patiently(worker: Any, key: Any) -> Any:
    seconds, loop = worker_timeout(), worker.loop.asyncio_loop
    deadline = time.monotonic() + EMPTY_TIMEOUTS * seconds
    while True:
        try:
            call = asyncio.run_coroutine_threadsafe(fetch_chunk(worker, key, seconds), loop)
            return call.result(EMPTY_TIMEOUTS * seconds)
        except (PeerLostError, OSError) as error:
            if time.monotonic() > deadline:
                raise ValueError(f"A lost result cannot be computed again: {error}.") from None
        time.sleep(RETRY_SECONDS)
