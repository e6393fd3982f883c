"""The backends and the one cluster that all tests share."""

import os
import subprocess
import sys
from contextlib import ExitStack

import dask.config
import pytest
from distributed import Client
from hypothesis import HealthCheck, settings

from distgpu.backend.select import count_gpus
from distgpu.runtime.local_cluster import LOOPBACK, local_cluster

WORKERS = 3

if not count_gpus():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

needs_gpu = pytest.mark.skipif(not count_gpus(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=needs_gpu)])
def backend(request):
    with dask.config.set({"distgpu.backend": request.param}):
        yield request.param


@pytest.fixture(scope="session")
def cluster():
    """Three worker processes: a LocalCUDACluster where there is a GPU, else a LocalCluster."""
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
        yield cluster


@pytest.fixture
def client(cluster):
    """The current client. Even small inputs are spread over all its workers."""
    with Client(cluster) as client, dask.config.set({"distgpu.min-task-time": 0}):
        client.wait_for_workers(WORKERS, timeout=120)
        yield client
