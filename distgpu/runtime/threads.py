"""The worker that a job runs on, if any, and how many threads it may use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distgpu.backend.protocol import cpu_threads


def current_worker() -> Any:
    """The Dask worker whose task this is, or None."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return None


@contextmanager
def worker_threads() -> Iterator[None]:
    """In a Dask task, let the CPU backend use all of the worker's threads."""
    worker = current_worker()
    token = cpu_threads.set(worker and worker.state.nthreads)
    try:
        yield
    finally:
        cpu_threads.reset(token)
