"""Rows stream within a limit, to the same bits as when they all fit."""

import re
from contextlib import contextmanager

import dask.array as da
import dask.config
import numpy as np
import psutil
import pytest
import zarr
from dask.utils import parse_bytes
from hypothesis import given
from hypothesis import strategies as st

import distgpu
from distgpu import KMeans
from distgpu.backend.footprint import Footprint, Searching, Workspace
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import FLOAT32
from distgpu.backend.select import get_backend
from distgpu.runtime import alone, room, shard
from distgpu.runtime.dataset import Reading
from distgpu.runtime.inputs import Home, as_input
from distgpu.runtime.job import Job, Work
from distgpu.runtime.memory import Demand, Device, NoRoomError, Plan, Room, make_plan
from distgpu.runtime.placement import Share, leg_rows
from tests.conftest import needs_gpu
from tests.oracles import assert_same_arrays, assert_same_fit, gaussian, store
from tests.peaks import measuring

X = gaussian(6000, 24) * np.logspace(-2, 2, 6000, dtype=np.float32)[:, None]
WEIGHTS = np.random.default_rng(1).uniform(-1, 5, len(X)).clip(0)


def limited(size):
    return dask.config.set({"distgpu.memory-limit": size})


@pytest.fixture
def plans(monkeypatch):
    """The plans of the jobs that have run in this process."""
    made = []

    def plan_here(*args):
        made.append(room.plan_here(*args))
        return made[-1]

    monkeypatch.setattr(alone, "plan_here", plan_here)
    return made


@contextmanager
def forcing(**fields):
    """Whatever the memory, so that small inputs reach every kind of block."""

    def plan_here(*args):
        plan = room.plan_here(*args)
        return plan._replace(**fields) if plan.rows == len(X) else plan

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alone, "plan_here", plan_here)
        yield


def mapped(rows, folder):
    np.save(folder / "x.npy", rows)
    return np.load(folder / "x.npy", mmap_mode="r")


def on_device(rows, folder):
    import cupy

    return cupy.asarray(rows)


FORMS = {
    "array": lambda rows, folder: rows,
    "fortran": lambda rows, folder: np.asfortranarray(rows),
    "memory map": mapped,
    "zarr": lambda rows, folder: store(folder / "x", rows, 700),
    "dask": lambda rows, folder: da.from_array(rows, chunks=(900, 13)) * 1,
}
TIERS = {
    "resident blocks": {"block_rows": 1024},
    "streamed": {"block_rows": 1024, "resident_rows": 0},
    "all three": {"block_rows": 512, "resident_rows": 1280, "pinned_rows": 2000},
}
FITS = {
    "defaults": ({}, None),
    "weights, twice": ({"n_init": 2}, WEIGHTS),
    "cosine, balanced": ({"metric": "cosine", "init": "random", "balanced": True}, None),
    "empty clusters": ({"init": np.repeat(X[:4], 3, axis=0)}, WEIGHTS),
}


@pytest.mark.parametrize("tiers", TIERS)
@pytest.mark.parametrize("fit", FITS)
def test_any_plan_gives_the_same_fit(backend, fit, tiers, tmp_path):
    options, weights = FITS[fit]
    model = KMeans(12, max_iter=4, **options)
    expected = KMeans(**model.get_params()).fit(X, sample_weight=weights)
    with forcing(**TIERS[tiers]):
        assert_same_fit(model.fit(store(tmp_path / "x", X, 700), sample_weight=weights), expected)
        assert model.score(X, sample_weight=weights) == -expected.inertia_


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, ">f8"])
@pytest.mark.parametrize("form", [*FORMS.values(), pytest.param(on_device, marks=needs_gpu)])
def test_any_form_streams(backend, form, dtype, tmp_path):
    if form is on_device and dtype == ">f8":
        pytest.skip("a device has one byte order")
    rows = X.astype(dtype)

    def results(given):
        model = KMeans(5, max_iter=2).fit(given)
        found = model.predict(given), model.transform(given), *distgpu.nearest(given, rows[:9])
        return model.cluster_centers_, model.labels_, model.distances_, *found

    expected = results(rows)
    with forcing(**TIERS["all three"]):
        assert_same_arrays(results(form(rows, tmp_path)), expected)


