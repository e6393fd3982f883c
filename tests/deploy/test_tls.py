"""Workflows and the doctor on a cluster of separate processes, and who is kept out of it."""

import os
import signal
import socket
import ssl
import stat
from contextlib import contextmanager

import dask.config
import numpy as np
import psutil
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

import distgpu
from distgpu.backend.findings import Verdict
from distgpu.runtime.checkup import check_cluster
from distgpu.runtime.connecting import connect_client
from distgpu.runtime.local_cluster import LOOPBACK
from tests.deploy.conftest import holding, make_certificates
from tests.oracles import gaussian
from tests.workflow.helpers import FIT, read_array, run_command, write_array, write_workflow


def test_a_workflow_runs_on_two_workers_with_tls(deployment, tmp_path):
    write_array(tmp_path / "rows.zarr", rows := gaussian(3000, 16))
    file = write_workflow(tmp_path, FIT, cluster={"scheduler_file": str(deployment.scheduler_file)})
    finished = run_command("run", file, **deployment.environment, DASK_DISTGPU__MIN_TASK_TIME="0")

    assert finished.returncode == 0, finished.stderr
    assert "2 workers, " in finished.stdout
    expected = distgpu.KMeans(FIT["n_clusters"]).fit(rows)
    assert_array_equal(read_array(tmp_path / "out/clusters/labels"), expected.labels_)
    centres = read_array(tmp_path / "out/clusters/cluster_centers")
    assert_array_equal(centres, expected.cluster_centers_)


def test_a_workflow_with_no_certificate_gets_one_message(deployment, tmp_path):
    write_array(tmp_path / "rows.zarr", np.eye(4))
    # It would run into the test's own limit if it waited for this one.
    patience = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1h"}
    file = write_workflow(tmp_path, FIT)
    finished = run_command("run", file, "--scheduler", deployment.address, **patience)
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert "it takes a client certificate, and none is set" in line
    assert "DASK_CONFIG=" in line


def listeners(deployment):
    processes = (psutil.Process(p.pid) for p in (deployment.scheduler, *deployment.workers))
    connections = (c for process in processes for c in process.net_connections())
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


def test_every_dask_port_refuses_a_client_with_no_certificate(deployment):
    with holding(deployment.certificates), connect_client(deployment.address) as client:
        ports = [int(a.rpartition(":")[2]) for a in (deployment.address, *client.nthreads())]
    found = listeners(deployment)
    assert {address.ip for address in found} == {LOOPBACK}
    assert len(found) == 2 * len(ports) == 6  # each has an HTTP port too

    context = ssl.create_default_context(cafile=deployment.certificates / "ca.pem")
    context.check_hostname = False
    for port in ports:
        with (
            pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
            context.wrap_socket(socket.create_connection((LOOPBACK, port), 30)) as connection,
        ):
            connection.recv(1)


def test_each_wrong_setup_is_named_without_waiting(deployment, tmp_path):
    ours, foreign, address = deployment.certificates, tmp_path / "foreign", deployment.address
    make_certificates(foreign)
    plain = address.replace("tls:", "tcp:")
    cases = [
        (address, holding(foreign), "its certificate is not trusted"),
        (address, holding(foreign, **{"ca-file": str(ours / "ca.pem")}), "it refused this client"),
        (address, holding(ours, client={"key": "gone.pem"}), r"gone.pem\) cannot be loaded"),
        (plain, holding(ours), "requires TLS. Start the address with tls://"),
        (plain, dask.config.set({}), "If it uses TLS, start the address with tls://"),
    ]
    for target, settings, message in cases:
        patience = dask.config.set({"distributed.comm.timeouts.connect": "1h"})
        with patience, settings, pytest.raises(ConnectionError, match=message):
            connect_client(target)


def test_a_port_that_says_nothing_is_given_up_on():
    with (
        socket.create_server((LOOPBACK, 0)) as silent,
        dask.config.set({"distributed.comm.timeouts.connect": "100ms"}),
        pytest.raises(ConnectionError, match="does not answer"),
    ):
        connect_client(f"tcp://{LOOPBACK}:{silent.getsockname()[1]}")


def test_certificates_are_private_and_never_replaced(deployment, tmp_path):
    folder = deployment.certificates
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert set(before) == {"ca.pem", "cert.pem", "key.pem", "dask.yaml"}
    assert all(
        stat.S_IMODE(path.stat().st_mode) & 0o77 == 0 for path in (folder, *folder.iterdir())
    )
    assert "exists already" in make_certificates(folder).stderr
    assert before == {file.name: file.read_bytes() for file in folder.iterdir()}
    assert make_certificates(tmp_path / "new", "a year").returncode == 2
    assert not (tmp_path / "new").exists()


def test_the_doctor_passes_a_healthy_cluster(deployment):
    arguments = ["--scheduler", deployment.address, "--workers", 2]
    finished = run_command("doctor", *arguments, **deployment.environment)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    lines = [" ".join(line.split()) for line in finished.stdout.splitlines()]
    assert {"ok access TLS", "ok workers 2", "ok network reaches another worker"} <= set(lines)
    assert [line.count("tls://") for line in lines if line.startswith("Worker")] == [2]
    assert "match NumPy's" in finished.stdout


def faults(deployment, n_workers=None, timeout="60s"):
    """By the title of their section."""
    with holding(deployment.certificates), dask.config.set({"distgpu.worker-timeout": timeout}):
        sections = list(check_cluster(deployment.address, n_workers))
    found = {title: [f for f in fs if f.verdict is Verdict.FAULT] for title, fs in sections}
    return {title: some for title, some in found.items() if some}


@contextmanager
def one_worker(deployment):
    """Yields its address, and a way to call a function there."""
    with holding(deployment.certificates), Client(deployment.address, set_as_default=False) as c:
        worker = min(c.nthreads())
        yield worker, lambda function: c.run(function, workers=[worker])[worker]


def test_the_doctor_names_a_worker_whose_version_differs(deployment):
    def change():
        from distgpu.runtime import software

        software.__version__ = "0.0.1"

    def restore():
        from distgpu.runtime import software

        software.__version__ = distgpu.__version__

    with one_worker(deployment) as (worker, run):
        run(change)
        found = faults(deployment)
        run(restore)
    ((title, (fault,)),) = found.items()
    assert title == f"Worker {worker}"
    assert fault.text.startswith("distgpu is 0.0.1+")
    assert f"and {distgpu.__version__}+" in fault.text
    assert fault.text.endswith("on the client")


def test_the_doctor_names_a_worker_without_distgpu(deployment):
    def hide():
        import sys

        sys.modules["distgpu.runtime.software"] = None

    with one_worker(deployment) as (worker, run):
        run(hide)
        found = faults(deployment)
        run(lambda: __import__("sys").modules.pop("distgpu.runtime.software"))
    (fault,) = found.pop(f"Worker {worker}")
    assert "ModuleNotFoundError" in fault.text
    assert "Install the client's distgpu" in fault.cure
    assert not found


def test_the_doctor_ends_beside_a_frozen_worker_and_a_missing_one(deployment, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.checkup.EMPTY_TIMEOUTS", 0.1)
    with one_worker(deployment) as (worker, run):
        pid = run(os.getpid)
    os.kill(pid, signal.SIGSTOP)
    try:
        found = faults(deployment, n_workers=3, timeout="2s")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert [fault.text for fault in found[f"Worker {worker}"]] == ["none in 2 s"]
    assert found[f"Scheduler {deployment.address}"][0].text == "2 of 3 have joined"
