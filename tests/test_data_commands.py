import logging
import signal
import warnings

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import distgpu
from distgpu.cli import app
from tests.formats import writers
from tests.formats.conftest import folder  # noqa: F401

X = np.random.default_rng(0).standard_normal((300, 4))
NAMES = np.array([f"döc {row}" for row in range(300)], object)


@pytest.fixture
def command(monkeypatch):
    """Runs it in this process, whose settings it would change."""
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(logging, "disable", lambda: None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    monkeypatch.setenv("PYTHONWARNINGS", "")
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("ids", [NAMES, np.arange(300) * 7], ids=["strings", "integers"])
def test_convert_carries_the_ids(command, tmp_path, folder, ids):  # noqa: F811
    writers.parquet(tmp_path / "part_10.parquet", X[100:], ids[100:])
    writers.parquet(tmp_path / "part_9.parquet", X[:100], ids[:100])
    sources, target = sorted(tmp_path.iterdir()), f"{folder}/x.zarr"  # in a shell's order
    result = command("convert", *sources, target, "--id-column", "id", "--dtype", "float32")
    assert "300 x 4 float32" in result.output
    rows = distgpu.open(target)
    assert_array_equal(rows, X.astype(np.float32), strict=True)
    assert_array_equal(rows.ids, ids, strict=True)
    assert_array_equal(zarr.open_group(target, mode="r")["ids"][:], ids)


def test_without_ids_convert_writes_a_plain_array(command, tmp_path, client):
    source, target = writers.write(tmp_path, "wide.csv", X), tmp_path / "x.zarr"
    options = "--column", "x3", "--column", "x1", "--scheduler", client.scheduler.address
    assert command("convert", source, target, *options).exit_code == 0
    assert_array_equal(zarr.open_array(target, mode="r")[:], X[:, [3, 1]])


def test_a_convert_that_fails_changes_nothing(command, tmp_path):
    (tmp_path / "bad.csv").write_text("a,b\n1.5,2.5\n3.5,x\n")
    zarr.create_array(tmp_path / "mine.zarr", data=X)
    for target, cause in {
        "new.zarr": "line 3",
        "mine.zarr": "did not write",
        "b.csv": ".zarr",
    }.items():
        result = command("convert", tmp_path / "bad.csv", tmp_path / target)
        assert (result.exit_code, result.output.count("\n")) == (1, 1)
        assert cause in result.output
    assert {path.name for path in tmp_path.iterdir()} == {"bad.csv", "mine.zarr"}
    assert_array_equal(distgpu.open(tmp_path / "mine.zarr"), X)


def test_convert_replaces_no_source(command, tmp_path):
    np.save(source := tmp_path / "x.npy", X)
    last = tmp_path / "part_2.zarr"
    assert command("convert", source, last).exit_code == 0
    for source in last, tmp_path / "*.zarr", tmp_path / "part_1.zarr":
        result = command("convert", source, last, "--dtype", "float16")
        assert result.exit_code == 1 and "the sources" in result.output
    assert_array_equal(distgpu.open(last), X)


def test_info_describes_rows_and_results(command, tmp_path):
    for number in range(2):
        writers.parquet(tmp_path / f"{number}.parquet", X, NAMES)
    lines = command("info", tmp_path, "--id-column", "id").output.splitlines()
    assert [" ".join(line.split()) for line in lines[1:5]] == [
        "rows 600 x 4 float64, 19.2 kB",
        "format parquet, 2 files",
        "column 'vector'",
        "ids id: 600 strings",
    ]
    distgpu.KMeans(3, max_iter=1).fit(X.astype(np.float32)).save(tmp_path / "model")
    text = command("info", tmp_path / "model").output
    for fact in "kmeans", "cluster_centers: 3 x 4 float32", "n_clusters: 3", "inertia: ":
        assert fact in text
    assert "300 int32" in command("info", tmp_path / "model/labels").output
    assert "does not exist" in command("info", tmp_path / "absent").output
