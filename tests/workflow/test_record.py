"""`run.json`."""

import json
import uuid
from importlib.metadata import version

import fsspec
import numpy as np
import pytest

import distgpu
from distgpu.runtime.progress import Advanced
from distgpu.workflow.record import StepRecord
from tests.workflow.helpers import FIT, PREDICT, read_record, write_array, write_workflow

FAR = {"name": "far", "run": "pairwise_distances", "data": "$clusters.cluster_centers"}


def test_it_has_the_parameters_versions_devices_times_and_quality(tmp_path, rows, client):
    far = FAR | {"metric": "minkowski", "p": np.inf}
    file = write_workflow(tmp_path, FIT | {"init": "random", "n_clusters": 5}, PREDICT, far)
    model, record = distgpu.run(file)["clusters"], read_record(tmp_path / "out")
    fit, predict, far = record["steps"]
    assert (record["status"], record["workflow"]) == ("finished", str(file))
    assert record["versions"]["numpy"] == version("numpy")
    assert [own["dask"] for own in record["worker_versions"]] == [version("dask")]
    assert 0 < sum(step["seconds"] for step in record["steps"]) <= record["seconds"]

    expected = model.get_params() | {"data": str(tmp_path / "rows.zarr"), "sample_weight": None}
    assert fit["parameters"] | {"checkpoint": None} == expected
    assert (predict["parameters"]["model"], far["parameters"]["p"]) == ("$clusters", "Infinity")
    assert fit["devices"][0].startswith("3 workers")
    assert fit["quality"] == {"inertia": model.inertia_, "n_iter": model.n_iter_}
    assert fit["sizes"] == predict["sizes"]
    assert fit["sizes"]["sizes"] == sorted(np.bincount(model.labels_.compute()), reverse=True)

    (curve,) = fit["convergence"]
    assert curve["rounds"] == list(range(1, model.n_iter_ + 1))
    before, after = (distgpu.KMeans(5, init="random", max_iter=n).fit(rows) for n in (1, 2))
    shift = np.linalg.norm(after.cluster_centers_ - before.cluster_centers_)
    assert curve["values"][1] == pytest.approx(shift, rel=1e-5)


def test_a_failed_run_has_one_too_and_no_file_has_a_credential(tmp_path, rows, monkeypatch):
    def fail(self, X):
        raise RuntimeError("memory://me:hunter2@host/x?token=hunter2 refused the key swordfish")

    root, options = f"me:hunter2@{uuid.uuid4().hex}", {"client_kwargs": {"secret": "swordfish"}}
    write_array(f"memory://{root}/rows", rows)
    data, output = (
        {"path": f"memory://{root}/{name}", "storage_options": options} for name in ("rows", "out")
    )
    steps = FIT | {"data": data}, PREDICT | {"data": data}, FAR
    monkeypatch.setattr(distgpu.KMeans, "predict", fail)
    with pytest.raises(RuntimeError):
        distgpu.run(write_workflow(tmp_path, *steps, output=output))

    files = fsspec.filesystem("memory").cat(f"/{root}/out", recursive=True, on_error="omit")
    assert {f"/{root}/out/{name}" for name in ("report.html", ".finished/clusters.json")} < {*files}
    assert not [name for name, text in files.items() if b"hunter2" in text or b"swordfish" in text]
    record = json.loads(files[f"/{root}/out/run.json"])
    assert [step["status"] for step in record["steps"]] == ["finished", "failed", "not run"]
    assert (record["status"], record["error"]) == ("failed", "memory://host/x refused the key ***")


def test_a_users_own_files_of_those_names_are_left_alone(tmp_path, rows):
    (tmp_path / "report.html").write_text("<p>My thesis")
    with pytest.warns(UserWarning, match=r"report\.html: it holds something that distgpu did not"):
        distgpu.run(write_workflow(tmp_path, FIT, output="."))
    assert (tmp_path / "report.html").read_text() == "<p>My thesis"
    assert read_record(tmp_path)["status"] == "finished"


def test_rounds_that_are_done_again_count_once():
    record = StepRecord("clusters", "kmeans", {}, "out")
    for done, value in (1, 9), (2, 8), (3, 7), (2, 8), (3, 6):
        record.note(Advanced("rounds", done, 10, ("shift", value)))
    assert [(c["rounds"], c["values"]) for c in record.convergence] == [([1, 2, 3], [9, 8, 6])]
