import json
import uuid

import fsspec
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

import distgpu
from distgpu.runtime import progress
from tests.workflow.helpers import FIT, PREDICT, contents, read_array, write_array, write_workflow


def run_and_place(file, **options):
    """The results, and where each step ran."""
    events = []
    with progress.listening(events.append):
        results = distgpu.run(file, **options)
    return results, [event.devices for event in events if isinstance(event, progress.Placed)]


def test_steps_give_what_the_python_calls_give(tmp_path, rows):
    weights = np.linspace(1, 2, len(rows))
    write_array(tmp_path / "weights.zarr", weights)
    write_array(tmp_path / "init.zarr", rows[:3])
    fit = FIT | {"sample_weight": "weights.zarr", "init": "init.zarr", "metric": "cosine"}
    results, places = run_and_place(write_workflow(tmp_path, fit, PREDICT))

    expected = distgpu.KMeans(3, "cosine", init=rows[:3]).fit(rows, sample_weight=weights)
    assert list(results) == ["clusters", "again"]
    assert places[0].startswith("this process")
    for model in (results["clusters"], distgpu.load(tmp_path / "out/clusters")):
        assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
        assert model.inertia_ == expected.inertia_
    assert_array_equal(results["again"], expected.labels_)
    assert_array_equal(read_array(tmp_path / "out/again/labels"), expected.labels_)


def test_a_step_reads_an_earlier_steps_arrays(tmp_path, rows):
    fine = FIT | {"name": "fine", "n_clusters": 12, "init": "random"}
    coarse = FIT | {"data": "$fine.cluster_centers", "sample_weight": "$fine.cluster_sizes"}
    results = distgpu.run(write_workflow(tmp_path, fine, coarse, PREDICT))
    centres, sizes = results["fine"].cluster_centers_, results["fine"].cluster_sizes_
    expected = distgpu.KMeans(3).fit(centres, sample_weight=sizes)
    assert_array_equal(results["clusters"].cluster_centers_, expected.cluster_centers_)
    assert_array_equal(results["again"], expected.predict(rows))


def test_a_dict_starts_at_the_working_folder_and_takes_a_saved_model(tmp_path, rows, monkeypatch):
    model = distgpu.KMeans(3).fit(rows)
    model.save(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    distgpu.run({"output": "out", "steps": [PREDICT | {"model": "model"}]})
    assert_array_equal(read_array(tmp_path / "out/again/labels"), model.labels_)


def test_a_second_run_replaces_the_first(tmp_path, rows):
    file = write_workflow(tmp_path, FIT, PREDICT)
    distgpu.run(file)
    distgpu.run(file, overrides={"clusters.n_clusters": 2})
    assert set(read_array(tmp_path / "out/again/labels")) == {0, 1}
    assert contents(tmp_path / "out") == ["again", "clusters"]


def test_urls_are_read_and_written(tmp_path, rows):
    bucket = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(tmp_path / "rows.zarr"), f"{bucket}/rows", recursive=True)
    data = {"data": {"path": f"{bucket}/rows", "storage_options": {}}}
    results = distgpu.run(write_workflow(tmp_path, FIT | data, PREDICT, output=f"{bucket}/out"))
    assert_array_equal(results["again"], distgpu.load(f"{bucket}/out/clusters").labels_)


def test_a_failed_step_leaves_only_the_finished_ones(tmp_path, rows):
    write_array(tmp_path / "gaps.zarr", rows)
    (tmp_path / "gaps.zarr/c/2/0").unlink()
    file = write_workflow(tmp_path, FIT, PREDICT | {"data": "gaps.zarr"})
    with pytest.raises(ValueError, match=r"step again: .*c/2/0"):
        distgpu.run(file)
    assert {*contents(tmp_path / "out")} - {".checkpoints"} == {"clusters"}

    filled = distgpu.run(file, overrides={"again.data.missing_chunks": "fill"})
    rows[200:300] = 0
    assert_array_equal(filled["again"], filled["clusters"].predict(rows))


def test_the_current_client_is_used_and_left_open(tmp_path, rows, client):
    results, places = run_and_place(write_workflow(tmp_path, FIT))
    assert places[0].startswith("3 workers")
    assert_array_equal(results["clusters"].labels_, distgpu.KMeans(3).fit(rows).labels_)
    assert client.submit(abs, -1).result() == 1


@pytest.mark.parametrize("key", ["address", "scheduler_file"])
def test_a_named_scheduler_is_used_and_left_running(tmp_path, rows, scheduler_address, key):
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": scheduler_address}))
    value = scheduler_address if key == "address" else "scheduler.json"
    results, places = run_and_place(write_workflow(tmp_path, FIT, PREDICT, cluster={key: value}))
    assert all("worker" in place for place in places)
    assert_array_equal(results["again"], results["clusters"].labels_)
    with Client(scheduler_address) as client:
        assert client.submit(abs, -1).result() == 1
