"""Start a cluster on this machine."""

import logging

from dask.system import CPU_COUNT
from distributed import LocalCluster

from distgpu.backend.select import DeviceError, count_gpus, resolve_backend
from distgpu.runtime.settings import backend_setting

LOOPBACK = "127.0.0.1"


def local_cluster(workers: int | None = None) -> LocalCluster:
    """One worker for each GPU, or without GPUs one worker with all the cores, unless told.

    A Dask port runs any code that is sent to it, so every port is on loopback.
    """
    options = {
        "host": LOOPBACK,
        "dashboard_address": f"{LOOPBACK}:0",
        "silence_logs": logging.CRITICAL,
    }
    if resolve_backend(backend_setting()) == "cpu":
        workers = workers or 1
        threads = max(1, CPU_COUNT // workers)
        return LocalCluster(n_workers=workers, threads_per_worker=threads, **options)
    if (workers or 1) > count_gpus():
        raise DeviceError(
            f"{workers or 1} GPU worker(s) were asked for, and this machine has {count_gpus()} "
            "GPU(s). Ask for fewer, or choose the CPU with DASK_DISTGPU__BACKEND=cpu."
        )
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise DeviceError.with_cure(error) from error
    return LocalCUDACluster(n_workers=workers, **options)
