"""`distgpu plan`, and the refusal of what can never fit."""

import re
import shutil
import uuid

import dask.config
import numpy as np
import pytest

import distgpu
from distgpu.runtime import jobs
from distgpu.runtime.memory import Demand, NoRoomError, Plan
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.preview_text import describe_previews
from distgpu.workflow.reading import read_workflow
from tests.workflow.helpers import FIT, PREDICT, contents, run_command, write_array, write_workflow

LARGE = FIT | {"name": "large", "data": "wide.zarr", "n_clusters": 600, "max_iter": 1}


@pytest.fixture
def wide(tmp_path, rows):
    write_array(tmp_path / "wide.zarr", np.tile(rows, 128))


def previews_of(file):
    return preview_workflow(read_workflow(file, {}, None))


@pytest.mark.parametrize(("dtype", "is_local"), [("f8", True), ("i1", False)])
def test_the_planned_jobs_are_those_that_run(tmp_path, rows, monkeypatch, dtype, is_local):
    write_array(tmp_path / "rows.zarr", rows.astype(dtype))
    centres = "$clusters.cluster_centers"
    steps = [
        FIT | {"n_clusters": 12, "metric": "cosine"},
        FIT | {"name": "coarse", "data": centres, "sample_weight": "$clusters.cluster_sizes"},
        PREDICT | {"data": "$coarse.cluster_centers"},
        FIT | {"name": "more", "n_clusters": 12, "init": centres},
        FIT | {"name": "far", "sample_weight": "$clusters.distances"},
        FIT | {"name": "last", "data": "$coarse.cluster_centers", "sample_weight": "$again.labels"},
    ]
    output = "out" if is_local else f"memory://{uuid.uuid4().hex}"
    file = write_workflow(tmp_path, *steps, output=output)
    planned, run, run_alone = [preview.job for preview in previews_of(file)], [], jobs.run_alone
    monkeypatch.setattr(jobs, "run_alone", lambda job, *a: run.append(job) or run_alone(job, *a))
    distgpu.run(file)

    def outline(job):
        return Demand.of(job), job.rows.shape, job.weights and job.weights.dtype

    assert list(map(outline, planned)) == list(map(outline, run))


def test_a_plan_reads_no_rows_and_writes_nothing(tmp_path, rows, client):
    shutil.rmtree(tmp_path / "rows.zarr/c")
    file = write_workflow(tmp_path, FIT, PREDICT)
    fit, predict = describe_previews(previews_of(file)).split("\n\n")
    assert "  data      600 rows of 4 float32, 9.38 KiB\n  device    3 workers, " in fit
    assert "  rows      600 stay " in fit
    assert "  rows      600 are streamed once\n" in predict
    assert contents(tmp_path) == ["rows.zarr", "workflow.yaml"]


def test_the_least_limit_is_enough_and_less_is_not(tmp_path, wide):
    file = write_workflow(tmp_path, LARGE)
    size, unit = re.search(r"at least (\S+) (\S+)", describe_previews(previews_of(file))).groups()
    with dask.config.set({"distgpu.memory-limit": f"{size} {unit}"}):
        assert "  refused " not in describe_previews(previews_of(file))
    with dask.config.set({"distgpu.memory-limit": f"{float(size) - 0.02} {unit}"}):
        assert "  refused " in describe_previews(previews_of(file))


def test_workers_with_like_plans_share_their_lines(tmp_path, rows):
    def plan(resident, pinned):
        return Plan(1000, 256, resident, pinned, 1, 256, True, resident << 20, 1 << 30, 5 << 20, 0)

    plans = {f"a{i}": ("H100", plan(500 + i, 100)) for i in range(63)}
    plans["b"] = ("H200", plan(1000, 0))
    (preview,) = previews_of(write_workflow(tmp_path, FIT))
    with dask.config.set({"distgpu.memory-limit": "1GiB"}):
        lines = describe_previews([preview._replace(plans=plans)]).splitlines()
    assert lines[2:] == [
        "  device    63 workers, H100",
        "  rows      33,453 stay on the device, 6,300 stay in pinned host memory, "
        "23,247 are read again each round",
        "  blocks    256 rows",
        "  peak      500 MiB to 562 MiB of device memory a worker (the limit is 1 GiB)",
        "            1 GiB of host memory a worker",
        "  device    1 worker, H200",
        "  rows      1,000 stay on the device",
        "  blocks    256 rows",
        "  peak      1000 MiB of device memory (the limit is 1 GiB)",
        "            1 GiB of host memory",
        "  needs     a distgpu.memory-limit of at least 5 MiB",
    ]


def test_the_command_plans_every_step_and_fails_if_one_cannot_fit(tmp_path, wide):
    file = write_workflow(tmp_path, FIT, LARGE | {"n_clusters": 2}, PREDICT)
    settings = {"DASK_DISTGPU__MEMORY_LIMIT": "16MiB", "DASK_DISTGPU__BACKEND": "cpu"}
    finished = run_command("plan", file, "--set", "large.n_clusters=600", **settings)
    assert finished.returncode == 1
    assert finished.stderr == "Error: There is too little memory for large.\n"
    first, large, last = finished.stdout.split("\n\n")
    assert re.search(r"refused .* needs at least \S+ MiB .* Raise distgpu.memory-limit", large)
    assert "(the limit is 16 MiB)" in first
    assert "this process, CPU" in last


def test_a_later_step_that_can_never_fit_stops_the_first(tmp_path, wide):
    limited = dask.config.set({"distgpu.memory-limit": "16MiB", "distgpu.backend": "cpu"})
    with limited, pytest.raises(NoRoomError, match=r"step large: .*distgpu.memory-limit"):
        distgpu.run(write_workflow(tmp_path, FIT, LARGE))
    assert contents(tmp_path / "out") == []
