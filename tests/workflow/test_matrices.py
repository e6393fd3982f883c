"""The steps `pairwise_distances` and `pairwise_kernels`."""

import re
import shutil

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.formats.saved import read_result
from distgpu.runtime import results
from distgpu.runtime.memory import Demand, NoRoomError
from distgpu.workflow.execute import execute
from distgpu.workflow.operations import OPERATIONS
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.preview_text import describe_previews
from distgpu.workflow.reading import read_workflow
from distgpu.workflow.summary import summarize
from tests.workflow.helpers import FIT, contents, read_array, write_array, write_workflow

DISTANCES = {"name": "far", "run": "pairwise_distances", "data": "rows.zarr"}
KERNELS = {"name": "gram", "run": "pairwise_kernels", "data": "rows.zarr"}


def test_steps_give_what_the_calls_give_and_later_steps_use_it(tmp_path, rows, client):
    steps = [
        FIT,
        DISTANCES | {"Y": "$clusters.cluster_centers", "metric": "minkowski", "p": np.inf},
        KERNELS | {"data": "$far.matrix", "metric": "rbf", "gamma": 0.01},
        FIT | {"name": "last", "data": "$gram.matrix"},
    ]
    outcomes = execute(read_workflow(write_workflow(tmp_path, *steps), {}, None))
    model, far, gram, last = (outcome.result for outcome in outcomes)
    expected = distgpu.pairwise_distances(rows, model.cluster_centers_, "chebyshev")
    assert_array_equal(far, expected, strict=True)
    assert_array_equal(read_array(tmp_path / "out/far/matrix"), expected)
    assert_array_equal(gram, distgpu.pairwise_kernels(expected, metric="rbf", gamma=0.01))
    assert read_result(tmp_path / "out/far").parameters == {"metric": "minkowski", "p": np.inf}
    assert sorted(last.cluster_sizes_) == [100, 200, 300]
    assert re.search(r"far\n  matrix    600 by 3 float32\n.*\n.* any worker, ", summarize(outcomes))


def test_the_summary_without_a_cluster(tmp_path, rows):
    summary = summarize(execute(read_workflow(write_workflow(tmp_path, KERNELS), {}, None)))
    assert summary.startswith("gram\n  matrix    600 by 600 float32\n")
    assert "  device    this process, " in summary


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (DISTANCES | {"metric": "rbf"}, "metric must be one of"),
        (DISTANCES | {"metric": "minkowski", "p": 0}, "p must be a number above 0"),
        (DISTANCES | {"gamma": 1}, "unknown key 'gamma'"),
        (DISTANCES | {"out": "d.zarr"}, "out is not a key of a step"),
        (DISTANCES | {"data": None}, "data is missing"),
        (DISTANCES | {"Y": "narrow.zarr"}, "data has 4 columns and Y has 2"),
        (DISTANCES | {"Y": "$first.matrix"}, "data has 4 columns and Y has 600"),
        (DISTANCES | {"Y": "$first"}, r"Y: name one .*\$first\.matrix"),
        (KERNELS | {"gamma": -1}, "gamma must be a finite number"),
        (KERNELS | {"degree": "three"}, "degree must be a finite number"),
    ],
)
def test_a_bad_step_is_refused_before_the_first_runs(tmp_path, rows, step, message):
    write_array(tmp_path / "narrow.zarr", rows[:, :2])
    with pytest.raises(ValueError, match=f"step {step['name']}: {message}"):
        distgpu.run(write_workflow(tmp_path, DISTANCES | {"name": "first"}, step))
    assert not (tmp_path / "out").exists()


def test_an_output_may_not_overlap_y(tmp_path, rows):
    distgpu.run(write_workflow(tmp_path, DISTANCES | {"Y": None}))
    write_array(tmp_path / "wide.zarr", np.ones((5, 600), np.float32))
    step = DISTANCES | {"data": "wide.zarr", "Y": "out/far/matrix"}
    with pytest.raises(ValueError, match=r"would change .*, the Y of step far"):
        distgpu.run(write_workflow(tmp_path, step))


def test_the_plan_is_that_of_one_task(tmp_path, rows, client, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 512 * 600 * 4)
    shutil.rmtree(tmp_path / "rows.zarr/c")
    file = write_workflow(tmp_path, DISTANCES)
    text = describe_previews(preview_workflow(read_workflow(file, {}, None)))
    assert re.search("  device    any worker, .*\n  tasks     2 of up to 512 rows\n", text)
    assert "  results   1.37 MiB, of which a task holds 1.17 MiB beside its peak\n" in text
    assert contents(tmp_path) == ["rows.zarr", "workflow.yaml"]


def test_a_long_y_is_planned_and_computed_in_runs(tmp_path, rows, monkeypatch):
    monkeypatch.setattr("distgpu.distances.pairwise.RUN_ROWS", 256)
    file = write_workflow(tmp_path, DISTANCES, KERNELS | {"data": "$far.matrix"})
    text = describe_previews(preview_workflow(read_workflow(file, {}, None)))
    assert re.search(r"3 of up to 600 rows.*1\.37 MiB, of.*600 rows of 600 ", text, re.DOTALL)
    assert_array_equal(distgpu.run(file)["far"], distgpu.pairwise_distances(rows))


def test_the_planned_task_is_the_one_that_runs(tmp_path, rows, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 256 * 600 * 4)
    file = write_workflow(tmp_path, DISTANCES | {"metric": "correlation"})
    (preview,), run, alone = (
        preview_workflow(read_workflow(file, {}, None)),
        [],
        results.run_in_task,
    )
    monkeypatch.setattr(results, "run_in_task", lambda job, *a: run.append(job) or alone(job, *a))
    distgpu.run(file)
    assert sorted(job.rows.shape[0] for job in run) == [88, 256, 256]
    assert preview.plans["this process"][1].rows == 256
    assert Demand.of(run[0]).work == preview.job.work._replace(needs_results=True)


def test_a_y_that_can_never_fit_stops_the_first_step(tmp_path, rows):
    write_array(tmp_path / "wide.zarr", np.ones((600, 8192), np.float32))
    limited = dask.config.set({"distgpu.memory-limit": "16MiB", "distgpu.backend": "cpu"})
    with limited, pytest.raises(NoRoomError, match=r"step far: .*distgpu.memory-limit"):
        distgpu.run(write_workflow(tmp_path, FIT, DISTANCES | {"data": "wide.zarr"}))
    assert contents(tmp_path / "out") == []


def test_neighbours_are_saved_and_feed_the_next_step(tmp_path, rows):
    write_array(tmp_path / "few.zarr", rows[:9])
    first = DISTANCES | {"run": "knn", "queries": "few.zarr", "k": 4}
    file = write_workflow(tmp_path, first, KERNELS | {"Y": "$far.indices"})
    found = distgpu.run(file)
    for saved, expected in zip(found["far"], distgpu.knn(rows[:9], rows, 4), strict=True):
        assert_array_equal(saved, expected, strict=True)
    assert found["gram"].shape == (600, 9)
    figures = OPERATIONS["knn"].figures(found["far"])
    assert figures == {"distances": "9 by 4 float32", "indices": "9 by 4 int64"}
    with pytest.raises(ValueError, match=r"step far: k must be .* 600 rows of data, not 601"):
        distgpu.run(file, overrides={"far.k": 601})
