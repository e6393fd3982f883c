"""A cluster changes where a job runs, and never its result."""

import pickle
import time
from contextlib import contextmanager
from operator import add

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr
from distributed import Client
from numpy.testing import assert_array_equal

import distgpu
from distgpu import KMeans
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import FLOAT64
from distgpu.runtime import placement, progress
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import run
from tests.oracles import assert_same_arrays, assert_same_fit, gaussian, store
from tests.shared_cluster import WORKERS

X = gaussian(2000) * np.logspace(-3, 3, 2000, dtype=np.float32)[:, None]
WEIGHTS = np.random.default_rng(1).uniform(-1, 5, len(X)).clip(0)


@contextmanager
def running_on(workers):
    """Check that every job in the block was placed on so many workers, or with 0 on none."""
    events = []
    with progress.listening(events.append):
        yield
    places = [event.devices for event in events if isinstance(event, progress.Placed)]
    assert places
    # A job that loses a worker is placed again.
    expected = f"{workers} worker" if workers else "this"
    lost = sum(isinstance(event, progress.SetBack) for event in events)
    assert sum(not place.startswith(expected) for place in places) <= lost


@contextmanager
def shards(count, monkeypatch):
    """Make a round's work, reading alone, worth exactly `count` workers."""
    with monkeypatch.context() as patch:
        patch.setattr(placement, "_flops", lambda job: 0)
        patch.setattr(placement, "_bytes", lambda job: job.work.rounds)
        patch.setattr(placement, "READ_BYTES_A_SECOND", 1)
        with dask.config.set({"distgpu.min-task-time": 1 / (count + 0.5)}), running_on(count):
            yield


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def tasks_held(client):
    return sum(client.run(lambda dask_worker: len(dask_worker.data)).values())


def shards_alive(client):
    def count():
        import gc

        return sum(
            type(item).__name__ in ("Shard", "Block", "Assignment") for item in gc.get_objects()
        )

    return sum(client.run(count).values())


def wait_for_replacement(client, before):
    def replaced():
        now = set(client.nthreads())
        return len(now) == WORKERS and now != before

    assert eventually(replaced)


@contextmanager
def dying_in_round(client, fatal_round, marker):
    """The first worker to start this round of k-means exits without a word."""

    def arm():
        import os

        from distgpu.kmeans.assignment import Assignment

        totals, rounds = Assignment.moves, iter(range(1, 1 << 30))

        def totals_or_death(*args):
            if next(rounds) == fatal_round:
                try:
                    marker.touch(exist_ok=False)
                    os._exit(1)
                except FileExistsError:
                    pass
            return totals(*args)

        totals_or_death.original, Assignment.moves = totals, totals_or_death

    def disarm():
        from distgpu.kmeans.assignment import Assignment

        Assignment.moves = getattr(Assignment.moves, "original", Assignment.moves)

    before = set(client.run(arm))
    try:
        yield
        assert marker.exists()
        wait_for_replacement(client, before)
    finally:
        client.run(disarm, on_error="ignore")


FITS = {
    "defaults": ({}, None),
    "weights": ({}, WEIGHTS),
    "random by weight": ({"init": "random"}, WEIGHTS),
    "cosine, balanced": ({"metric": "cosine", "init": "random", "balanced": True}, None),
    "empty clusters": ({"init": np.repeat(X[:4], 3, axis=0)}, WEIGHTS),
}


@pytest.mark.parametrize("fit", FITS)
def test_any_number_of_shards_gives_the_same_bits(client, fit, monkeypatch, tmp_path):
    options, weights = FITS[fit]
    model = KMeans(12, max_iter=4, **options)
    with running_on(0):
        expected = KMeans(**model.get_params()).fit(X, sample_weight=weights)
    for count, chunk_rows in ((1, 333), (2, 2000), (3, 129)):
        path = store(tmp_path / f"{count}.zarr", X, chunk_rows)
        with shards(count, monkeypatch):
            assert_same_fit(model.fit(path, sample_weight=weights), expected)
            assert model.score(path, sample_weight=weights) == -expected.inertia_


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_nearest_on_a_cluster(client, metric, tmp_path):
    rows, others = np.abs(X), -np.abs(X[::50])
    with running_on(WORKERS):
        found = distgpu.nearest(store(tmp_path / "x", rows), da.from_array(others, 7), metric)
    assert_same_arrays(found, distgpu.nearest(rows, others, metric))


