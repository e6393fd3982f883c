"""The steps that train a classifier, and apply it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.reading import read_workflow
from tests.svm.helpers import classes
from tests.workflow.helpers import FIT, ran, read_record, write_array, write_workflow

TRAIN = {"name": "model", "run": "svc", "data": "rows.zarr", "C": 2}
APPLY = {"model": "$model", "data": "rows.zarr"}


@pytest.mark.parametrize("names", [["cat", "<dog>", "hen"], [-1, -5, 10**12]])
def test_labels_of_any_kind_reach_the_table_and_the_report(tmp_path, names):
    X, y = classes(120, 3, np.float32)
    write_array(tmp_path / "rows.zarr", X)
    pq.write_table(pa.table({"kind": (y := np.array(names)[y])}), tmp_path / "kinds.parquet")
    labels, weights = {"path": "kinds.parquet", "column": "kind"}, {names[0]: 3}
    file = write_workflow(
        tmp_path,
        TRAIN | {"y": labels, "class_weight": weights},
        APPLY | {"name": "guess", "run": "predict", "parquet": "guess"},
        APPLY | {"name": "scores", "run": "decision_function"},
        FIT | {"data": "$scores.decisions"},
        TRAIN | {"name": "imitation", "y": "$clusters.labels"},
    )
    assert len(list(preview_workflow(read_workflow(file, {}, None)))) == 5
    assert (len(ran(file)), ran(file)) == (5, [])

    results, model = distgpu.run(file), distgpu.SVC(C=2, class_weight=weights).fit(X, y)
    assert_array_equal(results["scores"], model.decision_function(X))
    assert_array_equal(results["imitation"].classes_, [0, 1, 2])
    guesses = model.predict(X).tolist()
    assert pq.read_table(tmp_path / "guess")["labels"].to_pylist() == guesses
    sizes = read_record(tmp_path / "out")["steps"][1]["sizes"]
    assert sizes["sizes"] == list(map(guesses.count, sizes["labels"]))
    page = (tmp_path / "out" / "report.html").read_text()
    assert "120 rows in 3 classes" in page and "<dog>" not in page
