"""Workflows that are killed, fail or meet each other, and are run again."""

import signal
import uuid

import dask.config
import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.formats import saved
from distgpu.runtime import progress
from distgpu.workflow import checkpoints
from distgpu.workflow.execute import execute
from distgpu.workflow.reading import read_workflow
from distgpu.workflow.summary import summarize
from tests.faults.fleet import FORKS, spawn
from tests.formats.conftest import bucket, s3_server  # noqa: F401
from tests.formats.processes import exit_code
from tests.workflow import hooked
from tests.workflow.helpers import (
    FIT,
    PREDICT,
    contents,
    read_array,
    read_record,
    write_array,
    write_workflow,
)

SLOW_FIT = FIT | {"n_clusters": 20, "init": "random", "tol": 0, "max_iter": 4}
SETTINGS = {"distgpu.snapshot-share": 1e9}
COARSE = FIT | {"name": "coarse", "data": "$clusters.cluster_centers"}


@pytest.fixture(autouse=True)
def snapshot_every_round():
    with dask.config.set(SETTINGS):
        yield


def run_until(moment, action, file):
    """A process that has reached this moment, the moments before it, and a pipe to it."""
    pipe, other_end = FORKS.Pipe()
    with other_end:
        process = spawn(hooked.run_until, moment, action, other_end, file, SETTINGS)
    return process, list(iter(pipe.recv, moment)), pipe


def rounds_until_killed(moment, file):
    process, moments, _ = run_until(moment, "die", file)
    assert exit_code(process) == -signal.SIGKILL
    moments.append(moment)
    return [int(moment.split()[-1]) for moment in moments if moment.startswith("clusters round")]


def rounds_of_a_run(file, **overrides):
    events = []
    with progress.listening(events.append):
        distgpu.run(file, overrides=overrides)
    return [event.done for event in events if getattr(event, "stage", "") == "rounds"]


def assert_undisturbed(output, rows):
    model = distgpu.load(f"{output}/clusters")
    expected = distgpu.KMeans(20, init="random", tol=0, max_iter=4).fit(rows)
    for name in ("cluster_centers_", "cluster_sizes_", "labels_", "distances_", "inertia_"):
        assert_array_equal(getattr(model, name), getattr(expected, name))
    assert_array_equal(read_array(f"{output}/again/labels"), expected.labels_)
    return expected


def test_a_run_killed_mid_fit_mid_save_and_between_steps_repeats_no_round(tmp_path, rows):
    file = write_workflow(tmp_path, SLOW_FIT, COARSE, PREDICT)
    # A round is announced before its snapshot.
    assert rounds_until_killed("clusters round 3", file) == [1, 2, 3]
    assert rounds_until_killed("half saved", file) == [3, 4]
    assert rounds_until_killed("again starts", file) == []
    steps = read_record(tmp_path / "out")["steps"]
    assert [step["status"] for step in steps] == ["finished", "finished", "running"]
    assert [step["resumed"] for step in steps] == [True, False, False]

    summary = summarize(execute(read_workflow(file, {}, None)))
    assert summary.count("  skipped ") == 2
    fine = assert_undisturbed(tmp_path / "out", rows)
    coarse = distgpu.KMeans(3).fit(fine.cluster_centers_)
    assert_array_equal(read_array(tmp_path / "out/coarse/cluster_centers"), coarse.cluster_centers_)
    assert contents(tmp_path / "out") == ["again", "clusters", "coarse"]


def test_a_run_killed_on_an_object_store_resumes(tmp_path, rows, bucket):  # noqa: F811
    file = write_workflow(tmp_path, SLOW_FIT, PREDICT, output=f"{bucket}/out")
    assert rounds_until_killed("clusters round 3", file) == [1, 2, 3]
    assert rounds_of_a_run(file) == [3, 4]
    assert_undisturbed(f"{bucket}/out", rows)
    assert not [path for path in fsspec.filesystem("s3").find(bucket) if ".checkpoints" in path]


@pytest.mark.parametrize(
    ("change", "rounds"), [(None, []), ("data", [1, 2, 3, 4]), ("parameter", [1, 2, 3, 4])]
)
def test_after_a_failure_only_the_same_fit_is_reused(tmp_path, rows, change, rounds):
    write_array(tmp_path / "bad.zarr", np.full_like(rows, np.nan))
    file = write_workflow(tmp_path, SLOW_FIT, PREDICT)
    with pytest.raises(ValueError, match="step again"):
        distgpu.run(file, overrides={"again.data": "bad.zarr"})
    rows[-1, -1] += change == "data"
    write_array(tmp_path / "rows.zarr", rows)
    seed = int(change == "parameter")
    assert rounds_of_a_run(file, **{"clusters.random_state": seed}) == rounds
    assert contents(tmp_path / "out") == ["again", "clusters"]


def test_no_model_refers_to_the_checkpoints(tmp_path, rows):
    model = distgpu.run(write_workflow(tmp_path, FIT))["clusters"]
    assert model.get_params() == distgpu.KMeans(3).get_params()
    assert "checkpoint" not in (tmp_path / "out/clusters/zarr.json").read_text()


def test_a_failure_to_remove_them_is_a_warning(tmp_path, rows, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("no deleting here")

    monkeypatch.setattr(checkpoints, "remove_results", refuse)
    with pytest.warns(UserWarning, match="Could not remove the checkpoints.*no deleting here"):
        results = distgpu.run(write_workflow(tmp_path, FIT))
    assert len(results["clusters"].labels_.compute()) == len(rows)


def test_two_runs_that_save_at_once_both_succeed(tmp_path, rows):
    file = write_workflow(tmp_path, SLOW_FIT, PREDICT)
    runs = [run_until("half saved", "wait", file) for _ in range(2)]
    for _, _, pipe in runs:
        pipe.send("go on")
    assert [exit_code(process) for process, _, _ in runs] == [0, 0]
    assert_undisturbed(tmp_path / "out", rows)
    assert contents(tmp_path / "out") == ["again", "clusters"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_local", [True, False])
def test_a_run_outlives_anothers_saving_and_cleaning(tmp_path, rows, is_local):
    output = str(tmp_path / "out") if is_local else f"memory://{uuid.uuid4().hex}"
    file = write_workflow(tmp_path, SLOW_FIT, PREDICT, output=output)
    others = []

    def run_another(event):
        if event[:3] == ("rounds", 3, 4):
            with progress.listening(None):
                others.append(distgpu.run(file, overrides={"clusters.n_clusters": 2}))

    with progress.listening(run_another):
        distgpu.run(file)
    assert len(others) == 1
    assert_undisturbed(output, rows)
    fs, root = fsspec.url_to_fs(output)
    assert not fs.exists(f"{root}/.checkpoints")


def test_a_model_does_not_take_the_labels_of_the_save_that_replaced_its_own(
    tmp_path, rows, monkeypatch
):
    other, read_result = distgpu.KMeans(2).fit(rows), saved.read_result

    def replace_and_read(path, **options):
        other.save(path)
        return read_result(path, **options)

    monkeypatch.setattr(saved, "read_result", replace_and_read)
    results = distgpu.run(write_workflow(tmp_path, FIT, PREDICT))
    for labels in (results["clusters"].labels_, results["again"]):
        assert_array_equal(labels, distgpu.KMeans(3).fit(rows).labels_)
