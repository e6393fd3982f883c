"""Saves and removals that are killed, stall, or meet each other."""

import errno
import fcntl
import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from distgpu.formats import heartbeat
from distgpu.formats.location import Location
from distgpu.formats.manifest import Manifest
from distgpu.formats.saved import read_result, remove_result, remove_results, write_result
from tests.faults.fleet import FORKS, spawn
from tests.formats import processes
from tests.formats.helpers import (
    assert_holds_only,
    files,
    overwrite,
    save,
    save_version_1,
    saved_version,
)
from tests.formats.processes import ACTIONS, exit_code

on_object_store = pytest.mark.parametrize("folder", ["url"], indirect=True)


def version_or_none(path):
    """What distgpu reads. Plain Zarr must find one save's whole array or none."""
    with suppress(FileNotFoundError):
        assert set(zarr.open_array(f"{path}/labels", mode="r")[:]) in [{1}, {2}, {3}]
    try:
        return saved_version(path)
    except FileNotFoundError:
        return None


def changes(values):
    return [value for value, _ in itertools.groupby(values)]


@pytest.mark.parametrize(
    ("action", "expected"), [("save", [None, 2]), ("save", [1, 2]), ("remove", [1, None])]
)
def test_a_kill_at_any_step_on_disk(tmp_path, action, expected):
    seen = []
    for step in itertools.count():
        folder = f"{tmp_path}/{step}"
        path = f"{folder}/result"
        if expected[0]:
            save_version_1(path)
        if action == "remove":  # An older result, as a kill after a save's second rename leaves.
            save(f"{folder}/older", 3)
            Path(folder, "older").rename(f"{folder}/.result.distgpu-earlier")
        code = exit_code(spawn(processes.act_on_disk, action, path, step))
        seen.append(version_or_none(path))
        if action == "save":
            save(path, 3)
            assert_holds_only(folder, path, 3)
        else:
            remove_results(folder)
            assert not Path(folder).exists()
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert changes(seen) == expected


def test_a_save_beside_one_paused_at_any_step_on_disk(tmp_path):
    for step in itertools.count():
        folder = f"{tmp_path}/{step}"
        path = f"{folder}/result"
        save(path, 1)
        pipe, other_end = FORKS.Pipe()
        process = spawn(processes.act_on_disk, "save", path, step, other_end)
        if pipe.recv() == "done":
            break
        assert saved_version(path) in (1, 2)
        with ThreadPoolExecutor() as pool:
            second = pool.submit(save, path, 3, ["labels", "other"])
            wait([second], timeout=0.05)  # It cannot end if the paused save has the turn.
            pipe.send("go on")
        second.result()
        assert exit_code(process) == 0
        assert_holds_only(folder, path, saved_version(path))
    assert step > 20


@pytest.mark.parametrize(
    ("action", "steps", "expected"), [("save", 20, [1, 2]), ("remove", 20, [1, None])]
)
def test_a_kill_at_any_write_on_s3(bucket, action, steps, expected):
    paths = [f"{bucket}/{step}/result" for step in range(steps)]
    for path in paths:
        save_version_1(path)
    assert exit_code(spawn(processes.die_on_s3, action, bucket, steps)) == -signal.SIGKILL
    assert changes(map(version_or_none, paths)) == expected
    if action == "save":
        assert_holds_only(paths[-1], paths[-1], 2)  # So the steps were all of them.
        for path in paths:
            save(path, 3)
            assert_holds_only(path, path, 3)
    else:
        assert files(paths[-1]) == {}
        for path in paths:
            remove_results(path.removesuffix("/result"))
        assert files(bucket) == {}


@pytest.mark.parametrize(("place", "times"), [("tmp_path", 30), ("bucket", 2)])
def test_racing_processes_all_succeed_and_never_mix(request, place, times):
    folder = str(request.getfixturevalue(place))
    path = f"{folder}/result"
    save(path, 1)
    barrier = FORKS.Barrier(3)
    writers = [spawn(processes.save_often, path, n, times, barrier) for n in (2, 3, 4)]
    while any(writer.is_alive() for writer in writers):
        try:
            saved_version(path)
        except ValueError as error:
            assert "was replaced" in str(error)
    assert [exit_code(writer) for writer in writers] == [0, 0, 0]
    assert_holds_only(folder, path, saved_version(path))


