import os

import dask.config
import psutil
import pytest
from dask.system import CPU_COUNT
from distributed import Client

from distgpu.runtime.local_cluster import LOOPBACK, ClusterChoice


def listeners(process):
    return {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}


def test_a_cluster_that_we_start_listens_on_loopback_only_and_is_closed_after():
    here = psutil.Process()
    earlier_children, earlier_listeners = set(here.children(recursive=True)), listeners(here)
    with ClusterChoice(workers=1).connect():
        client = Client.current()
        children = set(here.children(recursive=True)) - earlier_children
        found = set().union(*map(listeners, [here, *children])) - earlier_listeners
        scheduler = client.cluster.scheduler
        (nanny,) = client.cluster.workers.values()
        (worker_ports,) = client.run(lambda dask_worker: _ports(dask_worker)).values()
        expected_ports = {*_ports(scheduler), nanny.port, *worker_ports}
        worker = psutil.Process(nanny.pid)

    assert len(expected_ports) == 5
    assert {address.port for address in found} >= expected_ports
    assert {address.ip for address in found} == {LOOPBACK}
    assert not worker.is_running()


@pytest.mark.parametrize(
    ("core_bytes", "given", "expected"),
    [(2 << 30, None, None), (2 << 30, "4096", "4096"), (1 << 30, None, "65536")],
)
def test_its_cpu_workers_trim_their_heaps_if_tight_or_told(
    monkeypatch, core_bytes, given, expected
):
    name = "MALLOC_TRIM_THRESHOLD_"
    monkeypatch.setattr("distgpu.runtime.local_cluster.MEMORY_LIMIT", core_bytes * CPU_COUNT)
    monkeypatch.delenv(name, raising=False)  # A nanny leaves it in its parent's environment.
    if given:
        monkeypatch.setenv(name, given)
    with dask.config.set({"distgpu.backend": "cpu"}), ClusterChoice(workers=1).connect():
        assert Client.current().submit(os.getenv, name).result() == expected


def _ports(server):
    return server.port, server.http_server.port
