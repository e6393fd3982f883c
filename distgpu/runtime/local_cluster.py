"""Start a cluster on this machine, or connect to a running one."""

import json
import logging
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from distgpu.backend.select import DeviceError, count_gpus, resolve_backend
from distgpu.runtime.connecting import connect_client
from distgpu.runtime.settings import backend_setting

LOOPBACK = "127.0.0.1"
AMPLE_BYTES = 2 << 30
"""With so much memory for each core, what glibc keeps after `free` is within a worker's margin."""
_NO_TRIMMING = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
"""Under Dask's threshold glibc maps each temporary array anew, which can halve a job's speed."""
_ADDRESS = re.compile(r"([a-z-]+://)?[\w.:%/\[\]-]+")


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
        with dask.config.set(_NO_TRIMMING if MEMORY_LIMIT >= AMPLE_BYTES * CPU_COUNT else {}):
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


@dataclass(frozen=True)
class ClusterChoice:
    """A running scheduler's address, or else a local cluster to start."""

    address: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and (type(self.workers) is not int or self.workers < 1):
            raise ValueError(f"workers must be a whole number of 1 or more, not {self.workers!r}.")
        if self.address is not None and not _ADDRESS.fullmatch(self.address):
            raise ValueError("an address looks like tcp://HOST:PORT, with no user or password.")

    @classmethod
    def from_scheduler_file(cls, path: Path) -> Self:
        """Read here, because Dask would wait forever for a file that is missing."""
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist. Start the scheduler first.")
        try:
            return cls(address=str(json.loads(path.read_bytes())["address"]))
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{path} has no address. Give what `dask scheduler --scheduler-file` wrote."
            ) from None

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Run the block's jobs on this cluster, and then close whatever was started for them."""
        if self.address is None:
            with local_cluster(self.workers) as cluster, Client(cluster) as client:
                client.run(_ignore_interrupts)
                yield
            return
        with connect_client(self.address):
            yield


def _ignore_interrupts() -> None:
    """Ctrl-C reaches a terminal's workers too. Their client closes them, without a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
