"""Matrices between sparse rows, against SciPy and scikit-learn in float64 on the dense rows."""

import copy

import dask.array as da
import dask.config
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import pairwise_kernels as true_kernels

from distgpu import pairwise_distances, pairwise_kernels
from distgpu.backend.metrics import DISTANCES
from tests.conftest import needs_gpu
from tests.matrix_oracles import DISTRIBUTIONS, assert_true_distances
from tests.oracles import store
from tests.peaks import measuring


def drawn(seed, count, width, metric, dtype=np.float32, scale=1, offset=0):
    """Dense rows from empty to full, with a copy and a row that differs in one last bit."""
    random = np.random.default_rng(seed)
    densities = random.choice([0, 2 / width, 0.05, 0.5, 1], (count, 1))
    rows = (random.standard_normal((count, width)) + offset) * scale
    rows *= random.random((count, width)) < densities
    if metric in DISTRIBUTIONS:
        rows = np.abs(rows)
        rows[np.arange(count), random.integers(width, size=count)] += scale
    rows = rows.astype(dtype)
    rows[-1] = rows[count // 2] = rows[0]
    last = np.abs(rows[0]).argmax()
    rows[-1, last] = np.nextafter(rows[0, last], dtype(np.inf)) if rows[0, last] else 0
    return rows


DENSE = drawn(0, 60, 300, "hellinger")
X = sparse.csr_array(DENSE)


@pytest.mark.parametrize("metric", DISTANCES)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    counts=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    width=st.sampled_from([1, 7, 200, 3000]),
    scale=st.sampled_from([1e-12, 1e-4, 1, 1e12]),
    offset=st.sampled_from([0, 1e3]),
    dtype=st.sampled_from([np.float32, np.float64]),
    p=st.sampled_from([0.5, 1, 2, 3, 7.5, np.inf]),
)
def test_each_metric(backend, metric, seed, counts, width, scale, offset, dtype, p):
    both = drawn(seed, sum(counts), width, metric, dtype, scale, offset)
    rows, others = both[: counts[0]], both[counts[0] :]
    found = pairwise_distances(sparse.csr_array(rows), sparse.csr_matrix(others), metric, p)
    assert type(found) is np.ndarray
    assert_true_distances(found, rows, others, metric, p)


@pytest.mark.parametrize("metric", sorted(set(DISTANCES) - {"inner_product", "russellrao"}))
def test_equal_rows_are_at_exactly_zero(backend, metric):
    assert not np.diag(pairwise_distances(X * 1e3, metric=metric, p=3)).any()


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e-30), ("f4", 1e30), ("f8", 1e-250), ("f8", 1e250)]
)
@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "cosine", "correlation", "hellinger"])
def test_scales_at_which_squares_are_out_of_range(backend, metric, dtype, scale):
    rows, power = DENSE[:20].astype(dtype), 2.0 ** round(np.log2(scale))
    found = pairwise_distances(sparse.csr_array(rows * power), metric=metric, p=3)
    factor = power if metric in ("euclidean", "minkowski") else 1
    assert_true_distances(found / factor, rows, rows, metric, 3)


def test_rows_with_no_direction(backend):
    rows = sparse.csr_array(np.float32([[0, 0, 0], [1, 2, 3], [0.1, 0.1, 0.1], [0.1, 0, 0.1]]))
    assert pairwise_distances(rows, metric="cosine")[0].tolist() == [1, 1, 1, 1]
    assert pairwise_distances(rows, metric="correlation")[2:, 2:].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_correlation_between_sparse_and_dense_rows(backend, dtype):
    random, lengths = np.random.default_rng(0), np.array([1, 8, 8, 9, 40, 64, 0, 64])
    rows = random.random((8, 64)) + 100
    rows *= random.permuted(np.arange(64) < lengths[:, None], axis=1)
    rows[-1] = 3
    rows = np.concatenate([rows, -rows, rows * 3]).astype(dtype)
    given = sparse.csr_array(rows)
    found = pairwise_distances(given[:16], given, "correlation")
    assert_true_distances(found, rows[:16], rows, "correlation")
    assert found.min() == 0
    assert not np.diag(found)[:6].any()
    assert_array_equal(pairwise_distances(given[:3], given[8:11], "correlation"), found[:3, 8:11])


