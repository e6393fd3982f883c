"""Neighbours among sparse rows, against SciPy and scikit-learn in float64."""

import dask.array as da
import dask.config
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from distgpu import knn
from distgpu.backend.metrics import DISTANCES
from tests.conftest import needs_gpu
from tests.matrix_oracles import assert_true_distances, true_distances
from tests.oracles import assert_same_arrays, store
from tests.peaks import measuring
from tests.test_sparse import drawn


def in_many_blocks(data):
    """Room for the data, and for a few queries at a time."""
    return dask.config.set({"distgpu.memory-limit": 100 * data.nnz + 600 * data.shape[0] + 10_000})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", DISTANCES)
def test_each_metric(backend, metric, dtype):
    rows = drawn(1, 70, 50, metric, dtype)
    queries, data = sparse.csr_array(rows[:30]), sparse.csr_array(rows[30:])
    distances, indices = knn(queries, data, 40, metric, 3)
    assert type(distances) is type(indices) is np.ndarray
    assert indices.dtype == np.int64
    matrix = np.full_like(distances, np.nan)
    np.put_along_axis(matrix, indices, distances, 1)
    assert_true_distances(matrix, rows[:30], rows[30:], metric, 3)
    costs = -matrix if metric == "inner_product" else matrix
    assert_array_equal(indices, np.argsort(costs, axis=1, kind="stable"))

    for k in 1, 7:
        with in_many_blocks(data):
            found = knn(queries, data, k, metric, 3)
        assert_array_equal(found[0], distances[:, :k], strict=True)
        assert_array_equal(found[1], indices[:, :k], strict=True)


def test_an_all_zero_row_under_cosine(backend):
    rows = sparse.csr_array(np.float32([[1, 2, 0], [0, 0, 0], [-1, -2, 0], [0, 0, 0], [1, 2, 0]]))
    distances, indices = knn(rows[:2], rows, 5, "cosine")
    assert indices.tolist() == [[0, 4, 1, 3, 2], [0, 1, 2, 3, 4]]
    assert distances[1].tolist() == [1] * 5
    assert_allclose(distances[0], [0, 0, 1, 1, 2], rtol=1e-6)


def test_products_that_are_all_negative(backend):
    random = np.random.default_rng(0)
    rows = random.integers(1, 50, (300, 20)) * (random.random((300, 20)) < 0.2)
    rows[:, 0] = random.integers(1, 50, 300)
    queries, data = -rows[:200].astype(np.float32), sparse.csr_array(rows[200:], dtype=np.float32)
    products = true_distances(queries, rows[200:], "inner_product")
    expected = np.argsort(-products, axis=1, kind="stable")[:, :5]
    with in_many_blocks(data):
        distances, indices = knn(queries, data, 5, "inner_product")
    assert_array_equal(indices, expected)
    assert_array_equal(distances, np.take_along_axis(products, expected, 1))


@pytest.mark.parametrize(("value", "dtype"), [(0.01, "f4"), (1e-12, "f4"), (1e-5, "f8")])
@pytest.mark.parametrize(("metric", "power"), [("sqeuclidean", 1), ("euclidean", 0.5)])
def test_small_identities(backend, metric, power, value, dtype):
    rows = sparse.csr_array(np.eye(8, dtype=dtype) * value)
    distances, indices = knn(rows, rows, 8, metric)
    assert indices.tolist() == [[i, *(j for j in range(8) if j != i)] for i in range(8)]
    assert not distances[:, 0].any()
    assert_allclose(distances[:, 1:], (2 * value**2) ** power, rtol=1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_a_million_columns(backend, metric):
    random = np.random.default_rng(0)
    places = (
        np.arange(200, dtype=np.int32).repeat(30),
        (1e6 ** random.random(6000)).astype(np.int32),
    )
    rows = sparse.csr_array((random.random(6000), places), (200, 1_000_000))
    expected = NearestNeighbors(metric=metric).fit(rows[20:]).kneighbors(rows[:20], 5)
    distances, indices = knn(rows[:20], rows[20:], 5, metric)
    assert_allclose(distances, expected[0], rtol=1e-9)
    assert_array_equal(indices, expected[1])


@pytest.mark.parametrize("k", [3, 1500])
def test_the_limit_bounds_the_peak(k):
    rows = sparse.random_array((1500, 1000), density=0.005, format="csr", rng=0)
    with dask.config.set({"distgpu.backend": "cpu", "distgpu.memory-limit": 3_000_000}):
        knn(rows, rows, k)  # imports and compiles
        with measuring() as peak:
            found = knn(rows, rows, k)
    assert peak[0] - sum(array.nbytes for array in found) < 3_000_000


def test_what_cannot_fit_is_refused_with_its_size(backend):
    rows = sparse.csr_array((10**6, 5), dtype=np.float32)
    with pytest.raises(ValueError, match=r"10\.91 TiB .*lower k"):
        knn(rows, rows, 10**6)
    with dask.config.set({"distgpu.memory-limit": "1MB"}), pytest.raises(ValueError, match="TiB"):
        knn(rows, rows, 10**6)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("k", [3, 250])
def test_data_larger_than_the_limit(backend, metric, k):
    rows = sparse.random_array((300, 200), density=0.05, format="csr", rng=0)
    with dask.config.set({"distgpu.memory-limit": 150_000}):
        found = knn(rows[:7], rows, k, metric)
    for array, expected in zip(found, knn(rows[:7], rows, k, metric), strict=True):
        assert_array_equal(array, expected, strict=True)


def test_workers_search_stored_queries_and_write_results(client, monkeypatch, tmp_path):
    dense = drawn(0, 60, 50, "inner_product")
    rows = sparse.csr_array(dense)
    expected = knn(rows, rows, 5, "inner_product")
    monkeypatch.setattr("distgpu.runtime.sparse_jobs.CHUNK_BYTES", 15_000)
    monkeypatch.setattr("distgpu.runtime.sparse_jobs._require_room", None)  # in the client only
    assert_same_arrays(knn(rows, rows, 5, "inner_product", out=tmp_path / "found"), expected)
    for queries in store(tmp_path / "q", dense), da.from_array(dense, 25):
        found = knn(queries, rows, 5, "inner_product")
        assert found[0].npartitions > 1
        assert_same_arrays(found, expected)


@needs_gpu
def test_cupy_in_and_out(backend):
    import cupy
    import cupyx.scipy.sparse

    rows = sparse.csr_matrix(drawn(0, 60, 50, "cosine"))
    with in_many_blocks(rows):
        found = knn(cupyx.scipy.sparse.csr_matrix(rows), rows, 5, "cosine")
    for array, expected in zip(found, knn(rows, rows, 5, "cosine"), strict=True):
        assert isinstance(array, cupy.ndarray)
        assert_array_equal(array.get(), expected, strict=True)
