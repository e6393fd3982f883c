"""K-means against scikit-learn, exact arithmetic and its own invariants."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import sklearn.cluster
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from benchmarks.benchdata import blobs, embeddings
from distgpu import KMeans, nearest
from tests.oracles import (
    assert_same_arrays,
    assert_same_fit,
    exact_means,
    gaussian,
    true_matrix,
    unit,
)

SEEDINGS = ("k-means++", "random")
METRICS = ("euclidean", "cosine")
may_leave_empty_clusters = pytest.mark.filterwarnings("ignore:Only .* clusters have rows")


def assert_agrees_with_nearest(model, X):
    distances, indices = nearest(X, model.cluster_centers_, model.metric)
    assert_array_equal(model.labels_, indices)
    assert_array_equal(model.distances_, distances, strict=True)
    assert_array_equal(model.cluster_sizes_, np.bincount(indices, minlength=model.n_clusters))


def compare_with_scikit_learn(X, init, weights=None, **options):
    options = {"init": init, "max_iter": 100} | options
    ours = KMeans(len(init), **options).fit(X, sample_weight=weights)
    theirs = sklearn.cluster.KMeans(len(init), **options).fit(X, sample_weight=weights)
    assert ours.n_iter_ == theirs.n_iter_
    assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=0, atol=1e-11)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)


@pytest.mark.parametrize("width", [3, 128])
@pytest.mark.parametrize(
    "options",
    [{"max_iter": 1}, {"max_iter": 4}, {"tol": 0}, {}, {"tol": 1e-2}, {"tol": 1}],
    ids=str,
)
def test_the_rounds_are_those_of_scikit_learn(backend, width, options):
    X = embeddings(np, 1500, width).astype(float)
    compare_with_scikit_learn(X, X[:20], **options)


def test_weighted_rounds_are_those_of_scikit_learn(backend):
    X = gaussian(1500, dtype=float)
    compare_with_scikit_learn(X, X[:20], np.random.default_rng(1).uniform(0, 5, len(X)), tol=0)


@pytest.mark.parametrize("max_iter", [1, 100])
@pytest.mark.parametrize("weights", [None, np.linspace(1, 3, 500)], ids=["plain", "weighted"])
def test_an_empty_cluster_is_filled_as_in_scikit_learn(backend, max_iter, weights):
    X = gaussian(500, dtype=float)
    compare_with_scikit_learn(
        X, np.insert(X[:5], 2, 100, axis=0), weights, max_iter=max_iter, tol=0
    )


def test_several_empty_clusters_get_the_rows_that_scikit_learn_gives_them(backend):
    X = gaussian(500, dtype=float)
    options = {"n_clusters": 8, "init": np.vstack([X[:4], X[:4] + 100]), "tol": 0}
    ours, theirs = KMeans(**options).fit(X), sklearn.cluster.KMeans(**options).fit(X)
    # It hands the far rows out in no set order, so only the partitions compare.
    assert adjusted_rand_score(ours.labels_, theirs.labels_) == 1
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.uint8]
)
def test_centres_are_the_exact_means(backend, dtype):
    X = np.abs(gaussian(120, 128, float) * 25).astype(dtype)
    model = KMeans(4, tol=0).fit(X)
    centres, means = model.cluster_centers_, exact_means(X, model.labels_)
    assert centres.dtype == (np.float64 if dtype is np.float64 else np.float32)
    assert_allclose(
        centres, means, rtol=np.finfo(centres.dtype).eps * (2 if dtype is np.float64 else 0.51)
    )
    assert_agrees_with_nearest(model, X)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e30), (np.float64, 1e60)])
def test_sums_survive_cancellation(backend, dtype, size):
    X = gaussian(200, dtype=dtype)
    X[0], X[-1] = size, -size
    means = exact_means(X, np.zeros(200, int))
    assert_allclose(KMeans(1).fit(X).cluster_centers_, means, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float32, 1e6), (np.float32, 1e20), (np.float32, 3e38), (float, 1e60), (float, 1e300)],
)
def test_an_outlier_costs_the_other_rows_no_digits(backend, dtype, size):
    X, outlier = gaussian(500, dtype=dtype), np.array([[size, 0, 0]], dtype)
    alone = KMeans(5, init=X[:5], tol=0).fit(X)
    beside = KMeans(6, init=np.vstack([X[:5], outlier]), tol=0).fit(np.vstack([X, outlier]))
    assert_array_equal(beside.labels_, [*alone.labels_, 5])
    expected = np.vstack([alone.cluster_centers_, outlier])
    assert_allclose(beside.cluster_centers_, expected, rtol=4 * np.finfo(dtype).eps)
    assert beside.inertia_ == pytest.approx(alone.inertia_, rel=1e-6)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dtype", "exponent"), [(np.float32, -90), (np.float32, 100), (float, -900), (float, 990)]
)
def test_scale_changes_nothing_but_the_scale(backend, metric, dtype, exponent):
    X = gaussian(500, dtype=dtype)
    plain, scaled = (KMeans(6, metric, tol=1e-2).fit(rows) for rows in (X, np.ldexp(X, exponent)))
    assert scaled.n_iter_ == plain.n_iter_
    assert_array_equal(scaled.labels_, plain.labels_)
    undone = np.ldexp(scaled.cluster_centers_, -exponent * (metric == "euclidean"))
    assert_allclose(undone, plain.cluster_centers_, rtol=8 * np.finfo(dtype).eps)


def test_a_large_offset_costs_no_digits(backend):
    X = gaussian(600) + np.float32(1e5)
    model = KMeans(5, tol=0).fit(X)
    assert_array_equal(model.cluster_centers_, exact_means(X, model.labels_).astype(np.float32))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.01, np.float32), (0.01, np.float16), (1e-5, np.float64), (1e-12, np.float32)],
)
def test_small_multiples_of_the_identity(backend, value, dtype):
    X = (value * np.eye(8)).astype(dtype)
    model = KMeans(8).fit(X)
    assert_array_equal(model.cluster_centers_[model.labels_], X)
    assert model.inertia_ == 0
    expected = 2**0.5 * float(X[0, 0]) * (1 - np.eye(8))
    assert_allclose(model.transform(X)[:, model.labels_], expected, rtol=2e-7)


@pytest.mark.parametrize("init", SEEDINGS)
def test_copies_of_small_centres_get_their_own(backend, init):
    X = 0.01 * np.eye(5, 8, dtype=np.float32)[np.arange(1000) % 5]
    for seed in range(5):
        model = KMeans(5, init=init, random_state=seed).fit(X)
        assert_array_equal(model.cluster_centers_[model.labels_], X)
        assert model.inertia_ == 0


def test_close_wide_rows_keep_their_digits(backend):
    X = np.array([[1.0] * 1000, [1.001] * 1000], np.float32)
    assert KMeans(2).fit(X).transform(X).max() == pytest.approx(0.031624254, rel=2e-7)


def test_rows_that_differ_in_their_last_bit_are_told_apart(backend):
    X = np.ones((40, 3), np.float32)
    X[::2, 1] = np.nextafter(np.float32(1), 2)
    model = KMeans(2).fit(X)
    assert_array_equal(model.cluster_centers_[model.labels_], X)


def test_float16_rows_whose_squares_overflow_float16(backend):
    X = np.random.default_rng(0).uniform(0, 1000, (300, 512)).astype(np.float16)
    ours = KMeans(5, init=X[:5], tol=0).fit(X)
    theirs = sklearn.cluster.KMeans(5, init=X[:5].astype(float), tol=0).fit(X.astype(float))
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=1e-7)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-6)


@pytest.mark.parametrize("init", SEEDINGS)
@pytest.mark.parametrize("options", [{}, {"balanced": True}, {"metric": "cosine"}], ids=str)
def test_fewer_distinct_rows_than_clusters(backend, init, options):
    X = gaussian(9)[np.arange(17) % 9]
    for seed in range(5):
        with pytest.warns(ConvergenceWarning, match="9 distinct rows"):
            model = KMeans(10, init=init, random_state=seed, **options).fit(X)
        assert model.inertia_ <= (1e-12 if model.metric == "cosine" else 0)
        assert model.n_iter_ < model.max_iter


@pytest.mark.parametrize("metric", METRICS)
def test_all_rows_zero(backend, metric):
    with pytest.warns(ConvergenceWarning, match="1 of 3"):
        model = KMeans(3, metric).fit(np.zeros((20, 3), np.float32))
    assert not model.cluster_centers_.any()
    assert model.inertia_ == (20 if metric == "cosine" else 0)


@pytest.mark.parametrize("init", SEEDINGS)
@pytest.mark.parametrize("count", [1, 2, 300])
def test_as_many_clusters_as_rows(backend, init, count):
    X = gaussian(count)
    model = KMeans(count, init=init).fit(X)
    assert_array_equal(model.cluster_centers_[model.labels_], X)
    assert model.inertia_ == 0


def test_two_weighted_points(backend):
    model = KMeans(1).fit([[0.0], [1.0]], sample_weight=[2, 2])
    assert (model.inertia_, model.cluster_centers_.item()) == (1.0, 0.5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_equal_repeats(backend, metric, dtype):
    X, counts = gaussian(400, dtype=dtype), np.random.default_rng(1).integers(0, 6, 400)
    weighted = KMeans(7, metric, X[:7]).fit(X, sample_weight=counts)
    repeated = KMeans(7, metric, X[:7]).fit(np.repeat(X, counts, axis=0))
    assert weighted.n_iter_ == repeated.n_iter_
    assert_array_equal(np.repeat(weighted.labels_, counts), repeated.labels_)
    rounding = 4 * float(np.finfo(dtype).eps)
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, rtol=0, atol=rounding)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_, rel=rounding)


@pytest.mark.parametrize("weight", [1, 2.0**-200, 2.0**200])
def test_equal_weights_scale_only_the_inertia(backend, weight):
    X = gaussian(400)
    plain, weighted = (KMeans(7, init=X[:7]).fit(X, sample_weight=w) for w in (None, weight))
    weighted.inertia_ /= weight
    assert_same_fit(weighted, plain)


def test_light_rows_keep_their_digits_beside_heavy_ones(backend):
    X, own = blobs(np, 200, 3, 2)
    weights = np.random.default_rng(0).uniform(1, 2, 200) * np.where(own, 1e12, 1e-12)
    init = [X[own == 0][0], X[own == 1][0]]
    model = KMeans(2, init=init, tol=0).fit(X, sample_weight=weights)
    assert_allclose(model.cluster_centers_, exact_means(X, model.labels_, weights), rtol=1e-6)


@pytest.mark.parametrize("init", SEEDINGS)
@pytest.mark.parametrize("distance", [100, 1e30])
def test_rows_of_no_weight_get_labels_and_nothing_else(backend, init, distance):
    X, weights = gaussian(400), np.arange(400) % 2
    X[::2] += distance
    model = KMeans(5, init=init, tol=0).fit(X, sample_weight=weights)
    assert_allclose(model.cluster_centers_, exact_means(X, model.labels_, weights), atol=1e-6)
    assert model.inertia_ == pytest.approx(np.square(model.distances_[1::2], dtype=float).sum())
    assert_agrees_with_nearest(model, X)


@may_leave_empty_clusters
@pytest.mark.parametrize("init", SEEDINGS)
def test_fewer_weighted_rows_than_clusters(backend, init):
    model = KMeans(5, init=init).fit(gaussian(50), sample_weight=np.arange(50) < 3)
    assert model.inertia_ == 0
    assert np.isfinite(model.cluster_centers_).all()


@pytest.mark.parametrize("metric", METRICS)
def test_inertia_never_rises(backend, metric):
    X = embeddings(np, 1000, 128)
    inertias = [KMeans(16, metric, X[:16], max_iter=n, tol=0).fit(X).inertia_ for n in range(1, 12)]
    assert all(after <= before for before, after in pairwise(inertias))
    assert inertias[-1] < inertias[0]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "X",
    [
        embeddings(np, 3000, 128),
        gaussian(5000),
        gaussian(3000) + np.float32(1e4),
        np.round(gaussian(3000) * 2),
        gaussian(3000) * np.float32(10) ** np.linspace(-15, 15, 3000, dtype=np.float32)[:, None],
        gaussian(3000) * (np.arange(3000) % 7 > 0)[:, None],
    ],
    ids=["embeddings", "noise", "offset", "lattice", "all scales", "zero rows"],
)
@may_leave_empty_clusters
def test_skipping_rows_changes_no_round(backend, metric, X):
    whole = KMeans(40, metric, X[-40:], max_iter=15, tol=0).fit(X)
    assert_agrees_with_nearest(whole, X)
    if metric == "euclidean":  # cosine scales given centres again, which may move their last bit
        centres = X[-40:]
        for _ in range(whole.n_iter_):
            centres = KMeans(40, init=centres, max_iter=1, tol=0).fit(X).cluster_centers_
        assert_array_equal(whole.cluster_centers_, centres)


@may_leave_empty_clusters
@given(
    X=arrays(
        np.float32,
        st.tuples(st.integers(6, 30), st.just(3)),
        elements=st.floats(-(2.0**100), 2.0**100, width=32) | st.sampled_from([0.0, 1.0, 2.0]),
    ),
    n_clusters=st.integers(1, 6),
    metric=st.sampled_from(METRICS),
    init=st.sampled_from(SEEDINGS),
    balanced=st.booleans(),
)
def test_any_fit_is_consistent(backend, X, n_clusters, metric, init, balanced):
    model = KMeans(n_clusters, metric, init, max_iter=10, balanced=balanced).fit(X)
    assert_agrees_with_nearest(model, X)
    terms = model.distances_.astype(float) ** (2 if metric == "euclidean" else 1)
    assert model.inertia_ == pytest.approx(terms.sum(), rel=1e-6, abs=0)


@pytest.mark.parametrize("init", SEEDINGS)
def test_the_seed_decides_the_fit(backend, init):
    X = gaussian(500)
    first, again, other = (KMeans(9, init=init, random_state=seed).fit(X) for seed in (0, 0, 1))
    assert_same_fit(again, first)
    assert other.inertia_ != first.inertia_


@pytest.mark.parametrize("init", SEEDINGS)
def test_more_starts_keep_the_best(backend, init):
    X = blobs(np, 600, 3, 30)[0]
    fits = [KMeans(20, init=init, n_init=count).fit(X) for count in (1, 2, 4, 10)]
    assert all(more.inertia_ <= fewer.inertia_ for fewer, more in pairwise(fits))
    assert fits[-1].inertia_ < fits[0].inertia_
    assert_agrees_with_nearest(fits[-1], X)
    assert_same_fit(KMeans(20, init=init, n_init="auto").fit(X), fits[-(init == "random")])


@pytest.mark.parametrize(
    ("width", "count", "seeds"), [(30, 5, range(360, 400)), (128, 50, range(10))], ids=str
)
def test_far_apart_blobs_are_found_from_every_seed(backend, width, count, seeds):
    X, truth = blobs(np, 1000, width, count)
    for seed in seeds:
        assert adjusted_rand_score(KMeans(count, random_state=seed).fit(X).labels_, truth) == 1


def test_seeding_is_as_good_as_that_of_scikit_learn(backend):
    X = embeddings(np, 3000, 128)
    ours, theirs = (
        np.mean([kind(100, max_iter=1, random_state=seed).fit(X).inertia_ for seed in range(3)])
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    assert ours < 1.02 * theirs


def test_cosine_is_spherical_kmeans(backend):
    X = embeddings(np, 600, 128).astype(float) * np.logspace(-100, 100, 600)[:, None]
    centres = unit(X[:6])
    for _ in range(5):
        labels = true_matrix(X, centres, "cosine").argmin(axis=1)
        centres = unit([unit(X[labels == label]).sum(axis=0) for label in range(6)])
    model = KMeans(6, "cosine", X[:6], max_iter=5, tol=0).fit(X)
    assert_allclose(model.cluster_centers_, centres, rtol=0, atol=1e-14)
    assert model.inertia_ == pytest.approx(true_matrix(X, centres, "cosine").min(axis=1).sum())


@pytest.mark.parametrize("init", SEEDINGS)
def test_cosine_gives_no_centre_to_all_zero_rows(backend, init):
    X = gaussian(300)
    X[::2] = 0
    model = KMeans(6, "cosine", init).fit(X)
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)
    assert (model.distances_[::2] == 1).all()
    assert (model.transform(X[:1]) == 1).all()


def test_cosine_keeps_a_centre_whose_rows_cancel(backend):
    X = np.array([[1, 0, 0], [-1, 0, 0]], np.float32)
    model = KMeans(1, "cosine", [[0, 2, 0]]).fit(X)
    assert_same_arrays([model.cluster_centers_], [np.array([[0, 1, 0]], np.float32)])


@pytest.mark.parametrize(
    ("n_clusters", "options"),
    [
        (16, {"max_iter": 20}),
        (100, {}),
        (100, {"max_iter": 20, "metric": "cosine"}),
        (256, {"max_iter": 20, "init": "random"}),
        (512, {"max_iter": 20}),
    ],
    ids=str,
)
def test_balanced_leaves_no_cluster_empty_or_over_twice_the_mean(backend, n_clusters, options):
    X = embeddings(np, 20_000, 128)
    model = KMeans(n_clusters, balanced=True, **options).fit(X)
    assert model.cluster_sizes_.min() > 0
    assert model.cluster_sizes_.max() <= 2 * len(X) / n_clusters
    assert_agrees_with_nearest(model, X)


def test_balanced_evens_out_many_clusters(backend):
    X = embeddings(np, 40_000, 128)
    plain, balanced = (KMeans(1024, balanced=flag, max_iter=20).fit(X) for flag in (False, True))
    assert plain.cluster_sizes_.max() > 3 * len(X) / 1024
    assert 0 < balanced.cluster_sizes_.min() <= balanced.cluster_sizes_.max() <= 2 * len(X) / 1024
    assert balanced.inertia_ < 1.01 * plain.inertia_


@pytest.mark.parametrize("factor", [100, 1e4])
def test_balanced_leaves_outliers_their_own_clusters(backend, factor):
    X = embeddings(np, 5_000, 128)
    X[:5] *= factor
    model = KMeans(32, balanced=True).fit(X)
    assert model.cluster_sizes_[model.labels_[:5]].tolist() == [1] * 5
    assert 0 < model.cluster_sizes_.min() <= model.cluster_sizes_.max() <= 2 * len(X) / 32


def test_balanced_says_when_equal_rows_defeat_it(backend):
    X = gaussian(1_000)
    X[:400] = X[0]
    with pytest.warns(ConvergenceWarning, match="times the mean size"):
        KMeans(16, balanced=True, max_iter=10).fit(X)


def test_all_zero_rows_do_not_keep_a_spherical_cluster_to_themselves(backend):
    X = np.abs(gaussian(600))
    X[:200] = 0
    for seed in range(5):
        model = KMeans(5, "cosine", "random", random_state=seed).fit(X)
        assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)
