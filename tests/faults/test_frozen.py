"""Workers and schedulers that stop answering. A job goes on without them, or says why it cannot."""

import os
import signal

import dask.array as da
import dask.config
import psutil
import pytest
from distributed import Client, futures_of, wait

from distgpu.runtime import keeper, watch
from tests.faults import traps
from tests.faults.fleet import Fleet, end, eventually
from tests.faults.jobs import X, assert_workers_are_freed, fit, in_background, undisturbed
from tests.faults.traps import freeze, hang, work_on
from tests.oracles import assert_same_fit

TIMEOUT = 2


@pytest.fixture
def impatient(client, path, monkeypatch):
    """A short timeout, once the workers have been through their slow first job."""
    fit(path)
    # Here the scheduler is healthy, however long a busy machine keeps it waiting.
    listing = watch.Watch.workers

    def patiently(self, now=False):
        with monkeypatch.context() as patch:
            patch.setattr(self, "timeout", 60)
            return listing(self, now)

    monkeypatch.setattr(watch.Watch, "workers", patiently)
    with dask.config.set({"distgpu.worker-timeout": TIMEOUT}):
        yield


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_freezes_in_a_round(fleet, client, impatient, set_trap, events, path, rank):
    trap = set_trap(traps.ROUND, freeze, 5, rank)
    model = fit(path, max_iter=7)
    assert f"worker {fleet.victim_of(trap)} did not answer for {TIMEOUT} s" in events.setbacks
    assert not {1, 2, 3} & set(events.last_rounds)
    fleet.thaw()
    assert_same_fit(model, undisturbed(max_iter=7))
    del model
    assert_workers_are_freed(client)


def test_a_worker_is_frozen_before_the_job(fleet, impatient, events, path):
    fleet.freeze(min(fleet.workers))
    assert_same_fit(fit(path), undisturbed())
    assert max(events.worker_counts) <= 2


@pytest.mark.parametrize("workers", [1])
def test_the_only_worker_freezes_and_thaws(fleet, impatient, set_trap, events, path, monkeypatch):
    monkeypatch.setattr(watch, "EMPTY_TIMEOUTS", 60)
    trap = set_trap(traps.ROUND, freeze, 5)
    outcome = in_background(fit, path)
    frozen = psutil.Process(fleet.workers[fleet.victim_of(trap)].pid)
    eventually(lambda: events.setbacks and frozen.status() == psutil.STATUS_STOPPED)
    fleet.thaw()
    assert_same_fit(outcome(), undisturbed())
    assert not {1, 2, 3, 4} & set(events.last_rounds)


@pytest.mark.parametrize("workers", [1])
@pytest.mark.parametrize("moment", [traps.SURVEY, traps.ROUND], ids=["before", "during"])
def test_the_only_worker_stays_frozen(impatient, set_trap, path, moment, monkeypatch):
    monkeypatch.setattr(watch, "EMPTY_TIMEOUTS", 0.5)
    set_trap(moment, freeze)
    with pytest.raises(TimeoutError, match=r"no worker that could .*: worker \S+ does not answer"):
        fit(path)


def test_a_worker_that_answers_but_is_stuck_is_left_out(
    fleet, impatient, set_trap, events, path, monkeypatch
):
    monkeypatch.setattr(watch, "STALL_TIMEOUTS", 1)
    trap = set_trap(traps.ROUND, hang, 5, 1)
    assert_same_fit(fit(path), undisturbed())
    assert f"worker {fleet.victim_of(trap)} got nothing done for {TIMEOUT} s" in events.setbacks
    assert events.worker_counts[-1] <= 2


def test_a_worker_that_dask_has_paused_is_left_out(fleet, client, events, path):
    def pause(dask_worker):
        dask_worker.status = type(dask_worker.status).paused

    client.run(pause, workers=[paused := min(fleet.workers)])
    try:
        assert_same_fit(in_background(fit, path)(), undisturbed())
    finally:
        fleet.kill(paused)
    assert events.worker_counts == [2]


@pytest.mark.parametrize("workers", [2])
@pytest.mark.parametrize("is_removed", [False, True], ids=["for good", "until Dask removes it"])
def test_a_frozen_worker_holds_the_input(fleet, impatient, events, is_removed, monkeypatch):
    wait(rows := (da.from_array(X, chunks=-1) + 0).persist())
    ((holder,),) = fleet.client.who_has(futures_of(rows)).values()
    fleet.freeze(holder)
    if is_removed:
        outcome = in_background(fit, rows)
        eventually(lambda: events.setbacks)
        fleet.kill(holder)
        assert_same_fit(outcome(), undisturbed())
    else:
        monkeypatch.setattr(keeper, "MOST_SETBACKS", 1)
        with pytest.raises(RuntimeError, match="did not answer"):
            fit(rows)


def test_a_save_that_waits_for_a_frozen_worker_ends(
    impatient, set_trap, path, tmp_path, monkeypatch
):
    model = fit(path)
    monkeypatch.setattr(watch, "STALL_TIMEOUTS", 0.5)
    set_trap(traps.WRITE, freeze)
    with pytest.raises(TimeoutError, match=r"worker \S+ has not answered"):
        model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_the_scheduler_is_lost(new_trap, path, fate):
    trap, watches = new_trap(traps.ROUND, work_on, 3), []
    traps.before("distgpu.runtime.watch.Watch.__enter__", watches.append)
    with Fleet() as fleet, Client(fleet.address) as client:
        fleet.add()
        client.run(trap.set)
        outcome = in_background(fit, path)
        fleet.victim_of(trap)
        if fate == "killed":
            end(fleet.scheduler)
        else:
            watches[0].timeout = TIMEOUT
            os.kill(fleet.scheduler.pid, signal.SIGSTOP)
        reason = "the connection closed" if fate == "killed" else "it did not answer"
        try:
            with pytest.raises(ConnectionError, match=f"lost its Dask scheduler: {reason}"):
                outcome()
        finally:
            fleet.thaw()
        if fate == "frozen":
            assert_workers_are_freed(client)
