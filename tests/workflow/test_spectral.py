"""The steps that take rows or a graph of them."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.reading import read_workflow
from tests.workflow.helpers import FIT, PREDICT, ran, read_record, write_array, write_workflow

KEPT = {"path": "rows.zarr", "rows": "even.zarr"}
GRAPH = {"name": "graph", "run": "knn_graph", "data": KEPT, "k": 9}
CLUSTERS = {"name": "groups", "run": "spectral_clustering", "data": "$graph", "n_clusters": 3}
MAP = {"name": "map", "run": "spectral_embedding", "data": "$graph", "n_neighbors": 10}


@pytest.fixture
def rows(tmp_path):
    write_array(tmp_path / "rows.zarr", rows := np.random.default_rng(0).random((200, 3), "f4"))
    write_array(tmp_path / "even.zarr", np.arange(200) % 2 == 0)
    return rows[::2]


def test_rows_an_earlier_graph_and_a_saved_one_give_what_the_calls_give(tmp_path, rows):
    distgpu.knn_graph(rows, 9).save(tmp_path / "saved")
    steps = [
        GRAPH,
        CLUSTERS,
        MAP | {"parquet": "map"},
        MAP | {"name": "direct", "data": KEPT},
        MAP | {"name": "stored", "data": {"path": "saved"}, "parquet": "stored"},
        FIT | {"data": "$stored.embedding"},
    ]
    file = write_workflow(tmp_path, *steps)
    planned = [preview.name for preview in preview_workflow(read_workflow(file, {}, None))]
    assert planned[2:5] == ["map", "direct (1 of 2)", "direct (2 of 2)"]
    assert (len(ran(file)), ran(file)) == (6, [])

    results, expected = distgpu.run(file), distgpu.SpectralEmbedding(n_neighbors=10).fit(rows)
    assert_array_equal(results["groups"].labels_, distgpu.SpectralClustering(3).fit(rows).labels_)
    for name in "map", "direct", "stored":
        assert_array_equal(results[name].embedding_, expected.embedding_)
    for name, numbers in ("map", range(0, 200, 2)), ("stored", range(100)):
        columns = {"row": list(numbers), "embedding": expected.embedding_.tolist()}
        assert pq.read_table(tmp_path / name).to_pydict() == columns

    _, groups, layout, *_ = read_record(tmp_path / "out")["steps"]
    assert (groups["sizes"]["rows"], layout["quality"]["converged"]) == (100, True)
    (curve,) = layout["convergence"]
    assert curve["values"][-1] == expected.residuals_.max()
    page = (tmp_path / "out/report.html").read_text()
    assert [page.count(f"labels of step {name}.") for name in ("groups", "clusters")] == [2, 1]
    distgpu.knn_graph(rows, 12).save(tmp_path / "saved")
    assert ran(file) == ["stored", "clusters"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (MAP | {"n_neighbors": 11}, "n_neighbors=11 needs a graph with k=10"),
        (MAP | {"affinity": "rbf"}, "X is a graph, which cannot serve"),
        (MAP | {"data": "$groups"}, "data: name one of that step's arrays"),
        (MAP | {"data": "$grahp"}, "data: unknown earlier step 'grahp'. Did you mean graph"),
        (MAP | {"data": {"path": "$graph", "rows": "even.zarr"}}, "data: name one of"),
        (CLUSTERS | {"name": "b", "n_clusters": 201}, "n_clusters=201 needs at least"),
        (PREDICT | {"model": "$groups"}, "model: .* is not a model"),
    ],
)
def test_a_bad_step_is_refused_before_the_first_runs(tmp_path, rows, step, message):
    with pytest.raises(ValueError, match=f"step {step['name']}: {message}"):
        distgpu.run(write_workflow(tmp_path, GRAPH, CLUSTERS, step))
    assert not (tmp_path / "out").exists()
