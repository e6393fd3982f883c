"""A second run skips what is unchanged, and never gives a stale result."""

import os
import shutil
import uuid

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from distgpu.formats import stamps
from distgpu.formats.location import Location
from distgpu.formats.stamps import stamp
from distgpu.runtime.local_cluster import ClusterChoice
from distgpu.workflow import execute, receipts
from distgpu.workflow.preview import preview_workflow
from distgpu.workflow.preview_text import describe_previews
from distgpu.workflow.reading import read_workflow
from tests.workflow.helpers import FIT, PREDICT, ran, read_array, write_array, write_workflow

NEW = PREDICT | {"data": "new.zarr"}
COARSE = FIT | {"name": "coarse", "data": "$clusters.cluster_centers", "n_clusters": 2}
ALL = ["clusters", "again", "coarse"]


@pytest.fixture
def file(tmp_path, rows):
    """A workflow that has run."""
    write_array(tmp_path / "new.zarr", rows[::2])
    file = write_workflow(tmp_path, FIT, NEW, COARSE)
    assert ran(file) == ALL
    return file


def test_only_the_steps_that_a_change_reaches_run_again(file, tmp_path, rows):
    assert ran(file) == []
    assert ran(file, overrides={"clusters.max_iter": 100}) == [], "the default, spelt out"
    assert ran(file, overrides={"coarse.n_clusters": 1}) == ["coarse"]
    assert ran(file) == ["coarse"]
    write_array(tmp_path / "new.zarr", rows[::-2])
    assert ran(file) == ["again"]
    assert ran(file, overrides={"clusters.n_clusters": 2}) == ALL
    expected = distgpu.KMeans(2).fit(rows).predict(rows[::-2])
    assert_array_equal(read_array(tmp_path / "out/again/labels"), expected)
    assert ran(file, overrides={"clusters.n_clusters": 2}, rerun=True) == ALL


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(file, tmp_path):
    chunk = tmp_path / "rows.zarr/c/0/0"
    before = chunk.stat()
    chunk.write_bytes(chunk.read_bytes())
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ran(file) == ALL


def test_a_result_that_is_gone_damaged_or_anothers_is_made_again(file, tmp_path, rows):
    (tmp_path / "out/again/labels/c.0").unlink()
    shutil.rmtree(tmp_path / "out/coarse")
    assert ran(file) == ["again", "coarse"]
    (tmp_path / "out/.finished/again.json").write_text('{"seal": ')
    assert ran(file) == ["again"]
    distgpu.KMeans(3, random_state=1).fit(rows).save(tmp_path / "out/clusters")
    assert ran(file) == ALL


def test_another_version_and_no_seed_both_run_again(file, monkeypatch):
    for _ in range(2):
        assert ran(file, overrides={"coarse.random_state": None}) == ["coarse"]
    monkeypatch.setattr(receipts, "versions", lambda: {"distgpu": "9.0"})
    assert ran(file) == ALL


def test_a_change_while_a_step_runs_is_seen_next_time(tmp_path, rows, monkeypatch):
    def meddle(*_):
        monkeypatch.undo()
        change()

    file = write_workflow(tmp_path, FIT)
    for change in (  # noqa: B007
        lambda: write_array(tmp_path / "rows.zarr", -rows),
        lambda: distgpu.KMeans(2).fit(rows).save(tmp_path / "out/clusters"),
    ):
        monkeypatch.setattr(execute, "sizes_of", meddle)
        distgpu.run(file, rerun=True)
        assert ran(file) == ["clusters"]


def test_a_saved_model_that_is_replaced_is_applied_again(tmp_path, rows):
    file = write_workflow(tmp_path, PREDICT | {"model": "model"})
    for count in 2, 3:
        distgpu.KMeans(count).fit(rows).save(tmp_path / "model")
        assert (ran(file), ran(file)) == (["again"], [])
        assert read_array(tmp_path / "out/again/labels").max() == count - 1


def test_skipped_steps_return_their_results_and_need_no_cluster(tmp_path, rows, monkeypatch):
    pytest.importorskip("faiss")
    # The index cannot open these rows by itself, since it is not told their options.
    (tmp_path / "rows.zarr/c/1/0").unlink()
    data = {"data": {"path": "rows.zarr", "missing_chunks": "fill"}}
    index = {"run": "ivf_pq", "n_lists": 2, "pq_bits": 4, "faiss": "index.faiss"}
    steps = {
        "graph": {"run": "knn_graph", "k": 2},
        "near": {"run": "knn", "k": 2, "queries": "$graph.distances", "data": "$graph.distances"},
        "index": index,
        "found": {"run": "search", "model": "$index", "k": 2, "refine": 2},
        "recall": {"run": "evaluate", "model": "$index", "n_probes": 1},
    }
    file = write_workflow(tmp_path, *({"name": name} | data | own for name, own in steps.items()))
    first = distgpu.run(file)
    text = describe_previews(preview_workflow(read_workflow(file, {}, None)))
    assert text.count("so a run skips it") == len(text.split("\n\n"))
    monkeypatch.setattr(ClusterChoice, "connect", lambda self: pytest.fail("a cluster started"))
    second = distgpu.run(file, overrides={"cluster": {}})
    assert_array_equal(second["graph"].indices, first["graph"].indices)
    assert_array_equal(second["near"], first["near"])
    assert_array_equal(second["found"], first["found"])
    assert (second["recall"], second["index"].recall_) == (first["recall"], first["index"].recall_)

    assert ran(file, overrides={"found.k": 3}) == ["found"]
    (tmp_path / "index.faiss").unlink()
    assert ran(file) == ["index", "found", "recall"]
    assert (tmp_path / "index.faiss").exists()


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("pattern", ["", "/*.npy", "/**/*.npy"])
def test_a_stamp_follows_each_file_that_is_added_changed_or_removed(tmp_path, is_local, pattern):
    folder = str(tmp_path) if is_local else f"memory://{uuid.uuid4().hex}"
    (fs, root), place = fsspec.url_to_fs(folder), Location.of(folder + pattern)
    assert stamp(place) is None
    seen = []
    for name, content in ("a", b"1"), ("b", b"1"), ("a", b"2"), ("b", None):
        path = f"{root}/{name}.npy"
        fs.pipe_file(path, content) if content else fs.rm_file(path)
        seen.append(stamp(place))
        assert stamp(place) == seen[-1]
    assert len({*seen, None}) == 5


def test_a_stamp_follows_links_and_ends(tmp_path):
    write_array(tmp_path / "elsewhere", np.ones(3))
    (folder := tmp_path / "data").mkdir()
    for name, target in {"part": "elsewhere", "loop": "data", "again": "data"}.items():
        (folder / name).symlink_to(tmp_path / target)
    before = stamp(Location.of(folder))
    write_array(tmp_path / "elsewhere", np.ones(3))
    assert stamp(Location.of(folder)) not in (before, None)


def test_a_store_that_cannot_tell_is_always_read_again(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(stamps, "MARKS", ["ETag"])
    url = f"memory://{uuid.uuid4().hex}"
    write_array(url, rows)
    file = write_workflow(tmp_path, FIT | {"data": url})
    assert ran(file) == ran(file) == ["clusters"]
