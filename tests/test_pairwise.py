"""Dense matrices of distances and Gram kernels, against SciPy and scikit-learn in float64."""

from typing import NamedTuple

import dask.array as da
import dask.config
import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_kernels as true_kernels
from threadpoolctl import threadpool_limits

from distgpu import pairwise_distances, pairwise_kernels
from distgpu.backend.metrics import DISTANCES, GRAM_KERNELS
from tests.conftest import needs_gpu
from tests.matrix_oracles import (
    DISTRIBUTIONS,
    assert_kl_to_sixty_digits,
    assert_true_distances,
    nearly_equal_rows,
    plain_kernels,
)
from tests.oracles import gaussian, store

X = np.abs(gaussian(700, 19))
TYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8]
LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
    "backwards": lambda rows: rows[::-1].copy()[::-1],
    "read-only": lambda rows: np.broadcast_to(rows, rows.shape),
}


def drawn(seed, count, width, scale, offset, dtype, metric):
    """With zeros, copies and rows that differ in one last bit. A narrow type goes less far."""
    random, shape, size = np.random.default_rng(seed), (count, width), np.dtype(dtype).itemsize
    offset = min(offset, {1: 3, 2: 100}.get(size, np.inf))
    rows = (random.standard_normal(shape) + offset) * (random.random(shape) < 0.8 + offset)
    if metric in DISTRIBUTIONS:
        rows = np.abs(rows)
        rows[:, 0] += 1
    if size == 1:
        return (rows * 40).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    rows = (rows * (np.clip(scale, 1e-4, 100) if dtype is np.float16 else scale)).astype(dtype)
    rows[1::3] = rows[2::4] = rows[0]
    if rows[0, 0]:
        rows.view(f"u{size}")[2::4, 0] += 1
    return rows


class Draw(NamedTuple):
    seed: int
    counts: tuple[int, int]
    width: int
    scale: float
    offset: float
    p: float

    def sides(self, dtype, metric):
        seed, counts, width, scale, offset, _ = self
        return np.split(drawn(seed, sum(counts), width, scale, offset, dtype, metric), counts[:1])


def over_draws(test):
    """Both ends of the scales, with and without an offset, whatever else is drawn."""
    draws = st.builds(
        Draw,
        seed=st.integers(0, 2**32),
        counts=st.tuples(st.integers(1, 30), st.integers(1, 30)),
        width=st.sampled_from([1, 7, 200]),
        scale=st.integers(-12, 12).map(lambda power: 10.0**power),
        offset=st.sampled_from([0, 1e3, 1e6]),
        p=st.sampled_from([0.5, 1, 2, 3, 7.5, np.inf]),
    )
    for scale, offset, p in (1e-12, 0, 7.5), (1e-12, 1e6, 1), (1e12, 0, 0.5), (1e12, 1e3, 3):
        test = example(draw=Draw(0, (6, 9), 19, scale, offset, p))(test)
    return settings(max_examples=8)(given(draw=draws)(test))


def in_every_layout(function, rows, others, *options):
    found = function(rows, others, *options)
    for layout in LAYOUTS.values():
        assert_array_equal(function(layout(rows), layout(others), *options), found, strict=True)
    return found


@pytest.mark.parametrize("metric", DISTANCES)
@over_draws
def test_each_metric(backend, metric, draw):
    for dtype in TYPES:
        rows, others = draw.sides(dtype, metric)
        found = in_every_layout(pairwise_distances, rows, others, metric, draw.p)
        assert_true_distances(found, rows, others, metric, draw.p)


