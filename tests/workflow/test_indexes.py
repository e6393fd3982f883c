"""The steps that build, extend, search and evaluate an index."""

import re
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.workflow.execute import execute
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.preview_text import describe_previews
from distgpu.workflow.reading import read_workflow
from distgpu.workflow.summary import summarize
from tests.oracles import assert_same_arrays
from tests.workflow.helpers import FIT, PREDICT, contents, read_array, write_array, write_workflow

INDEX = {"name": "index", "run": "ivf_pq", "data": "rows.zarr", "n_lists": 5, "pq_bits": 4}
GRAPH_INDEX = {"name": "index", "run": "graph_index", "data": "rows.zarr", "degree": 8}
ADD = {"name": "more", "run": "add", "model": "$index", "data": "rows.zarr", "ids": "ids.zarr"}
SEARCH = {"name": "found", "run": "search", "model": "$more", "data": "rows.zarr", "k": 700}
EVALUATE = {"name": "recall", "run": "evaluate", "model": "$index", "n_probes": [1, 5], "refine": 3}
FOLLOWERS = [
    FIT | {"data": "$found.distances"},
    {"name": "last", "run": "ivf_flat", "data": "$index.cluster_centers"},
]


@pytest.fixture(autouse=True)
def ids(tmp_path):
    write_array(tmp_path / "ids.zarr", ids := np.arange(600) + 1000)
    return ids


def test_steps_save_what_the_calls_give_and_a_second_run_adds_nothing_twice(tmp_path, rows, ids):
    faiss = pytest.importorskip("faiss")
    steps = INDEX, ADD | {"faiss": "out/more.faiss", "n_probes": 2}, SEARCH, EVALUATE, *FOLLOWERS
    for _ in range(2):
        outcomes = execute(read_workflow(write_workflow(tmp_path, *steps), {}, None), rerun=True)
    index = distgpu.IVFPQ(5, pq_bits=4).fit(rows)
    assert outcomes[0].result.n_rows_ == distgpu.load(tmp_path / "out/index").n_rows_ == 600
    assert outcomes[0].result.recall_ == index.evaluate()
    recalls = index.evaluate(n_probes=[1, 5], refine=3)
    assert outcomes[3].result == recalls
    assert_array_equal(read_array(tmp_path / "out/recall/recall"), list(recalls.values()))
    saved = [read_array(tmp_path / "out/found" / name) for name in ("distances", "ids")]
    assert_same_arrays(saved, index.add(rows, ids).search(rows, 700))
    served = faiss.read_index(str(tmp_path / "out/more.faiss"))
    assert (served.ntotal, served.nprobe) == (1200, 2)
    expected = ["clusters", "found", "index", "last", "more", "more.faiss", "recall"]
    assert contents(tmp_path / "out") == expected

    summary = summarize(outcomes)
    assert re.search(r"lists     5: smallest \d+, median \d+, largest \d+ \(1.\d times", summary)
    assert f"recall    {recalls[1]:.4f} with n_probes 1\n{'':12}{recalls[5]:.4f} with" in summary
    assert f"  faiss     {tmp_path}/out/more.faiss\n" in summary


def test_a_graph_index_is_planned_built_extended_searched_and_served(tmp_path, rows, ids):
    faiss = pytest.importorskip("faiss")
    write_array(tmp_path / "few.zarr", few := rows[::6] + 0.5)
    write_array(tmp_path / "ids.zarr", ids[:100])
    add = ADD | {"data": "few.zarr", "faiss": "more.faiss", "n_probes": 20}
    steps = GRAPH_INDEX, add, SEARCH | {"data": "few.zarr", "k": 3}, EVALUATE
    workflow = read_workflow(write_workflow(tmp_path, *steps), {}, None)
    text = describe_previews(preview_workflow(workflow))
    assert "index\n  data      600 rows" in text
    assert "more\n  memory    is planned when" in text

    built, grown, found, recalls = (outcome.result for outcome in execute(workflow))
    index = distgpu.GraphIndex(8).fit(rows)
    assert (built.recall_, recalls) == (index.evaluate(), index.evaluate(n_probes=[1, 5]))
    assert_same_arrays(
        [array.compute() for array in found], index.add(few, ids[:100]).search(few, 3)
    )
    served = faiss.read_index(str(tmp_path / "more.faiss"))
    assert served.ntotal == grown.n_rows_ == 700
    assert (served.search(few, 1)[1][:, 0] == ids[:100]).mean() > 0.95


def test_adding_to_an_index_whose_rows_are_gone_only_lacks_the_recall(tmp_path, rows):
    distgpu.IVFPQ(5, pq_bits=4).fit(rows).save(tmp_path / "saved")
    with pytest.warns(UserWarning, match="recall is not measured.*came from memory"):
        assert (
            distgpu.run(write_workflow(tmp_path, ADD | {"model": "saved"}))["more"].n_rows_ == 1200
        )


def test_the_plan_reads_no_rows(tmp_path, rows):
    for name in "rows", "ids":
        shutil.rmtree(tmp_path / f"{name}.zarr/c")
    file = write_workflow(tmp_path, INDEX, ADD, SEARCH, EVALUATE, *FOLLOWERS)
    text = describe_previews(preview_workflow(read_workflow(file, {}, None)))
    assert "index (2 of 2)\n  data      600 rows" in text
    assert "found\n  memory    is planned when" in text
    assert "clusters\n  data      600 rows of 700" in text


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (INDEX | {"name": "b", "n_lists": 601}, "n_lists=601 is more than the 600 rows"),
        (INDEX | {"name": "b", "pq_dims": 2}, "unknown key 'pq_dims'. Did you mean pq_dim?"),
        (INDEX | {"name": "b", "n_probes": 2}, "n_probes is for the file"),
        (INDEX | {"name": "b", "faiss": "b.faiss", "n_probes": 0}, "n_probes must be"),
        (INDEX | {"name": "b", "faiss": "."}, "faiss: .* is a folder"),
        (INDEX | {"name": "b", "faiss": "out/index/b.faiss"}, ".* overlaps .*out/index"),
        (INDEX | {"name": "b", "faiss": "rows.zarr/zarr.json"}, "writing .* would change"),
        (INDEX | {"name": "b", "ids": "$clusters.distances"}, "ids must be integers"),
        (INDEX | {"name": "b", "out": "there"}, "out is not a key"),
        (GRAPH_INDEX | {"name": "b", "degree": 2}, "degree must be"),
        (GRAPH_INDEX | {"name": "b", "n_lists": 2}, "unknown key 'n_lists'"),
        (ADD | {"model": "$clusters"}, "model: kmeans makes a model that has no add"),
        (PREDICT | {"model": "$index"}, "model: ivf_pq makes a model that has no predict"),
        (SEARCH | {"model": "$index"}, "k must be .* 600 rows in the index"),
        (SEARCH | {"queries": "rows.zarr"}, "data and queries are the same"),
        ({"name": "b", "run": "search", "modle": "$index", "k": 1}, "unknown key 'modle'"),
        (EVALUATE | {"n_probes": [1, "all"]}, "n_probes must be"),
    ],
)
def test_a_bad_step_is_refused_before_the_first_runs(tmp_path, rows, step, message):
    pytest.importorskip("faiss")
    with pytest.raises(ValueError, match=f"step {step['name']}: {message}"):
        distgpu.run(write_workflow(tmp_path, FIT, INDEX, step))
    assert not (tmp_path / "out").exists()
