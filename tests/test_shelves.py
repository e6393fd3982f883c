"""Shelves give the same graph on a device, a host or a disk, within the plan."""

import re
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from types import SimpleNamespace

import dask.array as da
import dask.config
import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_array_equal

from distgpu.backend.footprint import Footprint
from distgpu.backend.select import get_backend
from distgpu.formats.saved import read_result
from distgpu.runtime import disk, gathering, room
from distgpu.runtime.job import Tier
from distgpu.runtime.jobs import preview
from distgpu.runtime.memory import Demand, Device, NoRoomError, Room, make_plan
from distgpu.runtime.peers import Peers
from distgpu.runtime.placement import Candidate, cut
from distgpu.runtime.progress import listening
from distgpu.runtime.shelves import INBOX_SHARE, Shelves
from distgpu.workflow.preview import Preview
from distgpu.workflow.preview_text import describe_previews
from tests.conftest import needs_gpu
from tests.oracles import assert_same_arrays, store
from tests.peaks import measuring
from tests.shelved_jobs import (
    METHODS,
    X,
    build,
    least_limit,
    limited,
    plans,
    request_of,
    undisturbed,
)

GB = 1 << 30


@pytest.mark.parametrize("method", METHODS)
def test_the_least_limit_is_kept_and_changes_nothing(backend, method, tmp_path):
    path, expected = store(tmp_path / "x", X, compressors=None), undisturbed(method, backend)
    with limited(limit := least_limit(path, method)):
        (plan,) = plans(path, method)
        build(path, method, out=tmp_path / "out")  # imports and compiles what this very job needs
        with measuring(backend) as peak:
            found = build(path, method, out=tmp_path / "out")
    assert plan.tier is (Tier.DISK if backend == "cpu" else Tier.HOST)
    assert peak[0] <= plan.device_bytes <= limit
    assert_same_arrays(found, expected)


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_any_type_and_order_gives_the_same_graph(backend, metric, dtype):
    rows = (X[:600] * 50).astype(dtype)
    expected = build(rows.astype(np.result_type(dtype, np.float32)), "exact", metric=metric)
    for given in rows, np.asfortranarray(rows):
        with limited(plans(given, "exact", metric=metric)[0].least_bytes):
            assert_same_arrays(build(given, "exact", metric=metric), expected)


@needs_gpu
def test_device_rows_give_device_arrays_by_way_of_no_host(monkeypatch):
    import cupy

    rows, expected = cupy.asarray(X), undisturbed("nn_descent", "gpu")
    assert plans(rows)[0].borrows_rows
    monkeypatch.setattr("distgpu.runtime.shelves.to_host", None)
    found = build(rows)
    assert all(isinstance(array, cupy.ndarray) for array in found)
    assert_same_arrays(found, expected)


def test_an_output_is_whole_with_its_values_and_nothing_beside_it(tmp_path):
    with dask.config.set({"distgpu.snapshot-share": 1e12}):
        found = build(X[:300], "exact", out=tmp_path / "out")
    assert all(isinstance(array, da.Array) for array in found)
    assert_same_arrays(found, build(X[:300], "exact"))
    assert read_result(tmp_path / "out").values["method"] == "exact"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def interrupt_at_a_round(event):
    if getattr(event, "stage", "").startswith("NN-descent"):
        raise KeyboardInterrupt


def test_snapshots_beside_an_output_outlive_an_interrupt(tmp_path):
    eagerly = dask.config.set({"distgpu.snapshot-share": 1e12})
    with eagerly, listening(interrupt_at_a_round), pytest.raises(KeyboardInterrupt):
        build(X, out=tmp_path / "out")
    assert list(tmp_path.glob("out.snapshots/*/shelf_1"))


@pytest.mark.parametrize("damage", ["changed", "removed"])
def test_damaged_shelves_in_a_checkpoint_are_not_used(damage, tmp_path):
    eagerly = dask.config.set({"distgpu.snapshot-share": 1e12})
    with eagerly, listening(interrupt_at_a_round), pytest.raises(KeyboardInterrupt):
        build(X, checkpoint=tmp_path)
    (shelf,) = tmp_path.glob("*/shelf_1")
    if damage == "changed":
        zarr.open_array(shelf)[5] = 0
    else:
        (shelf / "c.0.0").unlink()
    with pytest.warns(UserWarning, match="Starting again"):
        assert_same_arrays(build(X, checkpoint=tmp_path), undisturbed())


def test_a_checkpoint_that_cannot_be_written_ends_nothing(monkeypatch, tmp_path):
    def refuse(*args):
        raise OSError("the disk is full")

    monkeypatch.setattr("distgpu.formats.saved.RowTarget.write", refuse)
    with dask.config.set({"distgpu.snapshot-share": 1e12}), pytest.warns(match="disk is full"):
        found = build(X[:300], "exact", checkpoint=tmp_path)
    assert_same_arrays(found, build(X[:300], "exact"))
    assert not list(tmp_path.iterdir())


