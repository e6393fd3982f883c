"""The command, in a process of its own."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import distgpu
from distgpu.runtime.local_cluster import LOOPBACK
from tests.workflow.helpers import (
    COMMAND,
    FIT,
    contents,
    read_record,
    run_command,
    write_array,
    write_workflow,
)
from tests.workflow.hooked import run_forked


def messages(errors):
    return [line for line in errors.splitlines() if not line.startswith("clusters: ")]


def error_of(finished):
    """The one message of a failed command, after its progress lines."""
    assert (finished.returncode, finished.stdout) == (1, "")
    (line,) = messages(finished.stderr)
    assert line.startswith("Error: ")
    return line


@pytest.mark.parametrize(
    ("option", "text"), [("--help", "Check a workflow"), ("--version", distgpu.__version__)]
)
def test_help_and_version_import_nothing_slow(option, text):
    finished = run_command(option, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert text in finished.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "dask", "rich", "yaml"}


def test_set_and_scheduler_override_the_file(tmp_path, rows, scheduler_address):
    file = write_workflow(tmp_path, FIT | {"n_clusters": 9}, cluster={"scheduler_file": "gone"})
    settings = ["clusters.n_clusters=3", "clusters.tol=1e-3", "output='[red]x'"]
    options = [word for setting in settings for word in ("--set", setting)]
    finished = run_forked("run", file, *options, "--scheduler", scheduler_address)

    assert finished.returncode == 0, finished.stderr
    model = distgpu.load(tmp_path / "[red]x/clusters")
    assert model.tol == 1e-3
    summary = {line[:11].strip(): line[12:] for line in finished.stdout.splitlines()[1:]}
    assert summary["sizes"] == "smallest 100, median 200, largest 300"
    assert float(summary["inertia"].split()[0]) == pytest.approx(model.inertia_)
    assert summary["rounds"] == str(model.n_iter_)
    assert summary["time"].endswith(" s")
    assert summary["device"].startswith("1 worker, ")
    assert summary["saved in"] == str(tmp_path / "[red]x/clusters")


def test_a_fault_met_on_a_worker_is_one_message(tmp_path, rows):
    rows[432, 1] = np.nan
    write_array(tmp_path / "rows.zarr", rows)
    message = error_of(run_forked("run", write_workflow(tmp_path, FIT, cluster={})))
    assert "step clusters: X has NaN or infinity in row 432" in message
    assert contents(tmp_path / "out") == []
    assert message == f"Error: {read_record(tmp_path / 'out')['error']}"


def test_a_scheduler_that_does_not_answer_is_one_message(tmp_path, rows):
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        address = f"tcp://{LOOPBACK}:{closed.getsockname()[1]}"
        arguments = ["run", write_workflow(tmp_path, FIT), "--scheduler", address]
        finished = run_forked(*arguments, settings={"distributed.comm.timeouts.connect": "200ms"})
    assert f"Cannot reach a Dask scheduler at {address}" in error_of(finished)


def test_a_warning_is_one_line(tmp_path):
    write_array(tmp_path / "rows.zarr", np.ones((100, 4), np.float32))
    finished = run_forked("run", write_workflow(tmp_path, FIT))
    assert finished.returncode == 0
    lines = messages(finished.stderr)
    assert lines == ["Warning: Only 1 of 3 clusters have rows: X has only 1 distinct rows."]


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_ctrl_c_ends_the_run_and_its_cluster_quietly(tmp_path, rows):
    file = write_workflow(tmp_path, FIT | {"n_init": 10**6}, cluster={})
    command = [*COMMAND, "run", file]
    # A test run that a shell put in the background would pass on its deafness to Ctrl-C.
    options = {
        "process_group": 0,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            assert "running on" in process.stderr.readline()
            # Interrupted in the middle of sending its tasks, Dask may print complaints of its own.
            time.sleep(0.5)
            os.killpg(process.pid, signal.SIGINT)
            # The pipe closes only once the worker has gone too.
            rest = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert messages(rest) == ["Interrupted. Any finished steps are saved. Run again to resume."]
    assert not (tmp_path / "out/clusters").exists()
    record = read_record(tmp_path / "out")
    assert record["status"] == record["steps"][0]["status"] == "interrupted"
