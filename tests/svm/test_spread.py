"""Workers, memory, the cache and faults change no bit of an SVC."""

import os

import dask.array as da
import dask.config
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

from distgpu import SVC
from distgpu.runtime import progress
from distgpu.runtime.jobs import preview
from distgpu.svm.smo import Solver
from tests.faults import traps
from tests.faults.fleet import Fleet
from tests.faults.jobs import SETTINGS, Events
from tests.oracles import assert_same_arrays
from tests.peaks import measuring
from tests.shelved_jobs import limited
from tests.svm.helpers import classes, outcome


class Stopped(Exception):
    pass


def interrupt(monkeypatch, model, X, y, rounds):
    """Leave a checkpoint from the middle of a pair."""
    step, left = Solver.step, iter(range(rounds))

    def failing(*args):
        if next(left, None) is None:
            raise Stopped
        return step(*args)

    with monkeypatch.context() as patch, dask.config.set({"distgpu.snapshot-share": 1e12}):
        patch.setattr(Solver, "step", failing)
        with pytest.raises(Stopped):
            model.fit(X, y)


def test_three_workers_give_the_same_and_resume_what_one_began(client, monkeypatch, tmp_path):
    (X, y), events = classes(900, 5, np.float32), Events()
    y = np.array(list("abcde"), object)[y]
    model, lazy = SVC(checkpoint=tmp_path), da.from_array(X, (170, -1))
    expected = outcome(SVC().fit(X, y), X)
    interrupt(monkeypatch, model, X, y, rounds=3)
    with progress.listening(events.append):
        model.fit(lazy, da.from_array(y, 400))
    assert events.worker_counts == [3] and progress.RESUMING in events
    assert_same_arrays(outcome(model, lazy), expected)


@pytest.mark.skipif(not os.getenv("DISTGPU_SLOW_TESTS"), reason="set DISTGPU_SLOW_TESTS=1")
def test_a_worker_may_die(tmp_path):
    (X, y), events = classes(1500, 5, np.float32), Events()
    expected = outcome(SVC().fit(X, y), X)
    trap = traps.Trap(tmp_path, "distgpu.svm.training._solve", traps.die, call=2, rank=1)
    settings = dask.config.set(SETTINGS | {"distgpu.snapshot-share": 1e12})
    with settings, Fleet() as fleet:
        fleet.resize(3)
        fleet.client.run(trap.set)
        with Client(fleet.address), progress.listening(events.append):
            model = SVC().fit(da.from_array(X, (400, -1)), y)
    assert events.worker_counts[:2] == [3, 2]
    assert_same_arrays(outcome(model, X), expected)


@pytest.mark.parametrize("k", [2, 3])
def test_a_failed_fit_resumes_within_a_pair(backend, monkeypatch, tmp_path, k):
    (X, y), model = classes(1200, k, np.float32), SVC(checkpoint=tmp_path)
    expected, start, begun = outcome(SVC().fit(X, y), X), Solver.start, []
    interrupt(monkeypatch, model, X, y, rounds=3)
    monkeypatch.setattr(Solver, "start", lambda *args: begun.append(args) or start(*args))
    assert_same_arrays(outcome(model.fit(X, y), X), expected)
    assert len(begun) == len(model.intercept_) - 1
    # Other labels on the same rows are another job.
    assert_array_equal(model.fit(X, y[::-1]).dual_coef_, SVC().fit(X, y[::-1]).dual_coef_)


@pytest.mark.parametrize(("k", "width"), [(2, 6), (4, 300)])
def test_the_least_memory_is_enough_and_gives_the_same(k, width):
    (X, y), model = classes(2000, k, np.float32, width), SVC()
    with dask.config.set({"distgpu.backend": "cpu"}):
        expected, lazy = outcome(model.fit(X, y), X[:50]), da.from_array(X, (300, -1))
        least = preview(model.job_for_fit(lazy, y))["this process"][1].least_bytes
        with limited(least - 1), pytest.raises(MemoryError, match="trains a pair of classes"):
            model.fit(lazy, y)
        with limited(least), measuring() as peak:
            model.fit(lazy, y)
        assert peak[0] <= least
        assert_same_arrays(outcome(model, X[:50]), expected)
        assert_array_equal(model.decision_function(X)[7:50], expected[-2][7:])


def test_planning_a_linear_model_s_predictions_holds_no_rows():
    X, y = da.zeros((100_000, 1000), dtype=np.float32), np.arange(100_000) % 2
    with measuring() as peak:
        SVC(kernel="linear").as_if_fitted(X, y).job_for_predict(X)
    assert peak[0] < X.nbytes / 10


def test_a_linear_model_s_normals_take_no_copy_of_its_vectors():
    X, y = classes(300, 2, np.float32, 4000)
    model = SVC(kernel="linear").fit(X, y)
    with measuring() as peak:
        normals = model.coef_
    assert peak[0] < model.support_vectors_.nbytes
    assert_allclose(normals, model.dual_coef_ @ model.support_vectors_, atol=1e-12)
