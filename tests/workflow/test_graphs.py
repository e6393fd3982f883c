"""The steps `knn_graph` and `find_duplicates`."""

import shutil

import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.workflow.execute import execute
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.preview_text import describe_previews
from distgpu.workflow.reading import read_workflow
from distgpu.workflow.summary import summarize
from tests.workflow.helpers import FIT, PREDICT, contents, read_array, write_workflow

GRAPH = {"name": "graph", "run": "knn_graph", "data": "rows.zarr", "k": 5}
DEDUP = {"name": "dedup", "run": "find_duplicates", "data": "rows.zarr", "threshold": 0.9999}
FOLLOWERS = [
    FIT | {"data": "$graph.distances", "sample_weight": "$dedup.keep"},
    GRAPH | {"name": "last", "data": "$graph.indices", "metric": "hamming"},
]


def test_steps_save_what_the_calls_give_and_later_steps_use_it(tmp_path, rows):
    file = write_workflow(tmp_path, GRAPH, DEDUP, *FOLLOWERS)
    outcomes = execute(read_workflow(file, {}, None))
    graph, found = distgpu.knn_graph(rows, 5), distgpu.find_duplicates(rows, 0.9999)
    assert_array_equal(outcomes[0].result.indices, graph.indices)
    assert_array_equal(distgpu.load(tmp_path / "out/graph").distances, graph.distances)
    assert_array_equal(read_array(tmp_path / "out/dedup/keep"), found.keep, strict=True)
    model = distgpu.KMeans(3).fit(graph.distances, sample_weight=found.keep)
    assert outcomes[2].result.inertia_ == model.inertia_
    assert contents(tmp_path / "out") == ["clusters", "dedup", "graph", "last"]

    summary, kept = summarize(outcomes), found.keep.sum()
    assert "  rows      600, with k=5 by euclidean\n  recall    1.0000 (exact)\n" in summary
    assert f"600, with {kept} to keep and {600 - kept} to drop\n  recall    1.0000 (" in summary


def test_the_plan_reads_no_rows(tmp_path, rows):
    shutil.rmtree(tmp_path / "rows.zarr/c")
    file = write_workflow(tmp_path, GRAPH, DEDUP, *FOLLOWERS)
    text = describe_previews(preview_workflow(read_workflow(file, {}, None)))
    assert "last\n  data      600 rows of 5 int64" in text
    assert text.count("  needs     a distgpu.memory-limit of at least") == 4
    assert contents(tmp_path) == ["rows.zarr", "workflow.yaml"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (GRAPH | {"k": 600}, "k must be .* 599 other rows among the 600"),
        (GRAPH | {"k": None}, "k is missing"),
        (GRAPH | {"method": "fast"}, "method must be one of"),
        (GRAPH | {"recal": 0.9}, "unknown key 'recal'. Did you mean recall?"),
        (GRAPH | {"out": "graph.zarr"}, "out is not a key of a step"),
        (GRAPH | {"data": "$first.keep"}, r"data: \$first.keep has 1 dimension"),
        (DEDUP | {"threshold": 95}, "threshold must be a number above 0 and at most 1"),
        (DEDUP | {"checkpoint": "kept"}, "checkpoint is not a key of a step"),
        (PREDICT | {"model": "$first"}, "model: .* is not a model"),
        (PREDICT | {"model": "saved"}, "model: .* is not a model, but the result of knn_graph"),
    ],
)
def test_a_bad_step_is_refused_before_the_first_runs(tmp_path, rows, step, message):
    distgpu.knn_graph(rows[:9], 1).save(tmp_path / "saved")
    with pytest.raises(ValueError, match=f"step {step['name']}: {message}"):
        distgpu.run(write_workflow(tmp_path, DEDUP | {"name": "first"}, step))
    assert not (tmp_path / "out").exists()
