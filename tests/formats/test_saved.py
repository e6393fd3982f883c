import itertools
import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from distgpu.formats.saved import check_target, read_result, write_result
from tests.formats.helpers import delete, files, overwrite, read, rows


@pytest.fixture
def path(folder):
    return f"{folder}/runs/clusters"


def save(path, version, names=("labels",)):
    with write_result(path, "kmeans", {}, {"version": version}) as writer:
        for name in names:
            writer.put(name, np.full(5, version))


def saved_version(path):
    result = read_result(path)
    for name in result.names:
        assert_array_equal(result.array(name), np.full(5, result.values["version"]))
    return result.values["version"]


def test_round_trip(path):
    arrays = {
        "centers": rows((3, 4)),
        "codebooks": rows((2, 3, 4), ">f8"),
        "keep": np.array([False, False]),
        "nothing": np.empty((0, 4)),
    }
    with write_result(path, "kmeans", {"k": np.int64(3)}, {"inertia": np.inf}) as writer:
        for name, array in arrays.items():
            writer.put(name, array)
    result = read_result(path)
    assert (result.kind, result.parameters) == ("kmeans", {"k": 3})
    assert (result.values, result.names) == ({"inertia": np.inf}, tuple(arrays))
    group = zarr.open_group(path, mode="r")
    assert set(group.array_keys()) == set(arrays)
    for name, array in arrays.items():
        assert_array_equal(result.array(name), array)
        assert_array_equal(group[name][...], array)
    json.loads(files(path)["zarr.json"], parse_constant=pytest.fail)
    with pytest.raises(ValueError, match=r"no array 'labels'.*centers"):
        result.source("labels")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["inf", "NaN", "é"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(JSON_VALUES)
def test_json_values_come_back_exactly(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("result")
    with write_result(path, "kmeans", {"p": value}, {"v": value}):
        pass
    result = read_result(path)
    assert repr(result.parameters["p"]) == repr(result.values["v"]) == repr(value)


def test_workers_fill_raw_chunks_even_with_zeros(path):
    with write_result(path, "kmeans", {}, {}) as writer:
        labels = pickle.loads(pickle.dumps(writer.create("labels", (400_000, 3), "int32")))
        labels[:] = 0
    assert labels.chunks == (2**18, 3)
    assert len(files(path)["labels/c.1.0"]) == 2**18 * 12
    assert not read(pickle.loads(pickle.dumps(read_result(path).source("labels")))).any()


def test_an_unfilled_array_is_not_saved(folder, path):
    with (
        pytest.raises(ValueError, match=r"labels/c\.0 was not written"),
        write_result(path, "kmeans", {}, {}) as writer,
    ):
        writer.create("labels", (5,), "int32")
    assert files(folder) == {}


@pytest.mark.parametrize(
    ("name", "array", "values"),
    [
        ("../labels", np.ones(2), {}),
        ("labels", np.array(["a"]), {}),
        ("labels", np.array(1), {}),
        ("labels", np.ones(2), {"set": {1}}),
    ],
)
def test_what_cannot_be_saved_leaves_nothing(tmp_path, name, array, values):
    with pytest.raises(ValueError), write_result(tmp_path / "a/b", "kmeans", {}, values) as writer:
        writer.put(name, array)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_body_keeps_the_earlier_result(folder, path):
    save(path, 1)
    before = files(folder)
    with pytest.raises(KeyboardInterrupt), write_result(path, "kmeans", {}, {}) as writer:
        writer.put("labels", np.zeros(5))
        assert saved_version(path) == 1
        raise KeyboardInterrupt
    assert files(folder) == before


KILLED_WRITER = """
import os, signal, sys
import numpy as np
from distgpu.formats.saved import write_result

for renames in range(3):
    if os.fork() == 0:
        moments = iter(range(3))
        sys.addaudithook(
            lambda event, args: event == "os.rename" and os.path.isdir(args[0])
            and next(moments) == renames and os.kill(os.getpid(), signal.SIGKILL)
        )
        with write_result(f"{sys.argv[1]}/{renames}", "kmeans", {}, {"version": 2}) as writer:
            writer.put("labels", np.full(5, 2))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_writer_killed_before_any_rename_leaves_a_whole_result(tmp_path):
    paths = [tmp_path / str(renames) for renames in range(3)]
    for path in paths:
        save(path, 1)
    exits = subprocess.check_output([sys.executable, "-c", KILLED_WRITER, tmp_path])
    assert [int(code) for code in exits.split()] == [-signal.SIGKILL] * 3
    assert [saved_version(path) for path in paths] == [1, 1, 2]
    for path in paths:
        save(path, 3)
        assert saved_version(path) == 3


@pytest.mark.parametrize("folder", ["url"], indirect=True)
@pytest.mark.parametrize("has_earlier", [True, False])
def test_an_object_store_lost_at_any_write_holds_a_whole_result(path, monkeypatch, has_earlier):
    def failing_after(count, writes, method):
        def write(*args, **kwargs):
            if next(writes) >= count:
                raise ConnectionError
            return method(*args, **kwargs)

        return write

    for count in itertools.count():
        target, writes = f"{path}{count}", itertools.count()
        if has_earlier:
            save(target, 1, ["labels", "old"])
        with monkeypatch.context() as patch:
            for name in ["pipe_file", "cp_file", "rm_file"]:
                method = failing_after(count, writes, getattr(MemoryFileSystem, name))
                patch.setattr(MemoryFileSystem, name, method)
            try:
                save(target, 2)
                break
            except OSError:
                pass
        if has_earlier or "zarr.json" in files(target):
            assert saved_version(target) in (1, 2)
        save(target, 3)
        assert saved_version(target) == 3
        assert not any(name.startswith("old") for name in files(target))
    assert count > 5


def test_replacing_leaves_only_the_new_result(folder, path):
    save(path, 1, ["labels", "old"])
    save(path, 2)
    assert saved_version(path) == 2
    expected = ["zarr.json", "labels/zarr.json", "labels/c.0"]
    assert set(files(folder)) == {f"runs/clusters/{name}" for name in expected}


def test_a_result_can_be_saved_over_its_own_source(path):
    save(path, 1)
    earlier = read_result(path)
    labels = earlier.source("labels")
    with write_result(path, "kmeans", {}, {"version": 2}) as writer:
        writer.create("labels", labels.shape, labels.dtype)[:] = read(labels) + 1
    assert saved_version(path) == 2
    with pytest.raises(ValueError, match="replaced"):
        read(labels)
    with pytest.raises(ValueError, match="replaced"):
        earlier.array("labels")


@pytest.mark.parametrize("name", ["notes.txt", "labels/notes.txt", "mine/zarr.json"])
@pytest.mark.parametrize("has_earlier", [True, False])
def test_other_files_are_never_overwritten(folder, path, name, has_earlier):
    if has_earlier:
        save(path, 1)
    with pytest.raises(ValueError, match="did not write"), write_result(path, "kmeans", {}, {}):
        overwrite(f"{path}/{name}", b"mine")
        before = files(folder)
    with pytest.raises(ValueError, match="did not write"):
        check_target(path)
    assert files(folder) == before


def test_a_file_or_another_zarr_group_is_not_a_result(folder):
    overwrite(f"{folder}/file", b"mine")
    zarr.create_group(f"{folder}/group")
    for name in ["file", "group"]:
        with pytest.raises(ValueError, match="another path"):
            check_target(f"{folder}/{name}")
        with pytest.raises(ValueError, match="not a saved distgpu result"):
            read_result(f"{folder}/{name}")
    with pytest.raises(FileNotFoundError, match="absent"):
        read_result(f"{folder}/absent")


def test_a_path_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="not a writable folder"):
        check_target(tmp_path / "file/result")


def test_a_link_keeps_pointing_at_its_result(tmp_path):
    save(tmp_path / "real", 1)
    (tmp_path / "link").symlink_to("real")
    save(tmp_path / "link", 2)
    assert (tmp_path / "link").readlink() == Path("real")
    assert saved_version(tmp_path / "real") == 2


def test_a_newer_format_is_neither_read_nor_replaced(path):
    save(path, 1)
    metadata = files(path)["zarr.json"].replace(b'"format_version": 1', b'"format_version": 2')
    overwrite(f"{path}/zarr.json", metadata)
    for call in [read_result, check_target]:
        with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
            call(path)


@pytest.mark.parametrize("name", ["zarr.json", "labels/zarr.json", "labels/c.0"])
@pytest.mark.parametrize("damage", [delete, lambda url: overwrite(url, b"{")])
def test_damage_is_reported(path, name, damage):
    save(path, 1)
    damage(f"{path}/{name}")
    with pytest.raises(ValueError, match="runs/clusters"):
        saved_version(path)
