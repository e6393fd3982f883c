"""A job that is stopped from outside ends, and its workers let go of its rows."""

import os
import signal
import sys
from concurrent.futures import CancelledError

import dask.config
import pytest
from distributed import Client, Future

from tests.faults import traps
from tests.faults.fleet import PATIENCE, end, spawn
from tests.faults.jobs import (
    SETTINGS,
    assert_workers_are_freed,
    fit,
    in_background,
    undisturbed,
)
from tests.faults.traps import work_on
from tests.oracles import assert_same_fit

INTERRUPTED = 130


def _fit_as_a_client(address, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client(address) as client, dask.config.set(SETTINGS):
        try:
            fit(path)
        except KeyboardInterrupt:
            # As in a notebook, the client lives on and so does the traceback.
            assert_workers_are_freed(client)
            sys.exit(INTERRUPTED)


@pytest.mark.parametrize("moment", [traps.READ, traps.ROUND])
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_a_signal_to_the_client(fleet, set_trap, path, sent, moment):
    # The trap is never released, so the job can only end by being stopped.
    trap = set_trap(moment, work_on)
    process = spawn(_fit_as_a_client, fleet.address, path)
    try:
        fleet.victim_of(trap)
        os.kill(process.pid, sent)
        process.join(PATIENCE)
        assert process.exitcode == (INTERRUPTED if sent == signal.SIGINT else -sent)
    finally:
        end(process)
    assert_workers_are_freed(fleet.client)


def _cancel(client, other):
    client.cancel([Future(key, client) for key in list(client.futures)])


def _cancel_one_from_outside(client, other):
    keys = other.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
    other.cancel([Future(keys[0], other)], force=True)


STOPS = {
    "close": (lambda client, other: client.close(), ConnectionError, "client has closed"),
    "cancel": (_cancel, CancelledError, "cancelled through Dask"),
    "cancel by another client": (_cancel_one_from_outside, CancelledError, "through Dask"),
}


@pytest.mark.parametrize("stop", STOPS)
def test_a_job_is_stopped_through_dask(fleet, client, set_trap, path, stop):
    act, error, reason = STOPS[stop]
    trap = set_trap(traps.ROUND, work_on, 3)
    outcome = in_background(fit, path)
    fleet.victim_of(trap)
    act(client, fleet.client)
    with pytest.raises(error, match=reason):
        outcome()
    assert_workers_are_freed(fleet.client)


def test_a_restart_of_the_cluster_ends_the_job(fleet, client, set_trap, path):
    trap = set_trap(traps.ROUND, work_on, 3)
    outcome = in_background(fit, path)
    fleet.victim_of(trap)
    client.restart(wait_for_workers=False)
    with pytest.raises(CancelledError, match="cluster was restarted"):
        outcome()
    fleet.resize(1)
    assert_same_fit(fit(path), undisturbed())
