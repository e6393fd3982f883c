"""Graphs and duplicates, as jobs that keep shelves."""

from functools import cache

import dask.config
import numpy as np

from distgpu.backend.metrics import DISTANCES
from distgpu.neighbors import jobs
from distgpu.neighbors.book import Goal
from distgpu.runtime.inputs import as_input
from distgpu.runtime.jobs import checkpoint_for, preview
from distgpu.runtime.progress import listening
from distgpu.runtime.shelved_jobs import Output, run_shelved
from tests.oracles import gaussian

K = 8


def job_of(rows, method="nn_descent", k=K, metric="euclidean", recall=0.99):
    """The job, and its algorithm with its arguments. One method is "duplicates"."""
    rows = as_input(rows, "X")
    if method == "duplicates":
        goal = Goal(DISTANCES["cosine"], 1, "nn_descent", recall, 0, True)
        return jobs.duplicates_job(rows, goal), jobs.find_earlier, goal, 0.95
    goal = Goal(DISTANCES[metric], k, method, recall, 0)
    return jobs.graph_job(rows, goal), jobs.build_graph, goal


def build(rows, method="nn_descent", *, checkpoint=None, out=None, **options):
    """The two per-row arrays of a graph, or of a search for duplicates."""
    job, *call = job_of(rows, method, **options)
    checkpoint = checkpoint_for(checkpoint, job, {"method": method} | options)
    output = Output(out, None, "graph", {}, ("distances", "indices"), lambda value: value._asdict())
    return run_shelved(job, *call, checkpoint=checkpoint, output=output)[1]


def embedded(count, width, dimension=8):
    """Rows with few dimensions of their own, which cells and NN-descent get a grip on."""
    return gaussian(count, dimension) @ np.linalg.qr(gaussian(width, dimension))[0].T


def rounds(events):
    return [event.done for event in events if getattr(event, "stage", "").startswith("NN-descent")]


def plans(rows, method="nn_descent", **options):
    return [plan for _, plan in preview(job_of(rows, method, **options)[0]).values()]


def least_limit(rows, method="nn_descent"):
    return max(plan.least_bytes for plan in plans(rows, method))


def limited(size):
    return dask.config.set({"distgpu.memory-limit": size})


def with_copies(rows):
    """Every tenth row is nearly an earlier one."""
    rows = rows.copy()
    rows[10::10] = rows[3:-7:10] * 1.01
    return rows


X = with_copies(embedded(2000, 24, 10))
METHODS = "nn_descent", "exact", "duplicates"


@cache
def undisturbed(method="nn_descent", backend="auto"):
    """From one process, with all its shelves on its device."""
    with listening(None), dask.config.set({"distgpu": {"backend": backend}}):
        return build(X, method)
