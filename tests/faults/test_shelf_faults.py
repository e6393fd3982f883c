"""A graph's build that loses a worker or its run repeats little, and ends in the same graph."""

import os

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr

from distgpu.runtime import progress
from distgpu.runtime.job import Tier
from tests.faults.fleet import PATIENCE, end, spawn
from tests.faults.jobs import SETTINGS, assert_workers_are_freed
from tests.faults.traps import die
from tests.oracles import assert_same_arrays, gaussian, store
from tests.shelved_jobs import METHODS, X, build, least_limit, limited, plans, rounds, undisturbed

JOIN, SEARCH = "distgpu.neighbors.descent._join", "distgpu.neighbors.dense._search"


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "x", X, compressors=None)


def last_stages(events):
    last = max(at for at, event in enumerate(events) if isinstance(event, progress.Placed))
    return [(event.stage, event.done) for event in events[last + 1 :]]


@pytest.mark.parametrize("workers", [4])
@pytest.mark.parametrize("method", METHODS)
def test_four_workers_at_their_least_limit_and_one_killed_give_the_one_worker_graph(
    fleet, client, set_trap, events, path, method
):
    set_trap(JOIN if method == "nn_descent" else SEARCH, die, call=2, rank=2)
    with limited(least_limit(path, method)):
        assert all(plan.tier is not Tier.DEVICE for plan in plans(path, method))
        found = build(path, method)
    assert events.worker_counts == [4, 3]
    assert ("cells", 0) not in last_stages(events)  # it went on from a snapshot
    assert bool(rounds(events)) == (method == "nn_descent")
    assert_same_arrays(found, undisturbed(method))
    del found
    assert_workers_are_freed(client)


@pytest.mark.skipif(not os.getenv("DISTGPU_SLOW_TESTS"), reason="takes minutes")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("workers", [4])
@pytest.mark.parametrize("method", METHODS)
def test_four_workers_under_a_quarter_of_the_data_and_one_killed_give_the_one_worker_graph(
    fleet, client, set_trap, events, tmp_path, method
):
    # Neighbours are near in row order too, which keeps the traffic down.
    points = np.repeat(gaussian(1300, 6), 30, axis=0) + 0.3 * gaussian(39_000, 6, seed=3)
    rows = points.astype(float) @ np.linalg.qr(gaussian(64, 6))[0].T
    path = store(tmp_path / "x", rows, 500, compressors=None)
    with dask.config.set({"distgpu.min-task-time": "1d", "distgpu.snapshot-share": None}):
        expected = build(path, method, out=tmp_path / "one")
    set_trap(JOIN if method == "nn_descent" else SEARCH, die, call=5, rank=2)
    with limited(rows.nbytes // 4), dask.config.set({"distgpu.snapshot-share": 0.2}):
        assert_same_arrays(build(path, method), expected)
    assert events.worker_counts == [1, 4, 3]


def test_shelves_too_large_for_the_client_start_again(client, set_trap, events, path, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.shelf_keeper.CLIENT_BYTES", 1000)
    set_trap(JOIN, die, rank=1)
    assert_same_arrays(build(path), undisturbed())
    assert events.worker_counts == [3, 2]
    assert ("cells", 0) in last_stages(events)


def _build_and_die(trap, path, options):
    trap.set()
    with dask.config.set(SETTINGS):
        build(path, **options)


@pytest.mark.parametrize("option", ["checkpoint", "out"])
def test_a_killed_run_resumes_on_more_workers(client, new_trap, events, path, option, tmp_path):
    options = {option: tmp_path / "runs" / "graph"}
    process = spawn(_build_and_die, new_trap(JOIN, die), path, options)
    process.join(PATIENCE)
    end(process)
    assert_same_arrays(build(path, **options), undisturbed())
    assert progress.RESUMING in events
    assert ("cells", 0) not in last_stages(events)
    assert len(list((tmp_path / "runs").iterdir())) == 1
    assert len(list(options[option].iterdir())) == (1 if option == "checkpoint" else 3)


@pytest.mark.parametrize("share", [1e12, 1e-12], ids=["a snapshot", "the output"])
def test_a_worker_may_be_lost_as_it_writes(client, set_trap, events, path, share, tmp_path):
    set_trap("distgpu.formats.saved.RowTarget.write", die, call=2, rank=0)
    with dask.config.set({"distgpu.snapshot-share": share}):
        found = build(path, "exact", out=tmp_path / "runs" / "out")
    assert_same_arrays(found, undisturbed("exact"))
    assert events.worker_counts == [3, 2]
    assert [entry.name for entry in (tmp_path / "runs").iterdir()] == ["out"]


def test_results_outlive_their_workers(fleet, client):
    found = build(da.from_array(X, chunks=(700, -1)).persist())
    fleet.kill(next(iter(fleet.workers)))
    assert_same_arrays(found, undisturbed())


def test_lost_results_are_not_rebuilt_from_changed_rows(fleet, client, path):
    _, indices = build(path, "exact")
    zarr.open_array(path)[7] = 9
    fleet.kill(next(iter(fleet.workers)))
    with pytest.raises(ValueError, match="changed while the job was reading them, or since"):
        indices.compute()
