"""Bad input is refused with its name, its place and the cure."""

import re

import dask.array as da
import dask.config
import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError

import distgpu
from distgpu.backend.metrics import METRICS
from tests.oracles import assert_same_arrays, gaussian, store

X, BAD_ROW = gaussian(72_000), 70_001


def spoiled(rows, value=np.nan, row=BAD_ROW):
    rows = rows.copy()
    rows.reshape(len(rows), -1)[[row, -1], -1] = value
    return rows


def fitted():
    return distgpu.KMeans(4, init=X[:4], max_iter=1).fit(X[:100])


CALLS = {
    "fit": ("X", lambda rows: distgpu.KMeans(4).fit(rows)),
    "cosine fit": ("X", lambda rows: distgpu.KMeans(4, "cosine").fit(rows)),
    "weighted fit": ("X", lambda rows: distgpu.KMeans(4).fit(rows, None, np.arange(len(X)) < 9)),
    "predict": ("X", lambda rows: fitted().predict(rows)),
    "transform": ("X", lambda rows: np.asarray(fitted().transform(rows))),
    "score": ("X", lambda rows: fitted().score(rows)),
    "nearest": ("X", lambda rows: distgpu.nearest(rows, X[:4])),
    "nearest to": ("Y", lambda rows: distgpu.nearest(X[:4], rows)),
    "nearest from storage to": ("Y", lambda rows: distgpu.nearest(da.from_array(X[:600]), rows)),
    "init": ("init", lambda rows: distgpu.KMeans(len(X), init=rows).fit(X)),
}


def naming(name, path):
    return rf"^{name} has NaN or infinity in row 70,001 \(.*{re.escape(str(path))}"


@pytest.fixture(scope="module")
def spoiled_path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("spoiled") / "x.zarr", spoiled(X), 10_000)


@pytest.mark.parametrize("call", CALLS)
def test_nan_is_named_by_row_and_file(backend, call, spoiled_path):
    name, function = CALLS[call]
    with pytest.raises(ValueError, match=naming(name, spoiled_path)):
        function(spoiled_path)


@pytest.mark.parametrize("call", CALLS)
def test_nan_is_named_by_row_and_file_on_a_cluster(client, call, spoiled_path):
    name, function = CALLS[call]
    with pytest.raises(ValueError, match=naming(name, spoiled_path)):
        function(spoiled_path)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinity_is_named_by_row(backend, call, value):
    name, function = CALLS[call]
    with pytest.raises(ValueError, match=rf"^{name} has NaN or infinity in row 70,001\. "):
        function(spoiled(X, value))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("method", ["fused", "split"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_every_path_of_nearest_notices(backend, metric, method, value):
    good = gaussian(300, 128)
    for row in (0, 1, 299):
        with pytest.raises(ValueError, match=rf"^X has NaN or infinity in row {row}\."):
            distgpu.nearest(spoiled(good, value, row), good[:1], metric, method)
        with pytest.raises(ValueError, match=rf"^Y has NaN or infinity in row {row}\."):
            distgpu.nearest(good, spoiled(good, value, row), metric, method)


@pytest.mark.parametrize("dtype", [np.float16, "bfloat16", np.float64])
def test_nan_is_noticed_in_every_float_type(backend, dtype):
    rows = spoiled(gaussian(300, 128, dtype), row=123)
    with pytest.raises(ValueError, match="row 123"):
        distgpu.nearest(rows, rows[:9])


@pytest.mark.parametrize(
    ("value", "fault"), [(np.nan, "NaN or infinity"), (np.inf, "NaN or infinity"), (-1, "a neg")]
)
def test_a_bad_weight_is_named_by_row_and_file(backend, value, fault, tmp_path):
    path = store(tmp_path / "weights.zarr", spoiled(np.ones(len(X)), value), 10_000)
    for call in (distgpu.KMeans(4).fit, fitted().score):
        with pytest.raises(
            ValueError, match=rf"^sample_weight has {fault}.* 70,001 .*weights.zarr"
        ):
            call(X, sample_weight=path)


def test_a_bad_weight_is_named_on_a_cluster(client, tmp_path):
    path = store(tmp_path / "weights.zarr", spoiled(np.ones(len(X))), 10_000)
    with pytest.raises(ValueError, match=naming("sample_weight", path)):
        distgpu.KMeans(4).fit(da.from_array(X), sample_weight=path)


def test_the_first_bad_row_is_named_whichever_worker_fails_first(client):
    rows = da.from_array(spoiled(X, row=23_000), chunks=10_000)
    for call in ("fit", "cosine fit", "predict", "score", "nearest"):
        with pytest.raises(ValueError, match="row 23,000"):
            CALLS[call][1](rows)


def test_a_failed_fit_leaves_nothing_to_use_or_save(backend, spoiled_path, tmp_path):
    model = distgpu.KMeans(4)
    with pytest.raises(ValueError, match="70,001"):
        model.fit(spoiled_path)
    with pytest.raises(NotFittedError):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def check_deleted_chunk(tmp_path):
    rows = X[:1000].copy()
    path = store(tmp_path / "x.zarr", rows)
    (path / "c/2/0").unlink()
    for call in ("fit", "predict", "transform", "score", "nearest", "nearest to"):
        with pytest.raises(ValueError, match=r'c/2/0.*missing_chunks="fill"'):
            CALLS[call][1](path)
    rows[600:900] = 0
    filled = distgpu.open(path, missing_chunks="fill")
    assert_same_arrays(distgpu.nearest(filled, X[:4]), distgpu.nearest(rows, X[:4]))


def test_a_deleted_chunk_is_named_with_the_option_that_fills_it(backend, tmp_path):
    check_deleted_chunk(tmp_path)


def test_a_deleted_chunk_is_named_on_a_cluster(client, tmp_path):
    check_deleted_chunk(tmp_path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X[0], r"must have 2 dimension.*\(3,\)"),
        (X[None], "must have 2 dimension"),
        (5.0, "must have 2 dimension"),
        (None, "must hold real numbers"),
        (X[:0], "has 0 sample"),
        (da.from_array(X[:0]), "has 0 sample"),
        (X[:, :0], "has 0 feature"),
        (X[:9].astype(complex), "must hold real numbers"),
        (np.zeros((9, 3), "M8[s]"), "must hold real numbers"),
        (np.ma.masked_less(X[:9], 0), "has masked values"),
        (np.zeros((9, 70_000), np.int8), "has 70,000 columns"),
        ([[1, 2, 3], [4]], "is not an array of numbers"),
        ([["a", "b", "c"]], "is not an array of numbers"),
        (scipy.sparse.eye_array(3), "is sparse.*toarray"),
    ],
)
def test_what_is_not_rows_of_numbers(rows, message):
    for call in ("fit", "predict", "transform", "score", "nearest", "nearest to", "init"):
        name, function = CALLS[call]
        if rows is not None or call != "init":
            with pytest.raises(ValueError, match=f"^{name} {message}"):
                function(rows)


