"""The spanning tree is minimal, and the clusters are scikit-learn's."""

import dask.config
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import pdist, squareform
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score, pairwise_distances
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.benchdata import blobs
from distgpu import HDBSCAN, Graph, knn_graph
from distgpu.backend.metrics import DISTANCES
from distgpu.backend.precision import FLOAT64
from distgpu.backend.select import get_backend
from distgpu.distances.neighbours import Search
from tests.hdbscan.helpers import check_tree, outcome, patches
from tests.oracles import assert_same_arrays
from tests.spectral.helpers import graph_of

X = patches(400)


@settings(max_examples=30)
@given(st.integers(2, 120), st.integers(1, 9), st.integers(0, 99), st.sampled_from([1, 0.5, 3]))
def test_the_tree_is_minimal_however_little_the_graph_proves(monkeypatch, n, samples, seed, alpha):
    monkeypatch.setattr("distgpu.hdbscan.jobs.SPARE_NEIGHBOURS", 1)
    monkeypatch.setattr("distgpu.hdbscan.bridges.STEP_SECONDS", 0)
    monkeypatch.setattr("distgpu.hdbscan.bridges.LEAST_STEP_ROWS", 40)
    rows = patches(n, 1 + seed % 4, seed)
    rows = rows.round() if seed % 3 == 0 else rows  # ties, and copies
    check_tree(HDBSCAN(min_samples=min(samples, n), alpha=alpha).fit(rows), rows)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "cityblock"])
def test_metrics(backend, metric):
    rows = patches(300, 5).astype(np.float32)
    check_tree(HDBSCAN(metric=metric).fit(rows), rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cluster_selection_method": "leaf"},
        {"min_cluster_size": 250, "allow_single_cluster": True},
        {"min_cluster_size": 250},
        {"max_cluster_size": 30},
    ],
    ids=str,
)
def test_with_no_ties_all_is_as_in_scikit_learn(backend, options):
    """With two samples, a pair's mutual reachability is its distance."""
    options = {"min_samples": 2, "store_centers": "both", "copy": True} | options
    ours, theirs = HDBSCAN(**options).fit(X), cluster.HDBSCAN(**options).fit(X)
    assert_array_equal(ours.labels_, theirs.labels_)
    for name in "probabilities_", "centroids_", "medoids_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9)
    assert adjusted_rand_score(*(own.dbscan_clustering(0.5, 4) for own in (ours, theirs))) == 1


@pytest.mark.parametrize("method", ["eom", "leaf"])
@pytest.mark.parametrize(
    ("epsilon", "is_one"), [(0.4, False), (1.5, False), (20, False), (20, True)]
)
def test_epsilon_is_as_in_the_hdbscan_package(backend, method, epsilon, is_one):
    """scikit-learn 1.9 fails on it beside NumPy 2.4."""
    options = {"cluster_selection_method": method, "allow_single_cluster": is_one}
    options["cluster_selection_epsilon"] = float(epsilon)
    ours = HDBSCAN(5, 2, **options).fit(X)
    theirs = pytest.importorskip("hdbscan").HDBSCAN(5, 1, algorithm="generic", **options).fit(X)
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.probabilities_, theirs.probabilities_)


@pytest.mark.parametrize("min_samples", [3, 10])
def test_a_row_counts_itself_and_only_ties_differ(backend, min_samples):
    ours = HDBSCAN(15, min_samples).fit(X)
    theirs = cluster.HDBSCAN(15, min_samples, copy=True).fit(X)
    assert_allclose(ours.minimum_spanning_tree_[:, 2], theirs._single_linkage_tree_["value"])
    assert adjusted_rand_score(ours.labels_, theirs.labels_) > 0.98


def test_a_matrix_of_distances_gives_what_its_rows_do(backend):
    matrix = squareform(pdist(X))
    ours, expected = HDBSCAN(5, 4, metric="precomputed").fit(matrix), HDBSCAN(5, 4).fit(X)
    assert_allclose(*(model.minimum_spanning_tree_[:, 2] for model in (ours, expected)))
    assert adjusted_rand_score(ours.labels_, expected.labels_) == 1
    matrix[:9, 9:] = matrix[9:, :9] = np.inf
    assert_array_equal(HDBSCAN(10, 4, metric="precomputed").fit_predict(matrix)[:9], -1)


