"""How many threads a job may use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distgpu.backend.protocol import cpu_threads


@contextmanager
def worker_threads() -> Iterator[None]:
    """In a Dask task, let the CPU backend use all of the worker's threads."""
    threads = None
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            threads = distributed.get_worker().state.nthreads
    token = cpu_threads.set(threads)
    try:
        yield
    finally:
        cpu_threads.reset(token)
