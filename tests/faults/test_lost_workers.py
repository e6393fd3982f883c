"""Workers die, leave and join, and the job goes on to the same bits."""

import math
from functools import partial
from logging import CRITICAL

import dask.array as da
import dask.config
import pytest
import zarr
from distributed import Client, LocalCluster

import distgpu
from distgpu.runtime import coordinator, keeper, progress, watch
from distgpu.runtime.local_cluster import LOOPBACK
from tests.faults import traps
from tests.faults.fleet import eventually
from tests.faults.jobs import (
    ROUNDS,
    WEIGHTS,
    X,
    assert_workers_are_freed,
    fit,
    in_background,
    streaming,
    undisturbed,
)
from tests.faults.traps import die, work_on
from tests.oracles import assert_same_arrays, assert_same_fit, store

# With two runs: where a worker dies, at which call, its rank, and the most rounds left after that.
# Only the first worker waits for a snapshot, so another may die one round ahead of it.
DEATHS = {
    "loading": (traps.LOAD, 1, 2, 2 * ROUNDS),
    "seeding": (traps.SEEDING, 1, 0, 2 * ROUNDS),
    "a round, the first worker": (traps.ROUND, 5, 0, 2 * ROUNDS - 4),
    "a round, another": (traps.ROUND, ROUNDS + 5, 1, ROUNDS - 3),
    "the overlapped exchange": (traps.OVERLAP, 5, 2, 2 * ROUNDS - 4),
    "a snapshot": (traps.SNAPSHOT, 7, 0, 2 * ROUNDS - 4),
    "between runs": (traps.RUN, 2, 0, ROUNDS),
    "labelling": (traps.LABELLING, 2, 0, 0),
    "picking up results": (traps.PICK_UP, 1, 1, 0),
}


@pytest.mark.parametrize("moment", DEATHS)
def test_a_worker_is_killed(client, set_trap, events, path, moment):
    target, call, rank, rounds_left = DEATHS[moment]
    if target == traps.OVERLAP:
        client.run(traps.patch, "distgpu.kmeans.means.OVERLAPPED_BYTES", 0)
    trap = set_trap(target, die, call, rank)
    model = fit(path, WEIGHTS, n_init=2)
    assert_same_fit(model, undisturbed(weighted=True, n_init=2))
    assert trap.victims
    assert events.setbacks
    assert events.worker_counts[-1] == 2
    assert len(events.last_rounds) <= rounds_left
    del model
    assert_workers_are_freed(client)


def test_a_worker_is_killed_while_it_is_surveyed(client, set_trap, events, path):
    set_trap(traps.SURVEY, die)
    assert_same_fit(fit(path), undisturbed())
    assert events.worker_counts == [2]


def test_a_worker_is_killed_while_rows_are_streamed(client, set_trap, events, path):
    set_trap(traps.ROUND, die, 5, 0)
    with streaming(path):
        assert_same_fit(fit(path, WEIGHTS), undisturbed(weighted=True))
    assert events.last_rounds == [5, 6, 7, 8]


def test_a_worker_is_killed_with_an_array_that_was_sent(client, set_trap, events, monkeypatch):
    expected = undisturbed()
    monkeypatch.setattr("distgpu.runtime.placement._seconds_here", lambda job: math.inf)
    set_trap(traps.ROUND, die, 5, 0)
    assert_same_fit(fit(X), expected)
    assert events.last_rounds == [5, 6, 7, 8]


@pytest.mark.parametrize("call", ["nearest", "predict", "score"])
def test_a_worker_is_killed_in_a_single_pass(client, set_trap, events, path, call):
    model = undisturbed()
    job = {
        "nearest": partial(distgpu.nearest, Y=X[:9]),
        "predict": lambda rows: [model.predict(rows)],
        "score": lambda rows: [model.score(rows, sample_weight=WEIGHTS)],
    }[call]
    set_trap(traps.LABELLING, die)
    assert_same_arrays(job(path), job(X))
    assert events.setbacks


def test_a_worker_is_killed_while_saving(client, set_trap, path, tmp_path):
    model, trap = fit(path), set_trap(traps.WRITE, die)
    model.save(tmp_path / "model")
    assert trap.victims
    assert_same_fit(distgpu.load(tmp_path / "model"), undisturbed())


@pytest.mark.parametrize("workers", [1])
@pytest.mark.parametrize("form", ["path", "persisted"])
def test_the_only_worker_is_replaced(fleet, client, set_trap, events, path, form):
    rows = path if form == "path" else (da.from_array(X, chunks=500) + 0).persist()
    set_trap(traps.ROUND, die, 5)
    outcome = in_background(fit, rows)
    eventually(lambda: events.setbacks)
    fleet.add()
    assert_same_fit(outcome(), undisturbed())
    assert events.last_rounds == [5, 6, 7, 8]