def test_results_that_do_not_fit_are_computed_when_they_are_read(backend, tmp_path):
    expected = KMeans(12, max_iter=3).fit(X, sample_weight=WEIGHTS)
    with forcing(keeps_results=False, **TIERS["streamed"]):
        model = KMeans(12, max_iter=3).fit(store(tmp_path / "x", X), sample_weight=WEIGHTS)
    assert_same_fit(model, expected)
    model.save(tmp_path / "model")
    assert_same_fit(distgpu.load(tmp_path / "model"), expected)


def test_lazy_results_may_be_made_from_lazy_results(backend, tmp_path):
    model = KMeans(12, max_iter=1).fit(X)
    matrix, lazy = model.transform(X), model.transform(store(tmp_path / "x", X))
    with forcing(keeps_results=False):
        found = distgpu.nearest(lazy, matrix[:9])
    assert_same_arrays(found, distgpu.nearest(matrix, matrix[:9]))


def test_a_bad_row_in_a_streamed_block_is_named(backend, tmp_path):
    rows = X.copy()
    rows[[4001, 5900]] = np.nan
    with forcing(**TIERS["streamed"]), pytest.raises(ValueError, match=r"row 4,001 \(.*c/5/0"):
        KMeans(4).fit(store(tmp_path / "x", rows, 700))


def test_rows_that_change_between_rounds_are_an_error(backend):
    unseeded = da.from_array(X, chunks=1000).map_blocks(np.random.default_rng().permutation)
    with forcing(**TIERS["streamed"]), pytest.raises(ValueError, match="changed while the job"):
        KMeans(4).fit(unseeded)


def test_pinned_rows_are_read_once_and_the_others_each_pass(backend, monkeypatch, tmp_path):
    rows, reads = (
        distgpu.open(store(tmp_path / "x", X, 512, compressors=None)),
        np.zeros(len(X), int),
    )
    read = rows._source.read

    def counting(start, stop, out):
        reads[start:stop] += 1
        read(start, stop, out)

    monkeypatch.setattr(rows._source, "read", counting)
    with forcing(block_rows=512, resident_rows=1024, pinned_rows=2048):
        KMeans(12, init=X[:12], max_iter=5, tol=0).fit(rows)
    assert set(reads[:3072]) == {1}
    assert set(reads[4096:]) == {5 + 2}  # the extents and the last labels take a pass each


def test_a_chunk_longer_than_a_block_is_computed_once_a_pass(backend):
    calls = []

    def noted(chunk):
        calls.append(len(chunk))
        return chunk

    rows = da.from_array(X, chunks=(2500, -1)).map_blocks(noted, meta=X[:0])
    expected = distgpu.nearest(X, X[:9])
    with forcing(block_rows=256):
        assert_same_arrays(distgpu.nearest(rows, X[:9]), expected)
    assert calls == [2500, 2500, 1000]


def test_chunks_that_depend_on_one_another_must_fit_with_no_cluster():
    rows = da.from_array(X, chunks=(500, -1))
    rows = rows - rows.mean(axis=0)
    assert_same_fit(KMeans(3).fit(rows), KMeans(3).fit(rows.compute()))
    settings = {"distgpu.memory-limit": "500kB", "distgpu.backend": "cpu"}
    with dask.config.set(settings), pytest.raises(NoRoomError, match="depend on one another"):
        distgpu.nearest(rows, X[:3])


def test_a_process_near_its_limit_still_runs_a_small_job(monkeypatch, tmp_path):
    used = psutil.Process().memory_info()
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", (used.rss - used.shared) / 0.85)
    with dask.config.set({"distgpu.backend": "cpu"}):
        found = distgpu.nearest(store(tmp_path / "x", X), X[:9])
        assert_same_arrays(found, distgpu.nearest(X, X[:9]))


