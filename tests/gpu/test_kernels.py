"""The GPU's kernels give the CPU backend's bits."""

import sys

import dask.config
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from benchmarks.benchdata import embeddings
from distgpu.backend.arrays import to_host
from distgpu.backend.fixed_point import Grid
from distgpu.backend.metrics import METRICS
from distgpu.backend.precision import FLOAT32
from distgpu.backend.protocol import Rows
from distgpu.backend.select import count_gpus, get_backend
from tests.gpu.standin import interpreting, with_savings


def assert_same_nearest(both, X, Y, metric="euclidean", method="fused"):
    cpu, gpu = both(distgpu.nearest, X, Y, metric, method)
    assert_array_equal(gpu[1], cpu[1])
    assert_array_equal(gpu[0], cpu[0], strict=True)


def assert_same_fit(both, X, sample_weight=None, **parameters):
    cpu, gpu = both(lambda: distgpu.KMeans(**parameters).fit(X, sample_weight=sample_weight))
    for name in (
        "labels_",
        "distances_",
        "cluster_centers_",
        "cluster_sizes_",
        "inertia_",
        "n_iter_",
    ):
        assert_array_equal(getattr(gpu, name), getattr(cpu, name), strict=True, err_msg=name)


def near_ties(width, rows=150, centres=300, dtype=np.float32, seed=0):
    """Centres come in close pairs, so that float16 cannot tell most winners."""
    random = np.random.default_rng(seed)
    X, Y = embeddings(np, rows, width, seed), embeddings(np, centres, width, seed + 1)
    Y[1::3] = Y[::3] * (1 + 1e-4 * random.standard_normal(Y[::3].shape))
    return X.astype(dtype), random.permutation(Y).astype(dtype)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("method", ["fused", "split"])
def test_each_metric_and_method(both, metric, method):
    assert_same_nearest(both, *near_ties(128), metric, method)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_a_digest_is_the_same_on_both_and_in_parts(both, dtype):
    X = (embeddings(np, 300, 7) * 30).astype(dtype)

    def digests():
        backend = get_backend(dask.config.get("distgpu.backend"))
        whole, head, tail, turned = map(backend.asarray, (X, X[:99], X[99:], X[::-1]))
        parts = backend.digest(head, 1 << 40) + backend.digest(tail, (1 << 40) + head.size)
        return backend.digest(whole, 1 << 40), parts % 2**64, backend.digest(turned, 1 << 40)

    cpu, gpu = both(digests)
    assert gpu == cpu
    assert cpu[0] == cpu[1] != cpu[2]


@pytest.mark.parametrize("width", [1, 3, 200, 1009])
def test_any_width(both, width):
    assert_same_nearest(both, *near_ties(width, rows=40))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_float_types(both, dtype, metric):
    assert_same_nearest(both, *near_ties(128, rows=40, dtype=dtype), metric)


@pytest.mark.parametrize(
    ("dtype", "width", "metric", "method"),
    [
        (np.int8, 128, "euclidean", "fused"),
        (np.int8, 3, "inner_product", "split"),
        (np.uint8, 3, "euclidean", "fused"),
        (np.uint8, 1009, "inner_product", "fused"),
        (np.uint8, 128, "cosine", "fused"),
    ],
)
def test_bytes(both, dtype, width, metric, method):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    X, Y = (random.integers(limits.min, limits.max + 1, (n, width), dtype) for n in (60, 100))
    Y = np.concatenate([Y, Y[::-1], Y ^ (random.random(Y.shape) < 0.01).astype(dtype)])
    assert_same_nearest(both, X, Y, metric, method)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (np.float32, 1e-35, 0),
        (np.float32, 1e-30, 0),
        (np.float32, 1e30, 0),
        (np.float32, 3e37, 0),
        (np.float32, 1, 1e5),
        (np.float64, 1e-300, 0),
        (np.float64, 1e300, 0),
        (np.float64, 1, 1e12),
    ],
)
def test_any_scale_and_offset(both, dtype, scale, offset):
    X, Y = (a * dtype(scale) + dtype(offset) for a in near_ties(3, 30, 30, dtype))
    assert_same_nearest(both, X, Y)
    assert_same_nearest(both, X, Y, "cosine")


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("factor", [1e6, 1e15])
def test_outliers(both, metric, factor):
    X, Y = near_ties(3, 20, 30)
    X[5] *= factor
    Y[7] *= factor
    X[6] = Y[7]
    assert_same_nearest(both, X, Y, metric)


@pytest.mark.parametrize(("dtype", "angle"), [(np.float32, 1e-24), (np.float64, 1e-200)])
def test_cosines_that_underflow_tie(both, dtype, angle):
    X = np.array([[1, 0, 0], [1, angle, 0], [1, 3 * angle, 0]], dtype)
    for distances, labels in both(distgpu.nearest, X, X, "cosine"):
        assert distances.tolist() == labels.tolist() == [0, 0, 0]


def test_a_product_that_overflows_to_nan_loses(both):
    X, Y = np.float32([[1e30, 1e30, 0]]), np.float32([[1e30, -1e30, 0], [1, 1, 0]])
    assert [found[1].item() for found in both(distgpu.nearest, X, Y, "inner_product")] == [1, 1]


def test_all_zero_rows_under_cosine(both):
    X, Y = near_ties(3, 40, 6)
    X[::7], Y[2], Y[4] = 0, 0, 0
    assert_same_nearest(both, np.concatenate([X, -X]), Y, "cosine")


