"""Starts, layouts and new rows."""

import pickle

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import distgpu
from benchmarks.benchdata import blobs
from distgpu import UMAP, Graph, knn_graph
from tests.oracles import gaussian

DIGITS, NUMBERS = load_digits(return_X_y=True)
X = gaussian(60, 4)


def share_beside_own_class(places, labels):
    return (labels[cdist(places, places).argsort(axis=1)[:, 1]] == labels).mean()


def test_digits_keep_their_neighbours_and_new_ones_join_them(backend):
    model = UMAP(n_epochs=150).fit(DIGITS[:700])
    assert model.embedding_.dtype == np.float64
    assert trustworthiness(DIGITS[:700], model.embedding_, n_neighbors=15) > 0.98
    placed = model.transform(DIGITS[690:900])
    nearest = KNeighborsClassifier().fit(model.embedding_, NUMBERS[:700])
    assert nearest.score(placed[10:], NUMBERS[700:900]) > 0.9
    assert_array_equal(placed[:10], model.embedding_[690:])
    assert_array_equal(model.transform(DIGITS[[899, 750]]), placed[[209, 60]])
    assert cdist(placed[10:], model.embedding_).min() > 0
    assert_allclose([model.a_, model.b_], [1.577, 0.895], atol=1e-3)  # as umap-learn fits them


def test_the_start_is_the_lowest_eigenvectors(backend):
    model = UMAP(n_epochs=0).fit(np.random.default_rng(0).uniform(0, [3, 2], (300, 2)))
    weights = model.graph_.toarray().astype(float)
    degrees = np.diag(weights.sum(axis=1))
    vectors = eigh(degrees - weights, degrees, subset_by_index=[1, 2])[1]
    assert (abs(np.corrcoef(vectors.T, model.embedding_.T).diagonal(2)) > 0.999).all()


@pytest.mark.parametrize("width", [1, 2, 5])
def test_large_and_small_components_start_apart_each_in_its_own_order(backend, width):
    sizes = [90, 60, *[20] * 12]
    labels, along = np.repeat(range(14), sizes), np.concatenate([np.arange(n) for n in sizes])
    rows = (1000.0 * labels + along**1.1)[:, None]
    start = UMAP(5, width, n_epochs=0).fit_transform(rows)
    assert share_beside_own_class(start, labels) == 1
    for own in range(14):
        places = start[labels == own]
        steps = np.linalg.norm(np.diff(places, axis=0), axis=1)
        assert steps.mean() < cdist(places, places).mean() / 3


@pytest.mark.parametrize("width", [1, 3, 20])
def test_blobs_stay_apart_in_any_number_of_dimensions(backend, width):
    rows, labels = blobs(np, 200, 8, 4)
    places = UMAP(n_components=width, n_epochs=40).fit_transform(rows)
    assert (places.shape, places.dtype) == ((200, width), np.float32)
    assert share_beside_own_class(places, labels) > 0.95


def test_labels_part_rows_that_nothing_else_does(backend):
    rows, labels = gaussian(200, 4), np.arange(200) % 2
    assert share_beside_own_class(UMAP(n_epochs=60).fit_transform(rows, labels), labels) > 0.95


def test_500_identical_rows_among_5000(backend):
    rows = gaussian(5000, 4)
    rows[:500] = rows[0]
    model = UMAP(n_epochs=10).fit(rows)
    assert np.isfinite(model.embedding_).all()
    assert_array_equal(model.transform(rows.copy()), model.embedding_)


@pytest.mark.parametrize("rows", [np.zeros((30, 2)), X[:2], X[:3], X[:15]])
@pytest.mark.filterwarnings("ignore:X has only")
def test_equal_or_few_rows_get_finite_places(backend, rows):
    model = UMAP(n_epochs=10).fit(rows)
    assert np.isfinite([model.embedding_, model.transform(rows + 1)]).all()


