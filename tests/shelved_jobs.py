"""Graphs and duplicates, as jobs that keep shelves."""

from dataclasses import replace
from functools import cache

import dask.config
import numpy as np

import distgpu
from distgpu.neighbors.duplicates import Duplicates, duplicates_request
from distgpu.neighbors.graph import graph_request
from distgpu.neighbors.results import Request
from distgpu.runtime.jobs import preview
from distgpu.runtime.progress import listening
from tests.oracles import gaussian

K = 8


def request_of(rows, method="nn_descent", k=K, metric="euclidean"):
    """One method is "duplicates", by way of cells however few the rows are."""
    if method != "duplicates":
        return graph_request(rows, k, metric, method, 0, 0.99, 2)
    job, algorithm, (goal, threshold), parameters = duplicates_request(rows, 0.95, 0.99, 0)
    return Request(job, algorithm, (replace(goal, method="nn_descent"), threshold), parameters)


def build(rows, method="nn_descent", *, k=K, metric="euclidean", checkpoint=None, out=None):
    """The per-row arrays of a graph, or of a search for duplicates."""
    if method == "duplicates":
        found = Duplicates.from_request(request_of(rows, method), out, checkpoint, None)
    else:
        found = distgpu.knn_graph(rows, k, metric, method, out=out, checkpoint=checkpoint)
    return [getattr(found, name) for name in found.array_names]


def embedded(count, width, dimension=8):
    """Rows with few dimensions of their own, which cells and NN-descent get a grip on."""
    return gaussian(count, dimension) @ np.linalg.qr(gaussian(width, dimension))[0].T


def rounds(events):
    return [event.done for event in events if getattr(event, "stage", "").startswith("NN-descent")]


def plans(rows, method="nn_descent", **options):
    return [plan for _, plan in preview(request_of(rows, method, **options).job).values()]


def least_limit(rows, method="nn_descent"):
    return max(plan.least_bytes for plan in plans(rows, method))


def limited(size):
    return dask.config.set({"distgpu.memory-limit": size})


def with_copies(rows):
    """Every tenth row is nearly an earlier one."""
    rows = rows.copy()
    rows[10::10] = rows[3:-7:10] * 1.01
    return rows


X = with_copies(embedded(2000, 24, 6))
METHODS = "nn_descent", "exact", "duplicates"


@cache
def undisturbed(method="nn_descent", backend="auto"):
    """From one process, with all its shelves on its device."""
    with listening(None), dask.config.set({"distgpu": {"backend": backend}}):
        return build(X, method)
