"""Dense and sparse matrices at the ends of a type's range, on both backends."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from distgpu import pairwise_distances, pairwise_kernels
from tests.matrix_oracles import true_distances


@pytest.mark.parametrize(
    ("form", "dtype", "bound"),
    [(np.asarray, "f4", 1e-5), (np.asarray, "f8", 1e-9), (sparse.csr_array, "f8", 1e-9)],
)
@pytest.mark.parametrize("metric", ["braycurtis", "canberra"])
def test_quotients_whose_sums_overflow(both, metric, dtype, bound, form):
    rows = np.array([[7, 6, 0], [5, 3, 0], [-6, -4, 1]], dtype)
    huge = np.ldexp(rows, np.finfo(dtype).maxexp - 3)
    given = np.concatenate([huge, rows * np.finfo(dtype).smallest_subnormal])
    for found in both(pairwise_distances, form(given), metric=metric):
        assert_allclose(found[:3, :3], true_distances(rows, rows, metric), bound)
        assert_allclose(found[3:, 3:], true_distances(rows, rows, metric), bound)
        assert_allclose(found[:3, 3:], true_distances(rows, rows * 1e-20, metric), bound)


@pytest.mark.parametrize(("dtype", "bound"), [("f4", 1e-5), ("f8", 1e-9)])
def test_a_norm_of_subnormal_gaps(both, dtype, bound):
    rows = np.full((2, 16), np.finfo(dtype).tiny / 6, dtype)
    rows[1] = 0
    for found in both(pairwise_distances, rows, metric="minkowski", p=1.5):
        assert_allclose(found[0], [0, float(rows[0, 0]) * 16 ** (1 / 1.5)], bound)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_a_gamma_that_needs_float64(form, scale):
    rows, options = np.array([[1, 2], [2, 1]]) * scale, {"metric": "rbf", "gamma": scale**-2}
    with pytest.raises(ValueError, match=r"gamma must be .*Pass float64 rows"):
        pairwise_kernels(form(rows.astype("f4")), **options)
    assert_allclose(pairwise_kernels(form(rows), **options)[0], [1, np.exp(-2)])