def filtered(rows):
    padded = da.from_array(np.vstack([rows, rows]), chunks=700)
    return padded[da.arange(len(padded), chunks=700) < len(rows)]


@pytest.mark.parametrize(
    ("rows", "chunked"),
    [
        (X[:10], lambda rows: da.from_array(rows, chunks=((0, 5, 5), 3))),
        (X, lambda rows: da.from_array(rows, chunks=(1000, 3))),
        (X, lambda rows: da.from_array(rows, chunks=(-1, 1))),
        (X, lambda rows: da.from_array(rows, chunks=(450, 2)).persist()),
        (X, filtered),
    ],
    ids=["0, 5 and 5 rows", "two chunks", "by columns", "persisted", "unknown sizes"],
)
def test_any_chunking_gives_the_same_bits(client, rows, chunked):
    expected, lazy = KMeans(4, max_iter=2).fit(rows), chunked(rows)
    model = KMeans(4, max_iter=2).fit(lazy)
    assert_same_fit(model, expected)
    assert_same_arrays(
        (model.predict(lazy), model.transform(lazy), *distgpu.nearest(lazy, rows[:4])),
        (expected.labels_, expected.transform(rows), *distgpu.nearest(rows, rows[:4])),
    )


def test_workers_write_every_row_when_shards_and_chunks_differ(client, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.formats.saved.CHUNK_BYTES", 2048)
    monkeypatch.setattr("distgpu.runtime.saving.CHUNKS_A_WRITE", 1)
    model = KMeans(12, max_iter=2).fit(store(tmp_path / "x", X))
    edges = np.cumsum(model.labels_.chunks[0])[:-1]
    model.save(tmp_path / "model")
    assert (edges % zarr.open_array(tmp_path / "model/labels").chunks[0]).any()
    expected = KMeans(12, max_iter=2).fit(X)
    assert_same_fit(distgpu.load(tmp_path / "model"), expected)
    assert_same_fit(model, expected)


def test_a_pickled_model_outlives_its_client(client, scheduler_address):
    with Client(scheduler_address):
        pickled = pickle.dumps(KMeans(4, max_iter=2).fit(da.from_array(X)))
    assert_same_fit(pickle.loads(pickled), KMeans(4, max_iter=2).fit(X))


def test_results_feed_the_next_job(client, tmp_path):
    def weighted_by_distance(rows):
        distances = distgpu.nearest(rows, X[:4])[0]
        return KMeans(4, max_iter=2).fit(rows, sample_weight=distances)

    assert_same_fit(weighted_by_distance(store(tmp_path / "x", X)), weighted_by_distance(X))


@pytest.mark.parametrize("count", [1, WORKERS])
def test_a_worker_killed_in_the_middle_of_a_fit(client, count, monkeypatch, tmp_path):
    path, options = store(tmp_path / "x", X), {"n_clusters": 12, "max_iter": 6, "tol": 0}
    with dying_in_round(client, 3, tmp_path / "died"), shards(count, monkeypatch):
        model = KMeans(**options).fit(path, sample_weight=WEIGHTS)
    assert_same_fit(model, KMeans(**options).fit(X, sample_weight=WEIGHTS))


def test_returned_arrays_survive_a_lost_worker(client, tmp_path):
    model = KMeans(12, max_iter=2).fit(store(tmp_path / "x", X))
    found = distgpu.nearest(da.from_array(X, chunks=300), X[:9])
    before = set(client.nthreads())
    holder = next(worker for worker, keys in client.has_what().items() if keys)
    client.run(lambda: __import__("os")._exit(1), workers=[holder], on_error="ignore")
    assert_same_fit(model, KMeans(12, max_iter=2).fit(X))
    assert_same_arrays(found, distgpu.nearest(X, X[:9]))
    wait_for_replacement(client, before)


@pytest.mark.parametrize("count", [1, WORKERS])
def test_a_job_leaves_only_its_results_on_the_workers(client, count, monkeypatch, tmp_path):
    with shards(count, monkeypatch):
        model = KMeans(12, max_iter=2).fit(store(tmp_path / "x", X))
    assert eventually(lambda: tasks_held(client) == 2 * count)
    assert eventually(lambda: shards_alive(client) == 0)
    del model
    assert eventually(lambda: tasks_held(client) == 0)


@pytest.mark.parametrize("count", [1, WORKERS])
@pytest.mark.parametrize(
    "job", [KMeans(12).fit, lambda rows: distgpu.nearest(rows, X[:9])], ids=["fit", "nearest"]
)
def test_a_failed_job_leaves_nothing_on_the_workers(client, count, job, monkeypatch, tmp_path):
    path = store(tmp_path / "x", np.vstack([X[1:], [[np.nan] * 3]]).astype(X.dtype))
    # The error stays in hand, as it does in a notebook, and its traceback with it.
    with shards(count, monkeypatch), pytest.raises(ValueError, match="row 1,999") as error:
        job(path)
    assert eventually(lambda: tasks_held(client) == 0)
    assert eventually(lambda: shards_alive(client) == 0)
    assert error.traceback


@pytest.mark.parametrize("form", ["path", "dask"])
def test_calls_from_tasks_that_fill_the_cluster_do_not_deadlock(client, form, tmp_path):
    path = store(tmp_path / "x", X)

    def fit_and_save(rows, target):
        rows = path if form == "path" else da.from_array(rows, chunks=300)
        model = KMeans(4, max_iter=2).fit(rows)
        model.save(target)
        return model.transform(rows).compute(scheduler="threads")

    threads = sum(client.nthreads().values())
    futures = [client.submit(fit_and_save, X, tmp_path / f"{task}") for task in range(threads)]
    expected = KMeans(4, max_iter=2).fit(X)
    for task, future in enumerate(futures):
        assert_array_equal(future.result(timeout=120), expected.transform(X))
        assert_same_fit(distgpu.load(tmp_path / f"{task}"), expected)


def test_a_task_that_is_given_rows_held_by_the_cluster_is_refused(client):
    persisted = da.from_array(X, chunks=300).persist()
    future = client.submit(
        lambda rows: distgpu.nearest(pickle.loads(rows), X[:4]), pickle.dumps(persisted)
    )
    with pytest.raises(ValueError, match="inside a Dask task"):
        future.result(timeout=60)


def test_a_numpy_array_is_sent_only_where_that_pays(client, monkeypatch):
    with running_on(0):
        expected = KMeans(12, max_iter=2).fit(X)
    # This process stands in for a slow one, in which the job would take hours.
    monkeypatch.setattr(placement, "count_gpus", lambda: 0)
    monkeypatch.setattr(placement, "CPU_COUNT", 1e-9)
    with running_on(WORKERS):
        model = KMeans(12, max_iter=2).fit(X)
    assert isinstance(model.labels_, np.ndarray)
    assert_same_fit(model, expected)

    monkeypatch.setattr(placement, "SEND_BYTES_A_SECOND", 1e-3)
    with running_on(0):
        KMeans(12, max_iter=2).fit(X)


def test_small_stored_rows_take_one_worker_by_default(client, tmp_path):
    with dask.config.set({"distgpu": {}}), running_on(1):
        distgpu.nearest(store(tmp_path / "x", X), X[:9])


def test_settings_are_read_in_the_client(client):
    def set_backend(value):
        dask.config.set({"distgpu.backend": value})

    rows, events = da.from_array(X), []
    client.run(set_backend, "unknown")
    try:
        with dask.config.set({"distgpu.backend": "cpu"}), progress.listening(events.append):
            model = KMeans(4, max_iter=2).fit(rows)
            matrix = model.transform(rows)
        assert_array_equal(matrix.min(axis=1), model.distances_)
    finally:
        client.run(set_backend, "auto")
    assert events[0] == (f"{WORKERS} workers, CPU",)


def test_a_lone_worker_reports_its_rounds(client):
    events = []
    with dask.config.set({"distgpu.min-task-time": "1h"}), progress.listening(events.append):
        KMeans(12, max_iter=3, tol=0).fit(da.from_array(X))
    assert [event[:3] for event in events[-3:]] == [("rounds", done, 3) for done in (1, 2, 3)]


def test_saving_after_the_client_has_closed_says_so(scheduler_address, tmp_path):
    with Client(scheduler_address):
        model = KMeans(3).fit(da.from_array(gaussian(100)))
    with pytest.raises(ValueError, match="while that client is the current one"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def _weighted_sum(table):
    return table.fold(lambda block: int((block.values[:, 0] * block.weights).sum()), add), None


def test_two_held_inputs_may_have_one_name(client):
    values = np.arange(600.0)
    rows, weights = (
        as_input(da.from_array(array, 200).persist() + 1, "X", array.ndim)
        for array in (values[:, None], values)
    )
    job = Job(rows, EUCLIDEAN, FLOAT64, Work(1, (), 0), weights)
    assert run(job, _weighted_sum)[0] == ((values + 1) ** 2).sum()