def test_a_missing_file(tmp_path):
    for call in (CALLS["fit"][1], CALLS["nearest to"][1], distgpu.open, distgpu.load):
        with pytest.raises(FileNotFoundError, match=r"absent\.zarr"):
            call(tmp_path / "absent.zarr")


def test_widths_must_match():
    with pytest.raises(ValueError, match="X has 3 columns and Y has 2"):
        distgpu.nearest(X, X[:, :2])
    for call in ("predict", "transform", "score"):
        with pytest.raises(ValueError, match=r"X has 2 features.*expecting 3"):
            CALLS[call][1](da.from_array(X[:, :2]))


@pytest.mark.parametrize("option", [{"metric": "l7"}, {"metric": len}, {"method": "fast"}])
def test_unknown_options_of_nearest(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be one of"):
        distgpu.nearest(X, X, **option)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n_clusters", [0, -1, 2.5, "8", True, None, 1 << 30]),
        ("metric", ["inner_product", "sqeuclidean", None]),
        ("init", ["kmeans++", "", None, len, X[:3], X[:8, :2], 7]),
        ("n_init", [0, 1.5, "many", None]),
        ("max_iter", [0, 2.0, None]),
        ("tol", [-1, np.nan, np.inf, "small", None]),
        ("balanced", ["yes", 2, None]),
        ("random_state", [-1, 0.5, "seed"]),
    ],
)
def test_bad_parameters_of_kmeans(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} "):
            distgpu.KMeans(**{name: value}).fit(X[:100])


def test_more_clusters_than_rows():
    with pytest.raises(ValueError, match=r"n_clusters=18 .*17"):
        distgpu.KMeans(18).fit(X[:17])


@pytest.mark.parametrize("weights", [np.ones(99), np.ones((100, 2)), np.zeros(100), 0, -1.0])
def test_bad_weights(backend, weights):
    with pytest.raises(ValueError, match=r"^sample_weight "):
        distgpu.KMeans(4).fit(X[:100], sample_weight=weights)


def test_an_unknown_backend():
    with dask.config.set({"distgpu.backend": "tpu"}), pytest.raises(ValueError, match="auto, gpu"):
        distgpu.nearest(X, X[:4])


def test_a_dask_chunk_of_another_shape_than_declared(backend):
    X = gaussian(200)
    short = da.from_array(X, chunks=(50, -1)).map_blocks(lambda chunk: chunk[:40], dtype=X.dtype)
    with pytest.raises(ValueError, match=r"X has a chunk of shape \(40,.*compute_chunk_sizes"):
        distgpu.nearest(short, X[:3])
