"""Snapshots take no more than their share of a job's time, by a clock that the test moves."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from distgpu.runtime import snapshots
from distgpu.runtime.peers import Peers

SHARE = 0.05


class Count(NamedTuple):
    model: np.ndarray
    steps: int = 0
    done: bool = False


class TimedKeeper:
    checks_data, is_in_process, share = False, True, SHARE

    def __init__(self, cost):
        self.now, self._cost, self.kept = 0.0, cost, []

    def monotonic(self):
        return self.now

    def recall(self, digest):
        return {}

    def ask(self, method, size, *rest):
        return snapshots.keeping_seconds(size)

    def keep(self, snapshot):
        self.now += self._cost
        self.kept.append((self.now, snapshot["Count"]))


@pytest.fixture
def run(monkeypatch):
    def run(steps, step_seconds, snapshot_seconds, model_bytes=8, shelf_bytes=0):
        keeper = TimedKeeper(snapshot_seconds)
        monkeypatch.setattr(snapshots, "time", keeper)

        def step(state):
            keeper.now += step_seconds
            return state._replace(steps=state.steps + 1, done=state.steps + 1 == steps)

        def store():
            keeper.now += shelf_bytes / 1e8
            return 0

        shelves = SimpleNamespace(size=shelf_bytes, store=store) if shelf_bytes else None
        model = np.broadcast_to(np.uint8(0), model_bytes)
        loops = snapshots.Snapshots(SimpleNamespace(), Peers(), keeper)
        loops.iterate(Count, lambda: Count(model), step, shelves=shelves)
        return keeper

    return run


@pytest.mark.parametrize("step_seconds", [0.01, 0.7, 20])
@pytest.mark.parametrize("snapshot_seconds", [0.001, 0.03, 0.4])
def test_snapshots_keep_to_their_share(run, step_seconds, snapshot_seconds):
    keeper = run(5000, step_seconds, snapshot_seconds)
    assert len(keeper.kept) * snapshot_seconds <= SHARE * keeper.now
    # They also come about as often as that allows, and the last one holds the result.
    gaps = np.diff([0, *(moment for moment, _ in keeper.kept)])
    assert gaps.max() <= 2.2 * max(snapshot_seconds, 0.025) / SHARE + step_seconds
    assert keeper.kept[-1][1]["done"]


def test_storing_shelves_counts_toward_the_share(run):
    keeper = run(5000, 1, 0, shelf_bytes=10**9)
    assert 0 < len(keeper.kept) * 10 <= SHARE * keeper.now


def test_a_short_job_takes_none(run):
    assert not run(90, 0.01, 0.001).kept


def test_a_large_model_waits_until_it_is_affordable(run):
    assert not run(30, 1, 1, model_bytes=200_000_000).kept
