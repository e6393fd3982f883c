"""The settings in `dask.config`. They are read in the client, and sent with the job."""

import dask.config
from dask.utils import parse_timedelta


def backend_setting() -> str:
    setting = dask.config.get("distgpu.backend", "auto")
    if setting not in ("auto", "gpu", "cpu"):
        raise ValueError(f"distgpu.backend is {setting!r}. Set it to auto, gpu or cpu.")
    return setting


def min_task_seconds() -> float:
    """The least work in a round that is worth another worker, and the traffic that it brings."""
    return parse_timedelta(dask.config.get("distgpu.min-task-time", "25ms"))