@pytest.mark.parametrize("metric", GRAM_KERNELS)
@over_draws
def test_each_gram_kernel(backend, metric, draw):
    """An entry may be off by what its sum's bound makes of it, and by the finish's rounding."""
    for dtype in TYPES:
        rows, others = draw.sides(dtype, metric)
        x, y, is_wide = rows.astype(float), others.astype(float), dtype is np.float64
        if metric == "rbf":
            sums = sizes = cdist(x, y, "sqeuclidean")
        else:
            sums, sizes = x @ y.T, abs(x) @ abs(y.T)
        gamma = 1 / (sizes.max() or 1)
        finish = {
            "linear": lambda sums: sums,
            "poly": lambda sums, gamma=gamma: (gamma * sums + 2) ** 3,
            "rbf": lambda sums, gamma=gamma: np.exp(-gamma * sums),
            "sigmoid": lambda sums, gamma=gamma: np.tanh(gamma * sums + 2),
        }[metric]
        found = in_every_layout(pairwise_kernels, rows, others, metric, gamma, 3, 2)
        bound = 1e-9 if is_wide else 1e-4 if metric == "rbf" else 1e-6
        expected = finish(sums)
        allowed = abs(finish(sums + bound * sizes) - expected)
        assert found.dtype == (np.float64 if is_wide else np.float32)
        assert (abs(found - expected) <= allowed + 4 * np.spacing(abs(found))).all()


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


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_that_differ_in_their_last_bit(backend, dtype):
    rows = X[:20].astype(dtype)
    others = rows.copy()
    others[:, 3] = np.nextafter(rows[:, 3], dtype(np.inf))
    gaps = others[:, 3].astype(float) - rows[:, 3]
    assert_allclose(pairwise_distances(rows, others).diagonal(), gaps, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [2, 300])
def test_kl_between_nearly_equal_rows(backend, width, dtype):
    rows, others = nearly_equal_rows(width, dtype)
    assert_kl_to_sixty_digits(pairwise_distances(rows, others, "kl_divergence"), rows, others)


@needs_gpu
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_more_values_than_int32_counts(metric):
    import cupy as cp

    last, others = gaussian(50, 256, np.float16), gaussian(4, 256, np.float16, seed=1)
    rows = cp.zeros((12_500_000, 256), np.float16)
    rows[-50:] = cp.asarray(last)
    found = pairwise_distances(rows, others, metric)[-50:].get()
    assert_true_distances(found, last, others, metric)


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
        plain = plain_kernels(rows, others, metric, **options)
        assert plain.dtype == np.float32
        assert abs(found - expected).mean() <= abs(plain - expected).mean()


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("sigmoid", {"coef0": 0}),
        ("rbf", {}),
        *(("poly", {"coef0": 0, "degree": degree}) for degree in (0, 1, 2.5, 7, 15, 16, 17)),
    ],
)
def test_finishes_from_underflow_to_overflow(backend, metric, options):
    sizes = np.concatenate([[0], np.geomspace(1e-150, 1e150, 99), np.linspace(0, 28, 400)])
    values, other = (
        np.concatenate([sizes, -sizes])[:, None],
        np.full((1, 1), metric != "rbf", float),
    )
    with np.errstate(all="ignore"):
        expected = plain_kernels(values, other, metric, **options)
    found = pairwise_kernels(values, other, metric, **options)
    assert_allclose(found, expected, rtol=1e-9, atol=np.finfo(float).tiny)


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


@pytest.mark.parametrize("length", [1600, 70_000])
@pytest.mark.parametrize("metric", ["cosine", "inner_product", "braycurtis"])
def test_many_tiles(backend, metric, length):
    rows, others = gaussian(300 if length < 2000 else 50, 9, float), gaussian(length, 9, float, 1)
    rows[-1], others[-2] = others[-1], 0
    found = pairwise_distances(rows, others, metric)
    assert_true_distances(found, rows, others, metric)
    with threadpool_limits(1):
        assert_array_equal(pairwise_distances(rows[7:], others, metric), found[7:])


def test_empty_unknown_and_column_chunks(backend):
    whole = da.from_array(X[:20], (7, -1))
    for lazy in (
        da.from_array(X[:10], ((0, 5, 5), -1)),
        whole[da.arange(20, chunks=7) < 10],
        da.from_array(X[:10], (-1, 4)),
    ):
        assert_array_equal(pairwise_distances(lazy), pairwise_distances(X[:10]), strict=True)


def test_a_missing_chunk_is_named(tmp_path):
    zarr.create_array(tmp_path / "x", data=X, chunks=(100, 19))
    (tmp_path / "x/c/3/0").unlink()
    with pytest.raises(ValueError, match=r"c/3/0.*missing_chunks"):
        np.asarray(pairwise_distances(tmp_path / "x", X[:5]))


