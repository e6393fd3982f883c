"""Dense matrices of distances and Gram kernels, against SciPy and scikit-learn in float64."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import pairwise_kernels as true_kernels
from threadpoolctl import threadpool_limits

from distgpu import pairwise_distances, pairwise_kernels
from distgpu.backend.metrics import DISTANCES
from tests.matrix_oracles import DISTRIBUTIONS, assert_true_distances
from tests.oracles import gaussian, store

X = np.abs(gaussian(700, 19))
LAYOUTS = {
    "plain": lambda rows: rows,
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
    "read-only": lambda rows: np.broadcast_to(rows, rows.shape),
}


def drawn(seed, count, width, scale, offset, dtype, metric):
    """With zeros, copies and rows that differ in one last bit."""
    random = np.random.default_rng(seed)
    rows = (random.standard_normal((count, width)) + offset) * (
        random.random((count, width)) < 0.8 + offset
    )
    if metric in DISTRIBUTIONS:
        rows = np.abs(rows)
        rows[:, 0] += 1
    if np.dtype(dtype).itemsize == 1:
        return np.abs(rows * 20).clip(0, 127).astype(dtype)
    rows = (rows * (scale if np.dtype(dtype).itemsize > 2 else 1)).astype(dtype)
    rows[1::3] = rows[0]
    if dtype is not ml_dtypes.bfloat16:
        rows[2::4] = rows[0]
        rows[2::4, 0] = np.nextafter(rows[0, 0], dtype(np.inf)) if rows[0, 0] else 0
    return rows


@pytest.mark.parametrize("metric", DISTANCES)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    counts=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    width=st.sampled_from([1, 7, 200]),
    scale=st.sampled_from([1e-12, 1e-4, 1, 1e12]),
    offset=st.sampled_from([0, 1e3]),
    dtype=st.sampled_from(
        [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8]
    ),
    layout=st.sampled_from(list(LAYOUTS.values())),
    p=st.sampled_from([0.5, 1, 2, 3, 7.5, np.inf]),
)
def test_each_metric(backend, metric, seed, counts, width, scale, offset, dtype, layout, p):
    both = drawn(seed, sum(counts), width, scale, offset, dtype, metric)
    rows, others = both[: counts[0]], both[counts[0] :]
    found = pairwise_distances(layout(rows), layout(others), metric, p)
    assert_true_distances(found, rows, others, metric, p)


@pytest.mark.parametrize("metric", sorted(set(DISTANCES) - {"inner_product", "russellrao"}))
def test_equal_rows_are_at_exactly_zero(backend, metric):
    matrix = pairwise_distances(X[:50] * 1e3 + 1e4, metric=metric, p=3)
    assert not np.diag(matrix).any()


@pytest.mark.parametrize(
    ("value", "dtype"), [(0.01, np.float32), (0.01, np.float16), (1e-5, float), (1e-12, np.float32)]
)
def test_small_distinct_rows(backend, value, dtype):
    rows = (value * np.eye(8)).astype(dtype)
    squares = 2 * float(rows[0, 0]) ** 2 * (1 - np.eye(8))
    assert_allclose(pairwise_distances(rows, metric="sqeuclidean"), squares, rtol=1e-6)
    assert_allclose(pairwise_distances(rows), np.sqrt(squares), rtol=1e-6)


def test_close_wide_rows(backend):
    rows = np.repeat(np.float32([[1.0], [1.001]]), 1000, axis=1)
    assert pairwise_distances(rows)[0, 1] == pytest.approx(0.031624254, rel=1e-6)


def test_large_float16_rows(backend):
    rows = np.random.default_rng(0).uniform(0, 1000, (20, 512)).astype(np.float16)
    assert_true_distances(pairwise_distances(rows), rows, rows, "euclidean")


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e-30), ("f4", 1e30), ("f8", 1e-250), ("f8", 1e250)]
)
@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "cosine", "correlation", "hellinger"])
def test_scales_at_which_squares_are_out_of_range(backend, metric, dtype, scale):
    rows, power = X[:9].astype(dtype), 2.0 ** round(np.log2(scale))
    factor = power if metric in ("euclidean", "minkowski") else 1
    found = pairwise_distances(rows * power, metric=metric, p=3) / factor
    assert_true_distances(found, rows, rows, metric, 3)


def test_rows_with_no_direction(backend):
    rows = np.float32([[0, 0, 0], [1, 2, 3], [0.1, 0.1, 0.1]])
    assert pairwise_distances(rows, metric="cosine")[0].tolist() == [1, 1, 1]
    assert pairwise_distances(rows, metric="correlation")[2].tolist() == [1, 1, 1]
    assert pairwise_distances([[0, 1]], [[0, 3]], "canberra").item() == 0.5


@pytest.mark.parametrize(
    ("alias", "name"), [("l1", "manhattan"), ("cityblock", "manhattan"), ("l2", "euclidean")]
)
def test_aliases(backend, alias, name):
    assert_array_equal(
        pairwise_distances(X[:9], metric=alias), pairwise_distances(X[:9], metric=name)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("linear", {}),
        ("poly", {}),
        ("poly", {"gamma": 0.5, "degree": 5, "coef0": -1}),
        ("rbf", {}),
        ("rbf", {"gamma": 0.7}),
        ("sigmoid", {"gamma": 0.1, "coef0": 0}),
    ],
)
def test_gram_kernels_are_as_close_as_a_plain_product(backend, metric, options, dtype):
    rows, others = gaussian(90, 70, dtype), gaussian(50, 70, dtype, seed=1)
    found = pairwise_kernels(rows, others, metric, **options)
    expected = true_kernels(rows.astype(float), others.astype(float), metric, **options)
    assert found.dtype == dtype
    if dtype is np.float64:
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12 * abs(expected).max())
    else:
        plain = true_kernels(rows, others, metric, **options)
        assert abs(found - expected).mean() <= 1.5 * abs(plain - expected).mean()


def test_tanh_is_sigmoid(backend):
    assert_array_equal(
        pairwise_kernels(X[:9], metric="tanh"), pairwise_kernels(X[:9], metric="sigmoid")
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "inner_product", "correlation", "jensenshannon"])
def test_no_cut_of_the_rows_changes_a_bit(backend, metric, dtype, monkeypatch, tmp_path):
    rows = np.abs(gaussian(700, 301, dtype))
    expected = pairwise_distances(rows, rows[:77], metric)
    with threadpool_limits(1):
        assert_array_equal(pairwise_distances(rows[5:6], rows[:77], metric), expected[5:6])
        assert_array_equal(pairwise_distances(rows[13:], rows[:77], metric), expected[13:])
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 77 * 8 * 64)
    for lazy in store(tmp_path / "x", rows), da.from_array(rows, chunks=(111, 100)):
        found = pairwise_distances(lazy, rows[:77], metric)
        assert found.npartitions > 1
        assert_array_equal(found, expected, strict=True)


def test_workers_write_a_matrix(client, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 700 * 4 * 64)
    expected = pairwise_distances(X, metric="manhattan")
    for rows in X, store(tmp_path / "x", X):
        assert_array_equal(pairwise_distances(rows, metric="l1", out=tmp_path / "d"), expected)


def test_a_matrix_too_large_for_memory_is_refused_with_its_size(backend):
    rows = np.broadcast_to(X[0], (10**9, 19))
    with pytest.raises(ValueError, match=r"2\.\d+ TiB .*out=PATH"):
        pairwise_distances(rows, X)


@pytest.mark.parametrize("side", ["X", "Y"])
@pytest.mark.parametrize(
    ("metric", "value", "fault"),
    [
        ("manhattan", np.nan, "NaN or infinity"),
        ("jaccard", np.inf, "NaN or infinity"),
        ("euclidean", np.nan, "NaN or infinity"),
        ("kl_divergence", -1, "a negative value"),
        ("hellinger", 0, "only zeros"),
    ],
)
def test_a_row_outside_the_domain_is_named(backend, side, metric, value, fault, tmp_path):
    spoiled = X.copy()
    spoiled[444] = value
    arrays = {"X": X[:5], "Y": X[:5], side: store(tmp_path / "bad", spoiled)}
    with pytest.raises(ValueError, match=rf"{side} has {fault}.* in row 444 \(.*bad"):
        np.asarray(pairwise_distances(**arrays, metric=metric))


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (pairwise_distances, {"metric": "taxi"}, "metric must be one of euclidean"),
        (pairwise_distances, {"metric": "minkowski", "p": 0}, "p must be a number above 0"),
        (pairwise_distances, {"metric": "minkowski", "p": "3"}, "p must be"),
        (pairwise_distances, {"Y": X[:, :3]}, "X has 19 columns and Y has 3"),
        (pairwise_kernels, {"metric": "cosine"}, "metric must be one of linear"),
        (pairwise_kernels, {"gamma": -1}, "gamma must be a finite number of 0 or more"),
        (pairwise_kernels, {"coef0": np.nan}, "coef0 must be a finite number"),
    ],
)
def test_bad_parameters(call, options, message):
    with pytest.raises(ValueError, match=message):
        call(X, **options)
