"""A worker's job reuses freed memory while it has room, and leaves Dask's setting as it was."""

import json
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest

from distgpu.runtime import room
from distgpu.runtime.memory import Plan

SCRIPT = """
import contextlib, resource
from distgpu.runtime.heap import reusing_freed_memory

def maps_anew():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(200):
        bytearray(4 << 20)
    return int(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before > 10_000)

seen = [maps_anew()]
with contextlib.suppress(KeyError), reusing_freed_memory():
    with reusing_freed_memory():
        seen += [maps_anew()]
    seen += [maps_anew()]
    raise KeyError
print([*seen, maps_anew()])
"""
DASKS = {"MALLOC_TRIM_THRESHOLD_": "65536"}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (DASKS, [1, 0, 0, 1]),
        (DASKS | {"MALLOC_MMAP_THRESHOLD_": "65536"}, [1, 1, 1, 1]),
        ({}, [0, 0, 0, 0]),
    ],
    ids=["Dask's", "the user's", "glibc's"],
)
def test_arrays_are_mapped_anew_only_outside_the_block(settings, expected):
    others = {name: value for name, value in os.environ.items() if "MALLOC" not in name}
    # Huge pages would take too few faults to count.
    no_huge_pages = "import ctypes; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)"
    command = [sys.executable, "-c", no_huge_pages + SCRIPT]
    assert json.loads(subprocess.check_output(command, env=others | settings)) == expected


@pytest.mark.parametrize(
    ("backend", "megabytes", "expected"),
    [("cpu", 1000, False), ("cpu", 1100, True), ("gpu", 100, False), ("gpu", 200, True)],
)
def test_freed_memory_is_kept_only_beside_ample_room(monkeypatch, backend, megabytes, expected):
    monkeypatch.setattr(room, "host_room", lambda worker: megabytes << 20)
    worker = SimpleNamespace(state=SimpleNamespace(nthreads=4))
    plan = Plan(1, 1, 0, 0, 2, 1, True, 450 << 20, 10 << 20, 0, 0)
    assert room.can_keep_freed_memory(plan, backend, worker) is expected