def test_rows_too_far_apart_for_their_type(backend):
    rows = np.concatenate([X[:40] * 1e33 + side * 3e38 for side in (-1, 1)]).astype(np.float32)
    model = HDBSCAN(30, 3).fit(rows)
    assert adjusted_rand_score(model.labels_, np.arange(80) // 40) == 1
    assert np.isinf(model.minimum_spanning_tree_[-1, 2])


def test_far_blobs(backend):
    rows, classes = blobs(np, 1000, 30, 5)
    assert adjusted_rand_score(HDBSCAN(25, 5).fit_predict(rows), classes) == 1


@pytest.mark.parametrize("power", [-80, 80])
def test_any_scale_gives_the_same(backend, power):
    rows = X.astype(np.float32)
    plain, scaled = (HDBSCAN().fit(own) for own in (rows, np.ldexp(rows, power)))
    assert_same_arrays(outcome(scaled)[:3], outcome(plain)[:3])
    assert_allclose(*(m.all_points_membership_vectors() for m in (plain, scaled)), atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["eom", "leaf"])
def test_identical_rows_stay_together_and_all_is_finite(backend, method):
    rows = patches(5000 if method == "eom" else 500, 3).astype(np.float32)
    rows[::10] = rows[1]
    model = HDBSCAN(20, 5, cluster_selection_method=method).fit(rows)
    assert set(model.labels_[::10]) == {model.labels_[1]} != {-1}
    soft = model.all_points_membership_vectors(), model.membership_vector(rows[:50])
    assert all(np.isfinite(array).all() for array in (*outcome(model), *soft))
    assert_array_equal(HDBSCAN().fit_predict(np.zeros((30, 2))), -1)


def test_a_graph_proves_some_edges(backend):
    expected = HDBSCAN(10, 5).fit(X)
    whole, few = (HDBSCAN(10, 5).fit(knn_graph(X, k)) for k in (len(X) - 1, 6))
    assert whole.n_unproven_edges_ == expected.n_unproven_edges_ == 0
    check_tree(whole, X)
    heights, least = (model.minimum_spanning_tree_[:, 2] for model in (few, expected))
    assert (heights >= least).all()
    assert 0 < np.count_nonzero(~np.isin(heights, least)) <= few.n_unproven_edges_ < len(X) / 2
    assert adjusted_rand_score(few.labels_, expected.labels_) > 0.9
    assert HDBSCAN().fit(graph_of(X, 30)).n_unproven_edges_ == len(X) - 1  # not known as exact
    with pytest.raises(ValueError, match="fitted to a graph"):
        few.predict(X)


def test_a_graphs_small_components_are_noise(backend):
    rows = np.concatenate([X[:30] / 20 + 50, X[30:60] / 20, *(X[:3] + 999 * i for i in (1, 2, 3))])
    labels = HDBSCAN(5, 3).fit_predict(knn_graph(rows, 2))
    assert_array_equal(labels[60:], -1)


def _spoilt(name, value):
    graph = graph_of(X, 5)
    getattr(graph, name)[7, 2] = value
    return graph


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"min_cluster_size": 1}, X, "min_cluster_size must be"),
        ({"min_samples": 401}, X, "min_samples=401 needs at least 401 rows.*400"),
        ({"min_samples": 7}, graph_of(X, 5), "needs a graph with k=6"),
        ({"cluster_selection_epsilon": -1}, X, "cluster_selection_epsilon must be"),
        ({"cluster_selection_method": "top"}, X, "one of eom, leaf"),
        ({"allow_single_cluster": "no"}, X, "true or false"),
        ({"alpha": 0}, X, "alpha must be a number above 0"),
        ({"metric": "precomputed"}, X, "must be square"),
        ({"metric": "precomputed"}, np.tri(9), "must be symmetric"),
        ({"metric": "inner_product"}, X, "needs a distance"),
        ({"metric_params": {"V": 1}}, X, "metric_params can only"),
        ({}, Graph({"metric": "inner_product"}, {}, [np.ones((9, 5))] * 2), "needs a distance"),
        ({}, _spoilt("indices", 400), "a neighbour that is no row"),
        ({}, _spoilt("distances", -1), "negative or NaN in row 7"),
        ({"store_centers": "both"}, graph_of(X, 5), "store_centers needs the rows"),
        ({}, sparse.csr_array(X), "X is sparse"),
        ({}, np.where(np.arange(400)[:, None] == 301, np.nan, X), "infinity in row 301"),
    ],
)
def test_refusals(options, data, message):
    with pytest.raises(ValueError, match=message):
        HDBSCAN(**options).fit(data)


def test_scikit_learn_conventions():
    with dask.config.set({"distgpu.backend": "cpu"}):
        check_estimator(HDBSCAN(), on_skip=None)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("room", [1 << 14, 1 << 24])
def test_a_search_with_limits_lists_only_what_is_before_them(metric, room):
    limits, search = (
        np.array([0, 1, 3, 4, 90, 400]),
        Search(DISTANCES[metric].measure, 4, FLOAT64, room),
    )
    costs, ids = search.best(get_backend("cpu"), X[-6:] + 1, X, limits=limits)
    expected = np.where(
        np.arange(400) < limits[:, None], pairwise_distances(X[-6:] + 1, X, metric), np.inf
    )
    assert_allclose(costs, np.sort(expected)[:, :4])
    assert_allclose(costs, np.take_along_axis(expected, ids, 1))
