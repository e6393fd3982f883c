"""The sparse kernels, on inputs small enough for the interpreter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from distgpu import pairwise_distances, pairwise_kernels
from distgpu.backend.metrics import DISTANCES
from tests.matrix_oracles import DISTRIBUTIONS, assert_true_distances

ROWS = np.float32(
    [[1, 0, 2, 0, 0], [0, 3, 0, 0, 0.7], [1, 0, 2, 0, 0], [0, 0, -5, 0.1, 0], [0, 0, 0, 0, 0]]
)


def rows_for(metric):
    return np.abs(ROWS[:-1]) if metric in DISTRIBUTIONS else ROWS


@pytest.mark.parametrize(
    ("metric", "dtype", "scale"),
    [(metric, "f4", 1e-12) for metric in DISTANCES]
    + [(metric, "f8", 1e12) for metric in ("minkowski", "correlation", "jensenshannon", "hamming")],
)
def test_each_metric(both, metric, dtype, scale):
    rows = rows_for(metric).astype(dtype) * scale
    _, found = both(pairwise_distances, sparse.csr_array(rows), rows[1:], metric, 3)
    assert_true_distances(found, rows, rows[1:], metric, 3)
    assert found[0, 1] == 0 or metric in ("inner_product", "russellrao")


@pytest.mark.parametrize("metric", ["poly", "rbf", "sigmoid"])
def test_gram_kernels(both, metric):
    expected, found = both(pairwise_kernels, sparse.csr_array(ROWS), metric=metric)
    assert_allclose(found, expected, rtol=2e-6)


def test_a_long_row_is_taken_in_runs(both):
    rows = np.zeros((3, 300), np.float32)
    rows[0, 2], rows[1, 5:265], rows[2, 264] = 1, np.arange(1, 261), 7
    _, found = both(pairwise_distances, sparse.csr_array(rows), metric="manhattan", Y=rows[::2])
    assert_true_distances(found, rows, rows[::2], "manhattan")
    _, turned = both(pairwise_distances, rows[::2], sparse.csr_array(rows), "manhattan")
    assert_array_equal(turned.T, found)


def test_more_pairs_than_a_tile(both):
    rows = sparse.random_array((270, 40), density=0.02, format="csr", dtype=np.float32, rng=0)
    assert_array_equal(*both(pairwise_distances, rows[:10], rows, "jaccard"))
