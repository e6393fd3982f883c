"""Several workers on one machine, for the benchmarks."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from distributed import Client

from distgpu.runtime.local_cluster import LOOPBACK, local_cluster


@contextmanager
def sharing_one_gpu(workers: int) -> Iterator[Client]:
    """LocalCUDACluster gives a GPU one worker, so the others join it from outside."""
    command = [sys.executable, "-c", "from dask_cuda.cli import worker; worker()"]
    options = ["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0"]
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with ExitStack() as stack:
        cluster = stack.enter_context(local_cluster(1))
        for _ in range(workers - 1):
            process = subprocess.Popen(
                [*command, cluster.scheduler_address, *options],
                env=os.environ | first_gpu,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
        client = stack.enter_context(Client(cluster))
        client.wait_for_workers(workers, timeout=120)
        yield client