def fit(**options):
    return lambda path, rows: KMeans(**{"n_clusters": 40, "max_iter": 2} | options).fit(path)


def weighted_fit(path, rows):
    return KMeans(20, init="random", max_iter=2).fit(path, sample_weight=np.abs(rows[:, 0]) + 1.0)


def search(metric, method):
    return lambda path, rows: distgpu.nearest(rows, rows[:300], metric, method)


SEARCHES = search("inner_product", "auto"), search("euclidean", "split")
JOBS = {
    "defaults": (64, np.float32, 40, fit(n_clusters=12)),
    "narrow": (3, np.float32, 2, fit(init="random", n_clusters=3, tol=0)),
    "bytes": (200, np.uint8, 3, fit(init="random", n_clusters=9)),
    "wide, cosine": (700, np.float16, 8, fit(init="random", metric="cosine", n_clusters=4, tol=0)),
    "float64, weights": (40, np.float64, 6, weighted_fit),
    "nearest": (32, np.float32, 6, SEARCHES[0]),
    "nearest, split": (32, np.float32, 8, SEARCHES[1]),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_within_the_plan_on_ten_times_the_limit(backend, name, plans, tmp_path):
    width, dtype, megabytes, job = JOBS[name]
    limit = megabytes << 20
    # Every row has copies, so that centres tie and rechecks take all the room that they can.
    count = 10 * limit // (width * np.dtype(dtype).itemsize) + 1
    rows = np.resize(np.abs(gaussian(4001, width) * 40).astype(dtype), (count, width))
    zarr.create_array(
        tmp_path / "x", data=rows, chunks=(16384 // width * 16, width), compressors=None
    )
    job(store(tmp_path / "small", rows[:4000]), rows[:4000])  # compiling is not the job's memory
    with limited(limit), measuring(backend) as peak:
        job(tmp_path / "x", rows)
    # Weights that the test makes, and arrays returned for an array, are not the job's own.
    outside = count * {weighted_fit: 16, SEARCHES[0]: 8, SEARCHES[1]: 8}.get(job, 0)
    assert plans[-1].resident_rows < count / 10
    assert peak[0] - outside * (backend == "cpu") <= plans[-1].device_bytes <= limit


@pytest.mark.parametrize("limit", ["30MB", "1GB"])
@pytest.mark.filterwarnings("ignore:Only .* clusters have rows")
def test_the_peak_is_within_the_plan_with_many_clusters(backend, limit, plans):
    rows, model = (
        np.resize(gaussian(3001, 16), (20_000, 16)),
        KMeans(2100, init="random", max_iter=2),
    )
    model.fit(rows[:2200])
    with limited(limit), measuring(backend) as peak:
        model.fit(rows)
    assert peak[0] <= plans[-1].device_bytes


@needs_gpu
def test_a_job_shrinks_when_its_gpu_has_less_than_it_planned_for(plans, monkeypatch):
    import cupy

    rows, pool, plan_here = gaussian(1_000_000, 64), cupy.cuda.MemoryPool(), alone.plan_here
    expected = KMeans(40, max_iter=3).fit(rows)

    def plan_and_lose_memory(*args):
        pool.set_limit(0)
        plan = plan_here(*args)
        pool.set_limit(100 << 20)
        return plan

    monkeypatch.setattr(alone, "plan_here", plan_and_lose_memory)
    with cupy.cuda.using_allocator(pool.malloc):
        assert_same_fit(KMeans(40, max_iter=3).fit(rows), expected)
    assert plans[1].resident_rows == len(rows) > plans[-1].resident_rows


@needs_gpu
def test_the_free_space_of_a_pool_counts_as_free():
    import cupy

    pool, gpu = cupy.cuda.MemoryPool(), get_backend("gpu")
    pool.set_limit(64 << 20)
    with cupy.cuda.using_allocator(pool.malloc):
        held = cupy.empty(48 << 20, np.uint8)
        assert gpu.free_memory() == 16 << 20
        del held
        assert gpu.free_memory() == 64 << 20


def test_a_long_pass_is_cut_into_legs_of_whole_blocks():
    rows = as_input(np.broadcast_to(np.float32(0), (10**9, 768)), "X")
    job = Job(rows, EUCLIDEAN, FLOAT32, Work(100_000, (), 0))
    plan = Plan(0, 65_536, 0, 0, 1, 1, True, 0, 0, 0, 0)
    shares = dict.fromkeys("abcdefgh", Share(range(0), None, plan, 4e14))
    leg = leg_rows(job, shares)
    assert leg % (8 * 65_536) == 0
    assert 25 < leg * 768 * (2e5 / 4e14 + 4 / 2e9) / 8 < 31
    assert leg_rows(job.part(range(10**6)), shares) == 10**6


def test_a_refusal_reads_nothing_and_names_a_limit_that_is_enough(backend, monkeypatch, tmp_path):
    path, model = store(tmp_path / "x", X), KMeans(500, max_iter=2)
    with monkeypatch.context() as patch, limited("100kB"):
        patch.delattr(shard.Shard, "blocks")
        with pytest.raises(ValueError, match=r"limit is 97.66 kiB.*distgpu.memory-limit") as error:
            model.fit(path)
    with limited(re.search(r"needs at least (\S+ \S+)", str(error.value))[1]):
        assert_same_fit(model.fit(path), KMeans(500, max_iter=2).fit(X))


def test_a_matrix_larger_than_memory_is_refused(backend):
    model, rows = KMeans(2000, init="random", max_iter=1).fit(X), np.broadcast_to(X[0], (10**9, 24))
    with pytest.raises(NoRoomError, match=r"7\.\d+ TiB of host memory"):
        model.transform(rows)


def test_sums_that_need_more_limbs_than_planned_get_a_new_plan(backend, plans):
    rows = X.astype(float)
    rows[0] = 1e200
    model = KMeans(300, init="random", max_iter=2)
    with limited("12MB"):
        model.fit(rows)
    assert len(plans) == 2
    assert plans[0].least_bytes < plans[1].least_bytes <= parse_bytes("12MB")
    assert_same_fit(model, KMeans(300, init="random", max_iter=2).fit(rows))


@pytest.mark.parametrize("value", ["lots", "-2GB", 0, True, ["2GB"]])
def test_a_wrong_limit_is_named(value):
    with limited(value), pytest.raises(ValueError, match=r"distgpu.memory-limit is .*2GB"):
        distgpu.nearest(X, X[:3])


@given(
    n_rows=st.integers(1, 10**10),
    width=st.integers(1, 4096),
    rounds=st.sampled_from([1, 20]),
    home=st.sampled_from(Home),
    kind=st.sampled_from(["cpu", "gpu"]),
    sizes=st.tuples(*[st.integers(22, 42).map(lambda power: 2**power)] * 3),
)
def test_a_plan_is_within_its_room_or_refused(n_rows, width, rounds, home, kind, sizes):
    limit, free, host = sizes
    searching = Searching(width, np.dtype("f4"), EUCLIDEAN, FLOAT32, 100)
    work = Work(100, (np.dtype("f4"),), 4000 * width, rounds, shared_bytes=800 * width)
    demand = Demand(
        searching,
        work,
        home,
        4 * width,
        True,
        home is Home.HOST,
        False,
        Reading(64, 4096, 1 << 20),
        0,
    )
    footprint = Footprint(0, 2 * width, 2 * width + 99, 9999, (Workspace(400, 1 << 24),))
    device = Device(kind, "any", footprint, 16, Room(free, free if kind == "cpu" else host))
    try:
        plan = make_plan(demand, device, n_rows, limit)
    except NoRoomError as error:
        assert "needs at least" in str(error)
        return
    assert plan.least_bytes <= plan.device_bytes <= min(limit, free)
    assert plan.host_bytes <= host
    assert 1 <= plan.block_rows <= n_rows >= plan.resident_rows + plan.pinned_rows