def test_a_tie_is_judged_by_a_winners_error_and_not_a_bystanders(both):
    """Equal centres in lane 1 of the second tile and lane 9 of the first point at centre 73."""
    random = np.random.default_rng(0)
    Y = random.standard_normal((128, 3)).astype(np.float32) * 1e-2
    Y[9] = Y[65] = [3, 4, 5]
    Y[20] = Y[9] * np.float32(0.9999)
    X = Y[9] + random.standard_normal((60, 3)).astype(np.float32)
    assert_same_nearest(both, X, Y)


def test_every_centre_a_candidate_in_several_batches(both, monkeypatch):
    X, Y = near_ties(3, 300, 3)
    monkeypatch.setattr(sys.modules["distgpu.backend.gpu.recheck"], "MARK_BYTES", 1)
    assert_same_nearest(both, X, np.repeat(Y[:1], 3, axis=0))


def test_candidates_far_apart_among_many_centres(both):
    X, Y = near_ties(3, 10, 1200)
    assert_same_nearest(both, X, np.concatenate([Y, Y]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("name", "metric"), [("X", "euclidean"), ("Y", "cosine")])
def test_a_value_that_is_not_finite_is_named(both, name, metric, bad):
    arrays = dict(zip("XY", near_ties(3, 30, 30), strict=True))
    arrays[name][17, 2] = bad

    def refusal():
        with pytest.raises(ValueError, match=f"{name} has NaN or infinity in row 17") as error:
            distgpu.nearest(**arrays, metric=metric)
        return str(error.value)

    assert len(set(both(refusal))) == 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("movers", "shortlists"), [(False, False), (True, False), (True, True)])
def test_kmeans_skips_only_rows_that_stay(both, monkeypatch, metric, movers, shortlists):
    """The savings that many centres get are forced on few, which the interpreter can manage."""
    with_savings(monkeypatch.setattr, movers, shortlists)
    X = embeddings(np, 500, 3)
    X[40:60], X[70], X[80] = X[20:40] * np.float32(1 + 1e-5), 0, X[80] * 1e6
    assert_same_fit(both, X, n_clusters=40, metric=metric, init=X[10:50], max_iter=6, tol=0)


def test_a_rehearsal_meets_the_kernels_of_a_default_fit(monkeypatch):
    if count_gpus():
        pytest.skip("records launches in the interpreter")
    with interpreting() as launches, dask.config.set({"distgpu.backend": "gpu"}):
        monkeypatch.setattr("distgpu.backend.gpu.rehearsal._rehearsed", set())
        distgpu.KMeans(3, max_iter=2).fit(embeddings(np, 30, 3))
    get_backend.cache_clear()
    names = [kernel.source.fn.__name__ for kernel, *_ in launches]
    variants = [repr((id(kernel), *rest)) for kernel, *rest in launches]
    start = names.index("_extent")
    assert set(variants[start + 1 :]) <= set(variants[:start])


def test_rows_are_screened_in_batches(both, monkeypatch):
    with_savings(monkeypatch.setattr)
    for module in ("tracker", "nearest"):
        monkeypatch.setattr(sys.modules[f"distgpu.backend.gpu.{module}"], "BATCH_ROWS", 64)
    X = embeddings(np, 200, 3)
    assert_same_fit(both, X, n_clusters=9, init=X[:9], max_iter=3)
    assert_same_nearest(both, X, X[:9])


def test_kmeans_from_its_own_seeding(both):
    assert_same_fit(both, embeddings(np, 200, 128), n_clusters=4, max_iter=2)


def test_wide_weighted_spherical_kmeans(both):
    X, weights = embeddings(np, 90, 1009).astype(np.float16), np.linspace(0, 3, 90)
    X[3] = 0
    assert_same_fit(both, X, weights, n_clusters=3, metric="cosine", init="random", max_iter=3)


@pytest.mark.parametrize(("dtype", "outlier"), [(np.float32, 3e38), (np.float64, 1e30)])
def test_kmeans_with_an_outlier_and_an_empty_cluster(both, dtype, outlier):
    X = embeddings(np, 100, 3).astype(dtype) / 3
    X[50, 1] = outlier
    assert_same_fit(both, X, n_clusters=4, init=X[[0, 1, 1, 2]], max_iter=4, tol=0)


def test_moves_among_a_million_clusters(both):
    clusters, values = 1_000_000, np.arange(1, 31, dtype=np.float32).reshape(10, 3)
    first, then = np.random.default_rng(0).integers(clusters - 4, clusters, (2, 10), np.int32)
    grid = Grid.covering(values.max(axis=0), np.ones(3), FLOAT32)

    def totals():
        backend = get_backend(dask.config.get("distgpu.backend"))
        sums, sizes = grid.zeros(backend.xp, clusters), backend.xp.zeros(clusters, np.int64)
        rows, old, new = (
            Rows(backend.asarray(values), FLOAT32),
            *map(backend.asarray, (first, then)),
        )
        for labels, previous in (old, None), (new, old):
            moves = backend.list_moves(labels, previous, clusters)
            backend.accumulate(sums, sizes, rows, None, backend.asarray(grid.anchors), moves)
        return to_host(sums)[0] * grid.units, to_host(sizes)

    expected = np.zeros((clusters, 3))
    np.add.at(expected, then, values)
    for sums, sizes in both(totals):
        assert_array_equal(sums, expected)
        assert_array_equal(sizes, np.bincount(then, minlength=clusters))


def test_transform(both):
    X = embeddings(np, 40, 128)
    model = both(lambda: distgpu.KMeans(3, init=X[:3], max_iter=1).fit(X))[0]
    assert_array_equal(*both(model.transform, X), strict=True)
