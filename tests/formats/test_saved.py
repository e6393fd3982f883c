import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from distgpu.formats.saved import (
    check_target,
    read_result,
    remove_result,
    remove_results,
    write_result,
)
from tests.formats.helpers import (
    assert_holds_only,
    delete,
    files,
    overwrite,
    read,
    rows,
    save,
    save_version_1,
    saved_version,
)


@pytest.fixture
def path(folder):
    return f"{folder}/runs/clusters"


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
        assert_holds_only(target, target, 3)
    assert count > 5


def test_replacing_leaves_only_the_new_result(folder, path):
    save(path, 1, ["labels", "old"])
    save(path, 2)
    assert_holds_only(folder, path, 2)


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
    before = files(folder) | {f"runs/clusters/{name}": b"mine"}
    with pytest.raises(ValueError, match="did not write"), write_result(path, "kmeans", {}, {}):
        overwrite(f"{path}/{name}", b"mine")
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
    for copy in files(path):
        if copy.endswith(name):
            damage(f"{path}/{copy}")
    with pytest.raises(ValueError, match="runs/clusters"):
        saved_version(path)


def test_a_version_1_result_is_read_and_replaced(folder, path):
    save_version_1(path)
    assert saved_version(path) == 1
    assert (read_result(path).parameters, read_result(path).names) == ({"k": 3}, ("labels", "old"))
    save(path, 2)
    assert_holds_only(folder, path, 2)


def test_a_version_1_result_that_a_kill_left_aside_is_read_and_replaced(tmp_path):
    save_version_1(f"{tmp_path}/.result.distgpu-earlier")
    assert saved_version(tmp_path / "result") == 1
    save(tmp_path / "result", 2)
    assert_holds_only(str(tmp_path), f"{tmp_path}/result", 2)


def test_a_result_copied_from_an_object_store_is_read_and_replaced(folder, path):
    remote = "memory:///copied"
    save(remote, 1)
    for name, contents in files(remote).items():
        overwrite(f"{path}/{name}", contents)
    delete(remote)
    assert saved_version(path) == 1
    save(path, 2)
    assert_holds_only(folder, path, 2)


def test_a_save_in_progress_survives_other_saves_and_removals(folder, path):
    with write_result(path, "kmeans", {}, {"version": 1}) as writer:
        writer.put("labels", np.full(5, 1))
        with pytest.raises(FileNotFoundError):
            read_result(path)
        save(path, 2, ["labels", "other"])
        remove_results(f"{folder}/runs")
        save(path, 3)
    assert_holds_only(folder, path, 1)


def test_remove_result(folder, path):
    save(path, 1)
    for _ in range(2):
        remove_result(path)
        assert files(folder) == {}
    with pytest.raises(FileNotFoundError):
        read_result(path)


@pytest.mark.parametrize("has_result", [True, False])
def test_remove_result_refuses_other_files(folder, path, has_result):
    if has_result:
        save(path, 1)
    overwrite(f"{path}/notes.txt", b"mine")
    before = files(folder)
    for target in [path, f"{path}/notes.txt"]:
        with pytest.raises(ValueError, match=r"runs/clusters.*another path"):
            remove_result(target)
    assert files(folder) == before


def test_remove_results_leaves_everything_else(folder):
    for name in ["nested/result", "added-to"]:
        save(f"{folder}/{name}", 1)
    for name in ["notes.txt", "added-to/notes.txt", ".mine.distgpu/notes.txt"]:
        overwrite(f"{folder}/{name}", b"mine")
    zarr.create_group(f"{folder}/group")
    before = files(folder)
    save(f"{folder}/a", 1)
    save_version_1(f"{folder}/b")
    for name in ["", "/absent", "/notes.txt", "/nested/result"]:
        remove_results(folder + name)
        assert files(folder) == before


def test_remove_results_removes_only_an_emptied_folder(tmp_path):
    for name in ["emptied/a", "emptied/b", "kept/a", "elsewhere"]:
        save(tmp_path / name, 1)
    (tmp_path / "kept/link").symlink_to("../elsewhere")
    (tmp_path / "kept/empty").mkdir()
    for name in ["emptied", "kept", "absent/below"]:
        remove_results(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"kept", "elsewhere"}
    assert {path.name for path in (tmp_path / "kept").iterdir()} == {"link", "empty"}
    assert saved_version(tmp_path / "kept/link") == 1
