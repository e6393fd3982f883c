"""The cluster that tests share. It has its own process, so that no test traces its scheduler."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import dask.config

from distgpu.backend.select import count_gpus
from distgpu.runtime.local_cluster import LOOPBACK, local_cluster

WORKERS = 3


@contextmanager
def running():
    """Yields the address of a LocalCUDACluster where there is a GPU, else of a LocalCluster."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        process = context.Process(target=_serve_until_closed, args=(theirs,))
        process.start()
    with ours:
        yield ours.recv()
    process.join()


def _serve_until_closed(pipe):
    with ExitStack() as stack:
        with dask.config.set({"distgpu.backend": "auto"}):
            cluster = stack.enter_context(local_cluster(min(count_gpus(), WORKERS) or WORKERS))
        for _ in range(WORKERS - len(cluster.workers)):
            # LocalCUDACluster gives each GPU one worker, so the others join it from outside.
            command = [sys.executable, "-c", "from dask_cuda.cli import worker; worker()"]
            options = ["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0"]
            process = subprocess.Popen(
                [*command, cluster.scheduler_address, *options],
                env=os.environ
                | {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]},
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
        pipe.send(cluster.scheduler_address)
        with suppress(EOFError):
            pipe.recv()