def test_a_late_nan_is_named_and_nothing_is_written(backend, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 5 * 4 << 15)
    rows = np.ones((80_000, 2), np.float32)
    rows[70_001, 1] = np.nan
    zarr.create_array(tmp_path / "bad", data=rows)
    with pytest.raises(ValueError, match=r"NaN or infinity in row 70,?001 \(.*bad"):
        pairwise_distances(tmp_path / "bad", rows[:5], out=tmp_path / "matrix")
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]


def test_workers_write_a_matrix(client, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 700 * 4 * 64)
    expected = pairwise_distances(X, metric="manhattan")
    for rows in X, store(tmp_path / "x", X), da.from_array(X, (350, -1)):
        assert_array_equal(pairwise_distances(rows, metric="l1", out=tmp_path / "d"), expected)


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr("distgpu.distances.pairwise.RUN_ROWS", 40)
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 40 * 4 * 64)
    monkeypatch.setattr("distgpu.runtime.tiles.TILE_BYTES", 40 * 4 * 50)


def by_runs(rows, others, metric):
    runs = np.split(others, range(40, len(others), 40))
    return np.hstack([pairwise_distances(rows, run, metric) for run in runs])


@pytest.mark.parametrize("metric", ["euclidean", "hellinger"])
def test_every_form_cuts_a_long_y_alike(backend, short_runs, metric, tmp_path):
    rows, others = X[:140], X[200:290]
    expected = by_runs(rows, others, metric)
    for x in rows, store(tmp_path / "x", rows), da.from_array(rows, (33, 10)):
        for y in others, store(tmp_path / "y", others, overwrite=True), da.from_array(others, 50):
            found = pairwise_distances(x, y, metric)
            assert isinstance(found, np.ndarray) == (x is rows)
            assert_array_equal(found, expected, strict=True)


def test_workers_write_tiles_to_chunks_as_narrow(client, short_runs, tmp_path):
    rows = X[:90]
    for x in rows, store(tmp_path / "x", rows), da.from_array(rows, 50).persist():
        found = pairwise_distances(x, out=tmp_path / "d")
        assert_array_equal(found, by_runs(rows, rows, "euclidean"), strict=True)
    assert zarr.open_array(tmp_path / "d").chunks[1] == 40


def test_a_bad_row_of_a_late_run_is_named(short_runs, tmp_path):
    others = X[:90].copy()
    others[85] = np.nan
    for y in others, store(tmp_path / "y", others), da.from_array(others):
        with pytest.raises(ValueError, match="Y has NaN or infinity in row 85"):
            pairwise_distances(X[:3], y, out=tmp_path / "d")


def test_a_huge_lazy_matrix_makes_only_the_tasks_that_are_read():
    matrix = pairwise_distances(da.ones((2_000_000, 4), dtype="f4"))
    assert not matrix.dask.layers[matrix.name].is_materialized()
    assert_array_equal(matrix[-2:, -3:], np.zeros((2, 3), "f4"), strict=True)


def test_a_stored_y_that_cannot_fit_is_refused_unread(tmp_path):
    unwritten = zarr.create_array(tmp_path / "y", shape=(9 * 10**7, 1024), dtype="f4")
    rows = np.ones((3, 1024), "f4")
    for x in rows, unwritten, da.from_array(rows):
        limit = dask.config.set({"distgpu.memory-limit": "50MB"})
        with limit, pytest.raises(ValueError, match=r"Y is held 65,536 rows .*memory-limit\.$"):
            pairwise_distances(x, unwritten)


@pytest.mark.parametrize("meta", [csr_array((0, 0)), np.empty((0, 0))])
def test_sparse_chunks_are_refused(meta):
    rows = da.from_array(X).map_blocks(csr_array, meta=meta)
    for sides in (rows, X), (X, rows):
        with pytest.raises(ValueError, match=r"Dask array with sparse chunks.*map_blocks"):
            np.asarray(pairwise_distances(*sides))


def test_a_matrix_too_large_for_memory_is_refused_with_its_size(backend):
    rows = np.broadcast_to(X[0], (10**9, 19))
    with pytest.raises(ValueError, match=r"363\.\d+ TiB .*out=PATH"):
        pairwise_distances(rows, rows[:100_000])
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
