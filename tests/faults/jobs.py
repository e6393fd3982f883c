"""The job that the faults are aimed at, and what can be seen of how it went."""

import gc
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from threading import Thread
from unittest.mock import patch

import dask.config
import numpy as np

from distgpu import KMeans
from distgpu.runtime import progress
from distgpu.runtime.block import Block
from distgpu.runtime.jobs import preview
from distgpu.runtime.shard import Shard
from tests.faults.fleet import PATIENCE, eventually
from tests.oracles import gaussian

X = gaussian(3000, 4)
WEIGHTS = np.random.default_rng(1).uniform(0, 5, len(X))
ROUNDS = 8
SETTINGS = {"distgpu.min-task-time": 0, "distgpu.snapshot-share": 1e12}
"""Use every worker, and take a snapshot after every round."""


def fit(rows, weights=None, **options):
    options = {"n_clusters": 12, "max_iter": ROUNDS, "tol": 0} | options
    return KMeans(**options).fit(rows, sample_weight=weights)


@cache
def undisturbed(weighted=False, **options):
    with progress.listening(None), dask.config.set({"distgpu": {}}):
        return fit(X, WEIGHTS if weighted else None, **options)


def in_background(function, *args, **options):
    """Returns a function that waits for the outcome."""
    return partial(start_thread(partial(function, *args, **options)).result, PATIENCE)


def start_thread(function):
    """Unlike a pool's, this thread does not keep the process alive if it hangs."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future


class Events(list):
    @property
    def setbacks(self):
        return [event.reason for event in self if isinstance(event, progress.SetBack)]

    @property
    def worker_counts(self):
        places = (event.devices for event in self if isinstance(event, progress.Placed))
        return [int(place.split()[0]) for place in places if not place.startswith("this")]

    @property
    def last_rounds(self):
        """The rounds of the last attempt."""
        rounds = []
        for event in self:
            if not isinstance(event, progress.Advanced):
                rounds = []
            elif event.stage.endswith("rounds"):
                rounds.append(event.done)
        return rounds


def assert_workers_are_freed(client):
    def are_freed():
        if remains := any(client.run(_remains).values()):
            gc.collect()  # results that were dropped here, but not rows there, may wait for this
        return not remains

    eventually(are_freed)


def _remains(dask_worker):
    if dask_worker.state.tasks or getattr(dask_worker.extensions.get("distgpu"), "_members", None):
        return True
    return any(type(item) in (Shard, Block) for item in gc.get_objects())


def plans(rows):
    """By worker, the plan that `fit` would have now."""
    jobs = []

    def stop(job, *args, **options):
        jobs.append(job)
        raise InterruptedError

    with patch("distgpu.kmeans.estimator.run", stop), suppress(InterruptedError):
        fit(rows, WEIGHTS)
    with progress.listening(None):
        return [plan for _, plan in preview(*jobs).values()]


@contextmanager
def streaming(rows):
    """Set a memory limit at which no worker can keep all its rows."""
    least = max(plan.least_bytes for plan in plans(rows))
    with dask.config.set({"distgpu.memory-limit": least + 4000}):
        assert all(plan.resident_rows < plan.rows for plan in plans(rows))
        yield
