"""The settings in `dask.config`. They are read in the client, and sent with the job."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import dask.config
from dask.utils import parse_bytes, parse_timedelta


class JobSettings(NamedTuple):
    """The client's, for a task that runs a job on a worker whose own may differ."""

    backend: str
    limit: float

    @classmethod
    def current(cls) -> Self:
        return cls(backend_setting(), memory_limit())


def backend_setting() -> str:
    setting = dask.config.get("distgpu.backend", "auto")
    if setting not in ("auto", "gpu", "cpu"):
        raise ValueError(f"distgpu.backend is {setting!r}. Set it to auto, gpu or cpu.")
    return setting


def memory_limit() -> float:
    """The most bytes that a job may take on one worker's device."""
    return _positive("memory-limit", math.inf, parse_bytes, '"2GB"')


def min_task_seconds() -> float:
    """The least work in a round that is worth another worker, and the traffic that it brings."""
    return parse_timedelta(dask.config.get("distgpu.min-task-time", "25ms"))


def worker_timeout() -> float:
    """The seconds of silence after which a worker or the scheduler counts as lost."""
    return _positive("worker-timeout", 60, parse_timedelta, '"60s"')


def snapshot_share() -> float:
    """The share of a job's time that its snapshots may take."""
    return _positive("snapshot-share", 0.05, float, "0.05")


def _positive(name: str, default: float, parse: Callable[[Any], float], example: str) -> float:
    if (given := dask.config.get(f"distgpu.{name}", None)) is None:
        return default
    try:
        if (value := parse(given)) > 0 and not isinstance(given, bool):
            return value
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError):
        pass
    raise ValueError(f"distgpu.{name} is {given!r}. Set it to a positive value, such as {example}.")
