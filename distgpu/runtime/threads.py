"""What a job's thread knows: its worker, if any, and its context variables."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from distgpu.backend.protocol import cpu_threads

T = TypeVar("T")


@contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def current_worker() -> Any:
    """The Dask worker whose task this is, or None."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return None


def worker_threads() -> AbstractContextManager[None]:
    """In a Dask task, let the CPU backend use all of the worker's threads."""
    worker = current_worker()
    return assigned(cpu_threads, worker and worker.state.nthreads)