@pytest.mark.parametrize("b", [0.01, 100])
def test_a_flat_or_steep_curve_gives_finite_places(backend, b):
    assert np.isfinite(UMAP(a=1, b=b, n_epochs=10).fit_transform(X)).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_a_saved_or_pickled_model_is_the_same(tmp_path, form):
    options = {"n_epochs": 12, "init": X[:, :2] * 3, "target_metric": "l2", "random_state": None}
    model, new = UMAP(**options).fit(form(X), X[:, 3]), form(gaussian(5, 4, seed=1))
    model.save(tmp_path / "model")
    loaded = distgpu.load(tmp_path / "model")
    assert_array_equal(clone(loaded).fit_transform(form(X), X[:, 3]), model.embedding_)
    for other in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_array_equal(other.transform(form(X)), model.embedding_)
        assert_array_equal(other.transform(new), model.transform(new))
        assert_array_equal(other.graph_.toarray(), model.graph_.toarray())


def test_a_pickle_outlives_the_fitted_file(tmp_path):
    np.save(path := tmp_path / "rows.npy", X)
    model = UMAP(n_epochs=3).fit(path)
    pickled, expected = pickle.dumps(model), model.transform(X[:5] + 0.1)
    path.unlink()
    assert_array_equal(pickle.loads(pickled).transform(X[:5] + 0.1), expected)


def test_bfloat16_rows_are_saved(tmp_path):
    model = UMAP(n_epochs=3).fit(rows := X.astype(ml_dtypes.bfloat16))
    model.save(tmp_path / "model")
    assert_array_equal(distgpu.load(tmp_path / "model").transform(rows), model.embedding_)


def test_rows_that_change_after_the_fit_give_no_wrong_places(backend, tmp_path):
    dense, stored, new = X.copy(), sparse.csr_matrix(X), X[:5] + 0.1
    model, of_stored = UMAP(n_epochs=3).fit(dense), UMAP(n_epochs=3).fit(stored)
    expected = of_stored.transform(new)
    dense[-1, -1] += 1
    stored.data *= -1
    assert_array_equal(of_stored.transform(new), expected)
    for call, argument in (model.transform, dense), (model.save, tmp_path / "model"):
        with pytest.raises(ValueError, match="changed in place"):
            call(argument)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"densmap": True}, None, "densmap=True is not supported"),
        ({"output_metric": "haversine"}, None, "output_metric='haversine' is not supported"),
        ({"metric": "inner_product"}, None, "metric must be one of"),
        ({"metric": "precomputed"}, None, "X must be square"),
        ({"n_neighbors": 1}, None, "n_neighbors must be a whole number of 2 or more"),
        ({"min_dist": 2}, None, "min_dist must be a number from 0 to 1"),
        ({"a": 1.0}, None, "a and b go together"),
        ({"init": X}, None, r"init has shape \(60, 4\)"),
        ({"init": X[:, :2] * np.inf}, None, "init has NaN or infinity in row 0"),
        ({"precomputed_knn": (X.argsort(), X)}, None, "is not nearest first"),
        ({}, [0, 1], "X has 60 rows"),
        ({}, [0] * 59 + [np.nan], "y has no label in row 59"),
        ({}, pd.Series([1] * 59 + [None], dtype="Int64"), "y has no value in row 59"),
        ({}, pd.Series(["a"] * 59 + [None], dtype="string"), "y has no value in row 59"),
        ({"target_metric": "l2"}, [0] * 59 + [np.nan], "y has NaN or infinity in row 59"),
    ],
)
def test_bad_parameters_are_refused_by_name(options, y, message):
    with pytest.raises(ValueError, match=message):
        UMAP(**options).fit(X, y)


def test_what_a_graph_cannot_do_is_refused():
    graph = knn_graph(X, 14)
    with pytest.raises(ValueError, match="n_neighbors=16 needs a graph with k=15"):
        UMAP(16).fit(graph)
    with pytest.raises(ValueError, match="neither may be a graph"):
        UMAP(n_epochs=0).fit(X).fit(graph).transform(X)
    with pytest.raises(ValueError, match="UMAP needs distances"):
        UMAP().fit(knn_graph(X, 14, "inner_product"))
    with pytest.raises(ValueError, match="a neighbour that is no row, in row 0"):
        UMAP().fit(Graph(graph.parameters, {}, [graph.distances, graph.indices + 60]))


@parametrize_with_checks([UMAP(5, n_epochs=3, init="random")])
def test_it_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)