@pytest.mark.parametrize("workers", [1])
def test_a_worker_that_joins_is_used(fleet, client, set_trap, events, path, monkeypatch):
    monkeypatch.setattr(coordinator, "REGROUPING_SECONDS", -math.inf)
    # A job looks for newcomers at each snapshot, and takes those that have answered by a later one.
    asking, taking = (set_trap(traps.ROUND, work_on, call) for call in (2, 4))
    outcome = in_background(fit, path)
    fleet.victim_of(asking)
    fleet.add(2)
    rosters = []
    traps.before("distgpu.runtime.roster.Roster.candidates", lambda own, _: rosters.append(own))
    monkeypatch.setattr(watch, "TICK_SECONDS", 1e-3)  # so that its list of workers is fresh
    asking.release()
    eventually(lambda: rosters and sum(c.done() for c in rosters[0]._asked.copy().values()) == 3)
    taking.release()
    assert_same_fit(outcome(), undisturbed())
    assert events.worker_counts[0] == 1
    assert events.worker_counts[-1] == 3
    assert events.last_rounds[0] >= 3
    assert not events.setbacks


@pytest.mark.parametrize("workers", [1])
def test_a_broken_worker_that_joins_is_ignored(fleet, client, set_trap, new_trap, events, path):
    working = set_trap(traps.ROUND, work_on, 3)
    outcome = in_background(fit, path)
    first = fleet.victim_of(working)
    broken = new_trap(traps.SURVEY, traps.run_out_of_memory, times=100)
    client.run(broken.set, workers=fleet.add())
    fleet.kill(first)
    eventually(lambda: len(broken.victims) > 1)
    fleet.add()
    assert_same_fit(outcome(), undisturbed())
    assert events.worker_counts == [1, 1]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_worker_is_retired(fleet, client, set_trap, events, rank):
    rows = (da.from_array(X, chunks=500) + 0).persist()
    trap = set_trap(traps.ROUND, work_on, 5, rank)
    outcome = in_background(fit, rows)
    assert client.retire_workers([fleet.victim_of(trap)])
    assert_same_fit(outcome(), undisturbed())
    assert events.worker_counts[-1] == 2
    assert events.last_rounds[0] >= 4


@pytest.fixture
def nannied(shared_fleet):
    """A client of two workers that are started again whenever they end."""
    ports = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0", "silence_logs": CRITICAL}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **ports) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_workers_are_restarted(nannied, new_trap, events, path):
    nannied.run((trap := new_trap(traps.ROUND, work_on, 5, 0)).set)
    outcome = in_background(fit, path)
    eventually(lambda: trap.victims)
    nannied.restart_workers(list(nannied.nthreads()))
    assert_same_fit(outcome(), undisturbed())
    assert events.setbacks
    assert events.last_rounds[0] >= 5


def _deadly(chunk):
    die(None)


def test_a_job_that_kills_every_worker_ends(nannied, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_SETBACKS", 3)
    rows = da.from_array(X, chunks=1500).map_blocks(_deadly, meta=X[:0])
    with pytest.raises(RuntimeError, match=r"set back 3 times .* because .*worker"):
        fit(rows)


@pytest.mark.parametrize("workers", [1])
def test_a_job_with_no_worker_left_ends(client, set_trap, path, monkeypatch):
    trap = set_trap(traps.ROUND, die, 3)
    traps.before(
        "distgpu.runtime.keeper.JobKeeper.set_back",
        lambda *_: monkeypatch.setattr(watch, "EMPTY_TIMEOUTS", 0.005),
    )
    with pytest.raises(TimeoutError, match=r"no worker that could take this job .*: worker tcp"):
        fit(path)
    assert trap.victims


def test_a_long_pass_loses_only_its_present_leg(client, set_trap, events, path, monkeypatch):
    monkeypatch.setattr(coordinator, "leg_rows", lambda job, shares: min(job.rows.shape[0], 1024))
    held = da.from_array(X, chunks=700).persist()
    trap = set_trap(traps.LABELLING, die, call=3, rank=1)
    found = distgpu.nearest(path, X[:9])
    assert trap.victims
    assert events.worker_counts == [3, 3, 3, 2]
    with progress.listening(None):
        expected = distgpu.nearest(X, X[:9])
    assert_same_arrays(found, expected)
    assert_same_arrays(distgpu.nearest(held, X[:9]), expected)


def test_a_lost_result_is_not_rebuilt_from_rows_that_have_changed(client, fleet, tmp_path):
    path = store(tmp_path / "x", X)
    model = fit(path)
    zarr.open_array(path)[:, 0] += 1
    fleet.kill(next(worker for worker, keys in client.has_what().items() if keys))
    with pytest.raises(ValueError, match="changed while the job was reading them, or since"):
        model.labels_.compute()
