"""Answers worked out in float64 or exactly, and the checks that hold results to them."""

import math
from fractions import Fraction

import numpy as np
import zarr
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

import distgpu
from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import METRICS
from distgpu.backend.precision import precision_for
from distgpu.backend.select import get_backend

FITTED = ("cluster_centers_", "cluster_sizes_", "labels_", "distances_", "inertia_", "n_iter_")


def gaussian(rows, width=3, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width)).astype(dtype)


def store(path, rows, chunk_rows=300, **options):
    chunks = (chunk_rows, *rows.shape[1:])
    zarr.create_array(
        path, data=rows, chunks=chunks, config={"write_empty_chunks": True}, **options
    )
    return path


def unit(rows):
    rows = np.asarray(rows, float)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    rows = rows / np.where(largest > 0, largest, 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)


def true_matrix(X, Y, metric):
    X, Y = np.asarray(X, float), np.asarray(Y, float)
    if metric == "cosine":
        return 1 - unit(X) @ unit(Y).T
    if metric == "inner_product":
        return X @ Y.T
    squares = cdist(X, Y, "sqeuclidean")
    if metric == "sqeuclidean":
        return squares
    distances = np.sqrt(squares)
    # Where the squares left float64's range, hypot still gets there.
    for row, column in np.argwhere((squares < 1e-290) | (squares > 1e290)):
        distances[row, column] = math.hypot(*(X[row] - Y[column]))
    return distances


def backend_matrix(backend, X, Y, metric):
    device, precision = get_backend(backend), precision_for(X.dtype, Y.dtype)
    rows, centres = (device.prepare(device.asarray(a), METRICS[metric], precision) for a in (X, Y))
    return to_host(device.matrix(rows, centres, METRICS[metric]))


def check_nearest(backend, X, Y, metric="euclidean", methods=("auto",)):
    """Hold `nearest` to the reference distance exactly, and to float64 within the promise."""
    reference, truth = backend_matrix(backend, X, Y, metric), true_matrix(X, Y, metric)
    pick, rows = np.argmax if metric == "inner_product" else np.argmin, np.arange(len(X))
    for method in methods:
        distances, indices = distgpu.nearest(X, Y, metric, method)
        assert_array_equal(indices, pick(reference, axis=1))
        assert_array_equal(distances, reference[rows, indices], strict=True)
    assert indices.dtype == np.int32

    double = np.float64 in (X.dtype, Y.dtype)
    assert distances.dtype == (np.float64 if double else np.float32)
    best = pick(truth, axis=1)
    if metric == "inner_product":
        sizes = np.abs(X.astype(float)) @ np.abs(Y.astype(float)).T
        slack = (1e-9 if double else 1e-6) * np.maximum(sizes[rows, best], sizes[rows, indices])
    elif metric == "cosine":
        slack = 1e-9 if double else 1e-6
    else:
        slack = (1e-9 if double else 1e-5) * truth[rows, best]
    assert (np.abs(distances - truth[rows, best]) <= slack).all()
    assert (np.abs(distances - truth[rows, indices]) <= slack).all()
    return distances, indices


def exact_means(X, labels, weights=None):
    """Each cluster's mean, rounded once to float64."""
    weights = np.ones(len(X)) if weights is None else weights
    means = []
    for label in range(labels.max() + 1):
        shares = [Fraction(float(weight)) for weight in weights[labels == label]]
        columns = [map(Fraction, column) for column in X[labels == label].astype(float).T]
        sums = [sum(map(Fraction.__mul__, column, shares)) for column in columns]
        means.append([float(total / sum(shares)) for total in sums])
    return np.array(means)


def assert_same_arrays(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(to_host(one), to_host(other), strict=True)


def assert_same_fit(found, expected):
    for name in FITTED:
        one, other = to_host(getattr(found, name)), to_host(getattr(expected, name))
        assert_array_equal(one, other, err_msg=name, strict=True)