def test_what_cannot_fit_is_refused_at_once(monkeypatch, tmp_path):
    rows = da.zeros((10**8, 64), dtype=np.float32)
    monkeypatch.setattr(gathering, "host_room", lambda: GB)
    with pytest.raises(NoRoomError, match=r"results take 9\.03 GiB.*out=PATH"):
        build(rows)
    monkeypatch.setattr(room, "free_disk", lambda worker: GB)
    monkeypatch.setattr(room, "host_room", lambda worker: 2 * GB)
    with limited(2 * GB), pytest.raises(NoRoomError, match=r"GiB of disk.*temporary-directory"):
        build(rows, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_disk_array_has_no_name_and_is_not_resident(monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "WINDOW_BYTES", 1 << 20)
    process, ids = psutil.Process(), np.random.default_rng(0).permutation(1 << 16)[:3000]
    before = process.memory_info().rss
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        array = disk.DiskArray((1 << 16, 128), np.int64)
    array[...] = 7
    array[ids] = ids[:, None]
    assert process.memory_info().rss - before < 16 << 20
    assert_array_equal(array[ids[::-1]][:, 5], ids[::-1])
    expected = np.where(np.isin(np.arange(1000, 4000), ids), np.arange(1000, 4000), 7)
    assert_array_equal(array[1000:4000][:, 0], expected)
    assert array[5:5].shape == array[ids[:0]].shape == (0, 128)
    assert not list((tmp_path / "scratch").iterdir())


def test_records_that_all_go_to_one_worker_arrive_in_turns():
    size, memory, boxes, largest = 4, 1 << 14, {}, []

    def box(*key):
        return boxes.setdefault(key, Queue())

    def work(rank):
        def send(tag, values):
            for receiver, value in values.items():
                box(tag, rank, receiver).put(value)

        def receive(tag, sender):
            return box(tag, sender, rank).get(timeout=60)

        plan = SimpleNamespace(rows=10, scratch_bytes=memory, tier=Tier.DEVICE)
        shard = SimpleNamespace(plan=plan, backend=get_backend("cpu"))
        shelves = Shelves(shard, Peers(rank, size, SimpleNamespace(send=send, receive=receive)))
        record = np.full(500 * rank, 13), np.arange(500 * rank)
        parts = list(shelves.exchange(shelves.new((), int), *record))
        largest.extend(rows.nbytes + values.nbytes for rows, values in parts)
        return sum(len(rows) for rows, _ in parts)

    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(work, range(size))) == [0, 3000, 0, 0]
    assert size * max(largest) <= memory * INBOX_SHARE


def gpu(*sizes):
    return Device("gpu", "a GPU", Footprint(0, 0, 0, 0, ()), 8, Room(*(GB * s for s in sizes)))


def untouched(count):
    """It takes no memory until it is written."""
    return np.empty((count, 128), np.float32)


def stored(count):
    return da.zeros((count, 128), dtype=np.float32, chunks=(1 << 16, -1))


@pytest.mark.parametrize(
    ("sizes", "tier"), [((70, 100), Tier.DEVICE), ((8, 100), Tier.HOST), ((8, 8), Tier.DISK)]
)
def test_shelves_take_the_nearest_memory_that_holds_them(sizes, tier):
    job = request_of(untouched(10**7)).job
    plan = make_plan(Demand.of(job), device := gpu(*sizes), 10**7, np.inf)
    assert (plan.tier, plan.borrows_rows) == (tier, tier is not Tier.DEVICE)
    assert plan.device_bytes <= device.room.device
    assert plan.host_bytes <= device.room.host


@pytest.mark.parametrize(
    ("count", "method", "used"),
    [(10**7, "nn_descent", 1), (10**8, "nn_descent", 3), (10**7, "exact", 8)],
)
def test_a_job_takes_the_fewest_workers_that_hold_it_unless_more_pay(count, method, used):
    job = request_of(stored(count), method).job
    workers = {str(number): Candidate(gpu(70, 100), 1, np.inf, np.inf) for number in range(8)}
    assert len(cut(job, Demand.of(job), workers)) == used


def test_an_array_is_not_sent_to_fewer_workers_than_hold_it():
    job = request_of(untouched(10**7)).job
    workers = {str(number): Candidate(gpu(70, 4), 1, np.inf, np.inf) for number in range(8)}
    assert len(cut(job, Demand.of(job), workers)) == 2


def test_the_plan_tells_where_shelves_go():
    job = request_of(X).job
    with dask.config.set({"distgpu.backend": "cpu"}), limited(least_limit(X)):
        text = describe_previews([Preview("graph", job, preview(job))])
    assert re.search(r"shelves +[\d.]+ MiB on local disk", text)
