"""Jobs share a cluster, and ask little of its scheduler and their client."""

from collections import Counter

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from distributed.diagnostics.plugin import SchedulerPlugin
from numpy.testing import assert_array_equal

import distgpu
from distgpu import knn_graph
from distgpu.runtime import progress
from distgpu.runtime.local_cluster import LOOPBACK
from distgpu.runtime.memory import Room
from tests.faults import traps
from tests.faults.fleet import eventually
from tests.faults.jobs import (
    WEIGHTS,
    X,
    assert_workers_are_freed,
    fit,
    in_background,
    plans,
    undisturbed,
)
from tests.faults.traps import work_on
from tests.oracles import assert_same_arrays, assert_same_fit, gaussian, store

WAITING = progress.Advanced("waiting for another job's memory")


@pytest.mark.parametrize("clients", [1, 2])
def test_a_job_runs_past_one_that_is_busy(fleet, client, set_trap, events, path, clients):
    trap = set_trap(traps.ROUND, work_on, 3)
    first = in_background(fit, path)
    fleet.victim_of(trap)
    with (client if clients == 1 else fleet.client).as_current():
        assert_same_fit(fit(path, WEIGHTS), undisturbed(weighted=True))
    trap.release()
    assert_same_fit(first(), undisturbed())
    assert events.worker_counts == [3, 3]


def _leave_room_for_one_job(client, path):
    size = 1.2 * max(plan.least_bytes for plan in plans(path))
    backend_is_cpu = not plans(path)[0].host_bytes
    room = Room(size, size if backend_is_cpu else np.inf)
    client.run(traps.patch, "distgpu.runtime.desk.measure_room", lambda *_: room)


def test_a_job_waits_for_the_memory_of_another(fleet, client, set_trap, events, path):
    _leave_room_for_one_job(client, path)
    trap = set_trap(traps.ROUND, work_on, 3)
    first = in_background(fit, path)
    fleet.victim_of(trap)
    second = in_background(fit, path, WEIGHTS)
    eventually(lambda: WAITING in events)
    trap.release()
    assert_same_fit(first(), undisturbed())
    assert_same_fit(second(), undisturbed(weighted=True))


@pytest.mark.parametrize("is_tight", [False, True], ids=["ample memory", "memory for one"])
def test_jobs_that_start_together_all_end(client, events, path, is_tight):
    if is_tight:
        _leave_room_for_one_job(client, path)
    outcomes = [in_background(fit, path, random_state=seed) for seed in range(4)]
    for seed, outcome in enumerate(outcomes):
        assert_same_fit(outcome(), undisturbed(random_state=seed))
    assert not events.setbacks
    del outcomes, outcome
    assert_workers_are_freed(client)


def test_workers_that_are_threads(events, tmp_path, monkeypatch):
    monkeypatch.setattr("distributed.comm.inproc.global_manager._ip", LOOPBACK)
    # Large enough that arrays travel beside their pickles, and so are shared between the threads.
    rows, options = gaussian(3000, 200), {"n_clusters": 300, "max_iter": 3}
    expected, path = fit(rows, **options), store(tmp_path / "x", rows)
    graph = knn_graph(narrow := gaussian(3000, 3), 5, method="nn_descent")
    monkeypatch.setattr("distgpu.runtime.placement._sending_seconds", lambda job: 0)
    ports = {"dashboard_address": f"{LOOPBACK}:0", "worker_dashboard_address": f"{LOOPBACK}:0"}
    with (
        LocalCluster(n_workers=3, threads_per_worker=1, processes=False, **ports) as cluster,
        Client(cluster),
    ):
        assert_same_fit(fit(path, **options), expected)
        assert_same_fit(fit(da.from_array(rows, chunks=700).persist(), **options), expected)
        # Workers that wait for one another must hold no lock that their process shares.
        found = in_background(knn_graph, da.from_array(narrow), 5, method="nn_descent")()
        assert_array_equal(found.indices, graph.indices)
    assert events.worker_counts == [3, 3, 3]


class _Census(SchedulerPlugin):
    name = "census"

    def __init__(self):
        self.keys = set()

    def transition(self, key, *args, **details):
        self.keys.add(key)


def tasks_of(client, job):
    assert_workers_are_freed(client)
    client.register_plugin(_Census())
    try:
        job()
        return client.run_on_scheduler(
            lambda dask_scheduler: len(dask_scheduler.plugins["census"].keys)
        )
    finally:
        client.unregister_scheduler_plugin("census")


def test_rounds_take_no_tasks(client, path):
    one, many = (tasks_of(client, lambda n=n: fit(path, max_iter=n)) for n in (1, 20))
    assert 0 < one == many


def test_stored_chunks_take_no_tasks(client, tmp_path):
    def tasks(chunks):
        # Only the first chunk has a file, since writing them all would take long.
        place, size = tmp_path / f"{chunks}", 100_000 // chunks
        array = zarr.create_array(place, shape=(100_000, 4), chunks=(size, 4), dtype=X.dtype)
        array[:1] = X[:1]
        rows = distgpu.open(place, missing_chunks="fill")
        return tasks_of(client, lambda: distgpu.nearest(rows, X[:9]))

    assert 0 < tasks(100_000) == tasks(10)


def test_a_dask_array_of_very_many_chunks(client):
    rows, found = gaussian(20_000, 4), []
    lazy = da.from_array(rows, chunks=(1, 4)) + 0
    assert tasks_of(client, lambda: found.extend(distgpu.nearest(lazy, X[:9]))) < 20
    assert_same_arrays(found, distgpu.nearest(rows, X[:9]))


def test_rounds_send_nothing_large_through_the_client(client, tmp_path):
    path, sizes = store(tmp_path / "x", gaussian(3000, 200)), Counter()
    for name in ("unpack", "packed_bytes"):
        traps.before(
            f"distgpu.runtime.attempt.{name}",
            lambda frames: sizes.update(all=sum(len(getattr(f, "data", f)) for f in frames)),
        )

    def traffic(rounds):
        sizes.clear()
        with dask.config.set({"distgpu.snapshot-share": 1e-9}):
            model = fit(path, n_clusters=100, max_iter=rounds)
        assert model.n_iter_ == rounds
        return sizes["all"] / model.cluster_centers_.nbytes

    assert 1 <= traffic(8) < traffic(1) + 0.5
