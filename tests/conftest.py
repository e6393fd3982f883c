"""The backends and the one cluster that all tests share."""

import os

import dask.config
import pytest
from distributed import Client
from hypothesis import HealthCheck, settings

from distgpu.backend.select import count_gpus
from tests import shared_cluster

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
def scheduler_address():
    """A cluster of three worker processes."""
    with shared_cluster.running() as address:
        yield address


@pytest.fixture
def client(scheduler_address):
    """The current client. Even small inputs are spread over all its workers."""
    with Client(scheduler_address) as client, dask.config.set({"distgpu.min-task-time": 0}):
        client.wait_for_workers(shared_cluster.WORKERS, timeout=120)
        yield client
