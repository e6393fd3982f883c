"""The steps that lay rows out, and that place new ones."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from tests.oracles import gaussian
from tests.workflow.helpers import FIT, ran, read_array, write_array, write_workflow

ROWS, NEW, LABELS = gaussian(80, 3), gaussian(10, 3, seed=1), np.arange(80) % 2
MAP = {"name": "map", "run": "umap", "data": "rows.zarr", "n_epochs": 12, "init": "spectral"}
PLACE = {"name": "placed", "run": "transform", "model": "$map", "data": "new.zarr"}


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    for name, array in ("rows", ROWS), ("new", NEW), ("labels", LABELS):
        write_array(tmp_path / f"{name}.zarr", array)


def test_the_steps_give_what_the_calls_give(tmp_path):
    distances = PLACE | {"name": "distances", "model": "$clusters"}
    file = write_workflow(tmp_path, MAP | {"y": "labels.zarr"}, PLACE, FIT, distances)
    assert (len(ran(file)), ran(file)) == (4, [])
    expected, out = distgpu.UMAP(n_epochs=12).fit(ROWS, LABELS), tmp_path / "out"
    assert_array_equal(read_array(out / "map/embedding"), expected.embedding_)
    assert_array_equal(read_array(out / "placed/embedding"), expected.transform(NEW))
    to_centres = distgpu.load(out / "clusters").transform(NEW)
    assert_array_equal(read_array(out / "distances/embedding"), to_centres)


def test_a_layout_of_a_graph_is_known_beforehand_to_place_no_rows(tmp_path):
    graph = {"name": "graph", "run": "knn_graph", "data": "rows.zarr", "k": 14}
    with pytest.raises(ValueError, match=r"step placed: .* neither may be a graph"):
        distgpu.run(write_workflow(tmp_path, graph, MAP | {"data": "$graph"}, PLACE))
    assert not (tmp_path / "out").exists()