def test_a_result_that_others_keep_replacing_is_not_taken_for_foreign(tmp_path, monkeypatch):
    save(path := tmp_path / "result", 1)
    # Two looks in a row fall between another save's renames, when nothing is at the path.
    read, missed = Manifest.read, [None, None]
    monkeypatch.setattr(Manifest, "read", lambda place: missed.pop() if missed else read(place))
    save(path, 2)
    assert saved_version(path) == 2


def fall_silent(path):
    """Make the saves in progress look like another machine's, last heard of long ago."""
    for name in files(path):
        if name.endswith(".heartbeat"):
            overwrite(f"{path}/{name}", b'{"machine": "another", "pid": 1, "time": 0}')


@on_object_store
@pytest.mark.parametrize("action", ACTIONS)
def test_a_writer_that_stalls_at_any_write_cannot_spoil_a_later_save(folder, monkeypatch, action):
    def stalling(method):
        def write(*args, **kwargs):
            if next(writes) == step:
                stalls.append(step)
                # Nothing can call back a removal's last request, as docs/data.md says.
                if not (method.__name__ == "rm_file" and args[1].endswith(f"/{step}/zarr.json")):
                    fall_silent(path)
                    save(path, 3, ["labels", "other"])
            return method(*args, **kwargs)

        return write

    monkeypatch.setattr("distgpu.formats.stage_remote._PARALLEL_REQUESTS", 1)
    stalls = []
    for step in itertools.count():
        path, writes = f"{folder}/{step}", itertools.count()
        save_version_1(path)
        with monkeypatch.context() as patch:
            for name in ["pipe_file", "cp_file", "rm_file"]:
                patch.setattr(MemoryFileSystem, name, stalling(getattr(MemoryFileSystem, name)))
            try:
                ACTIONS[action](path)
            except OSError as error:
                assert f"{path} lost its files" in str(error)
                assert saved_version(path) == 3
        with suppress(FileNotFoundError if action == "remove" else ()):
            assert saved_version(path) in (2, 3)
        save(path, 4)
        assert_holds_only(path, path, 4)
        if step not in stalls:
            break
    assert step > 10


@on_object_store
def test_a_heartbeat_lasts_as_long_as_its_save(folder, monkeypatch):
    monkeypatch.setattr(heartbeat, "_machine", lambda: None)
    monkeypatch.setattr(heartbeat, "_BEATS_PER_SILENCE", 6000)
    file = Location.of(f"{folder}/.heartbeat")
    with heartbeat.beating(file):
        fall_silent(folder)
        while json.loads(files(folder)[".heartbeat"] or "{}").get("machine"):
            pass
        assert heartbeat.is_beating(file)
    assert not heartbeat.is_beating(file)
    assert "distgpu-heartbeat" not in [thread.name for thread in threading.enumerate()]


def test_s3_listings_are_never_stale(bucket):
    location = Location.of(bucket)
    fs, root = location.filesystem()
    fs.pipe_file(f"{root}/a", b"a")
    location.files()
    fs.call_s3("put_object", Bucket=root, Key="b", Body=b"b")
    assert fs.cat_file(f"{root}/b") == b"b"


def test_everything_is_flushed_before_the_rename_and_the_rename_after_it(tmp_path, monkeypatch):
    path = tmp_path / "new/result"
    flushed = {False: set(), True: set()}
    monkeypatch.setattr(os, "fsync", lambda file: flushed[path.exists()].add(os.fstat(file).st_ino))
    save(path, 1)
    assert flushed[False] == {entry.stat().st_ino for entry in [path, *path.rglob("*")]}
    assert flushed[True] == {tmp_path.stat().st_ino, path.parent.stat().st_ino}


def test_without_locks_saves_work_and_none_is_taken_for_dead(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    path = tmp_path / "result"
    with write_result(path, "kmeans", {}, {"version": 1}) as writer:
        writer.put("labels", np.full(5, 1))
        save(path, 2)
    assert_holds_only(str(tmp_path), str(path), 1)
    remove_result(path)
    with pytest.raises(FileNotFoundError):
        read_result(path)
