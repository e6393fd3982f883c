"""A scheduler and two workers, started as docs/clusters.md says: by hand, with TLS."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import dask.config
import pytest
from distributed import Client

from distgpu.runtime.local_cluster import LOOPBACK

ROOT = Path(__file__).parents[2]
PORTS = ["--host", LOOPBACK, "--protocol", "tls", "--dashboard-address", f"{LOOPBACK}:0"]


class Deployment(NamedTuple):
    address: str
    scheduler_file: Path
    certificates: Path
    scheduler: subprocess.Popen
    workers: list[subprocess.Popen]

    @property
    def environment(self):
        return {"DASK_CONFIG": str(self.certificates / "dask.yaml")}


def make_certificates(folder, *more):
    command = [ROOT / "deploy/make-certificates", folder, *more]
    return subprocess.run(command, capture_output=True, text=True)


@contextmanager
def holding(certificates, **changes):
    """This process has the folder's configuration, with some TLS settings changed."""
    (config,) = dask.config.collect_yaml([str(certificates / "dask.yaml")])
    comm = config["distributed"]["comm"]
    tls = dask.config.merge(dask.config.get("distributed.comm.tls"), comm["tls"], changes)
    settings = {f"distributed.comm.{key}": value for key, value in (comm | {"tls": tls}).items()}
    with dask.config.set(settings):
        yield


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    certificates, file = folder / "Ann's keys: #1", folder / "scheduler.json"
    assert make_certificates(certificates).returncode == 0
    environment = os.environ | {"DASK_CONFIG": str(certificates / "dask.yaml")}
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *PORTS, "--scheduler-file", file]
            process = subprocess.Popen(command, env=environment, cwd=ROOT)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", "0")
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", folder]
        workers = [start("worker", *options) for _ in range(2)]
        while not file.exists():
            assert scheduler.poll() is None
            time.sleep(0.05)
        with holding(certificates), Client(scheduler_file=file) as client:
            client.wait_for_workers(len(workers), timeout=120)
        address = json.loads(file.read_text())["address"]
        yield Deployment(address, file, certificates, scheduler, workers)