@pytest.mark.parametrize("metric", sorted(set(DISTANCES) - set(DISTRIBUTIONS)))
def test_a_matrix_with_no_values(backend, metric):
    empty = sparse.csr_array((2, 300), dtype=np.float32)
    for rows, others in (empty, empty), (empty, X), (X, empty):
        found = pairwise_distances(rows, others, metric)
        assert_true_distances(found, rows.toarray(), others.toarray(), metric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["linear", "poly", "rbf", "sigmoid"])
def test_gram_kernels(backend, metric, dtype):
    found = pairwise_kernels(X.astype(dtype), X[:9], metric)
    assert found.dtype == dtype
    expected = true_kernels(DENSE.astype(float), DENSE[:9].astype(float), metric)
    assert_allclose(found, expected, rtol=1e-9 if dtype is np.float64 else 2e-6)


@pytest.mark.parametrize("metric", ["euclidean", "correlation", "jensenshannon", "russellrao"])
def test_a_million_columns_and_one_very_long_row(backend, metric):
    random, dense = np.random.default_rng(0), np.zeros((4, 1_000_000), np.float32)
    dense[0] = random.random(dense.shape[1]) + 1
    dense[1:, random.integers(dense.shape[1], size=40)] = random.random((3, 40))
    found = pairwise_distances(sparse.csr_array(dense), dense[:2], metric)
    assert_true_distances(found, dense, dense[:2], metric)


def test_columns_past_32_bits(backend):
    rows = sparse.csr_array(([3.0, 4.0, 1.0], [5, 2**32 + 5, 2**40 - 1], [0, 1, 2, 3]), (3, 2**40))
    assert_allclose(pairwise_distances(rows)[0], [0, 5, 10**0.5])


@pytest.mark.parametrize("form", ["csc", "coo", "bsr", "lil", "dok", "dense"])
def test_other_formats(backend, form):
    given = DENSE if form == "dense" else X.asformat(form)
    assert_array_equal(pairwise_distances(given, X), pairwise_distances(X), strict=True)
    assert_array_equal(pairwise_distances(X, given), pairwise_distances(X), strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("metric", ["euclidean", "jaccard"])
@pytest.mark.parametrize("form", ["csr", "coo"])
def test_unsorted_repeated_and_zero_entries(backend, form, metric, dtype):
    values = np.array([100, 1, 100, 0, 7, 0, 3]).astype(dtype)
    given = sparse.csr_array((values, [4, 0, 4, 2, 1, 3, 0], [0, 4, 4, 7]), (3, 5)).asformat(form)
    dense = np.array([[1, 0, 0, 0, 200], [0] * 5, [3, 7, 0, 0, 0]])
    dense = dense != 0 if dtype is bool else dense
    dense = dense.astype(np.float64 if dtype in (bool, np.int64) else np.float32)
    before = copy.deepcopy(vars(given))
    assert_true_distances(pairwise_distances(given, metric=metric), dense, dense, metric)
    np.testing.assert_equal(vars(given), before)


@pytest.mark.parametrize("metric", ["euclidean", "correlation", "jensenshannon", "dice"])
def test_no_cut_of_the_rows_changes_a_bit(backend, metric, tmp_path):
    expected = pairwise_distances(X, X[:9], metric)
    with dask.config.set({"distgpu.memory-limit": "300kB"}):
        assert_array_equal(pairwise_distances(X, X[:9], metric), expected, strict=True)
        written = pairwise_distances(X, X[:9], metric, out=tmp_path / "d")
    assert_array_equal(written, expected, strict=True)
    assert_array_equal(pairwise_distances(X[13:], X[3:9], metric), expected[13:, 3:])


@pytest.mark.parametrize("metric", ["correlation", "braycurtis", "hellinger"])
@pytest.mark.parametrize("shape", [(600, 600, 0.02), (600, 2, 0.5)])
def test_the_limit_bounds_the_peak(metric, shape):
    count, length, density = shape
    rows = sparse.random_array((count, 1000), density=density, format="csr", rng=0)
    others = rows[:length]
    with dask.config.set({"distgpu.backend": "cpu", "distgpu.memory-limit": 3_000_000}):
        pairwise_distances(rows, others, metric)  # imports and compiles
        with measuring() as peak:
            found = pairwise_distances(rows, others, metric)
    assert peak[0] - found.nbytes < 3_000_000


def test_a_stored_side_is_made_sparse_in_blocks(backend, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.runtime.sparse_jobs.CHUNK_BYTES", 20 * 4 * len(DENSE))
    expected = pairwise_distances(X)
    for stored in store(tmp_path / "x", DENSE, 25), da.from_array(DENSE, (25, 100)):
        assert_array_equal(pairwise_distances(X, stored), expected, strict=True)
        found = pairwise_distances(stored, X)
        assert found.npartitions > 1
        assert_array_equal(found, expected, strict=True)


def test_a_stored_y_is_read_no_further_than_it_fits():
    others = da.ones((10**6, DENSE.shape[1]), chunks=(10**4, -1), dtype="f4")
    limit = dask.config.set({"distgpu.memory-limit": "50MB"})
    with limit, pytest.raises(ValueError, match=r"first 20,000 rows of 1,000,000 .*in parts"):
        pairwise_distances(X, others)


def test_what_cannot_fit_is_refused_with_its_size(backend):
    with pytest.raises(ValueError, match=r"3\.64 TiB .*out=PATH"):
        pairwise_distances(sparse.csr_array((10**6, 5), dtype=np.float32))
    limit = dask.config.set({"distgpu.memory-limit": "1kB"})
    with limit, pytest.raises(ValueError, match=r"needs at least .*Raise distgpu\.memory-limit"):
        pairwise_distances(X)


@pytest.mark.parametrize("side", ["X", "Y"])
@pytest.mark.parametrize(
    ("metric", "array", "value", "fault"),
    [
        ("manhattan", "data", np.nan, "NaN or infinity"),
        ("jaccard", "data", np.inf, "NaN or infinity"),
        ("kl_divergence", "data", -1, "a negative value"),
        ("hellinger", "data", 0, "only zeros"),
        ("euclidean", "indices", 300, "a column index outside"),
        ("euclidean", "indices", -1, "a column index outside"),
    ],
)
def test_a_bad_row_is_named(backend, side, metric, array, value, fault):
    spoiled = X.copy()
    getattr(spoiled, array)[slice(*X.indptr[44:46])] = value
    limit = dask.config.set({"distgpu.memory-limit": "200kB" if side == "X" else None})
    with limit, pytest.raises(ValueError, match=rf"{side} has {fault}.* in row 44\."):
        pairwise_distances(**{"X": X[:2], "Y": X[:2], side: spoiled}, metric=metric)


@pytest.mark.parametrize(
    ("form", "array", "value", "message"),
    [
        ("csr", "indptr", [0, 2, 1, 3], "in row 1, its indptr falls"),
        ("csr", "indptr", [0, 1, 2, 9], "in row 2, its indptr falls or passes"),
        ("csr", "indptr", [1, 1, 2, 3], "4 integers that start at 0"),
        ("csr", "indptr", [0, 1, 2], "4 integers that start at 0"),
        ("csr", "indices", [0, 1], "one integer index for each"),
        ("csr", "indices", [0.0, 1.0, 2.0], "one integer index for each"),
        ("csr", "data", [1j, 1, 1], "real numbers"),
        ("csc", "indptr", [0, 2, 1, 3], "in column 1, its indptr falls"),
        ("csc", "indices", [0, 7, 2], "3 rows, and a value in row 7"),
        ("coo", "col", [0, 7, 2], "outside its shape in row 1"),
    ],
)
def test_malformed_arrays(form, array, value, message):
    spoiled = sparse.eye_array(3, format=form)
    setattr(spoiled, array, np.array(value))
    with pytest.raises(ValueError, match=message):
        pairwise_distances(spoiled)


@pytest.mark.parametrize(
    ("others", "message"),
    [(X[:, :3], "Y has 3"), (X[:0], "at least one row"), (sparse.coo_array(DENSE[0]), "2 dim")],
)
def test_bad_shapes(others, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances(X, others)


@needs_gpu
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_cupy_in_and_out(backend, form):
    import cupy
    import cupyx.scipy.sparse

    given = cupyx.scipy.sparse.csr_matrix(sparse.csr_matrix(X)).asformat(form)
    found = pairwise_distances(given, cupy.asarray(DENSE), "jensenshannon")
    assert isinstance(found, cupy.ndarray)
    assert_array_equal(found.get(), pairwise_distances(X, metric="jensenshannon"))
