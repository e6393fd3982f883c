"""The fuzzy simplicial set, against its definition in float64 and against umap-learn."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from distgpu import UMAP, knn_graph
from tests.oracles import gaussian

X = gaussian(60, 4)
CLASSES, VALUES = np.arange(60) % 4 - 1, gaussian(60, 1, seed=1)[:, 0]


def graph_of(rows, y=None, **options):
    return UMAP(n_epochs=0, init="random", **options).fit(rows, y).graph_.toarray()


def one_way(rows, k, connectivity=1.0):
    distances, weights = cdist(rows, rows), np.zeros((len(rows),) * 2)
    for row, own in enumerate(distances):
        ids = own.argsort()[1:k]
        gaps = (own[ids] - np.interp(connectivity, range(k), [0, *own[ids]])).clip(0)

        def excess(width, gaps=gaps):
            return np.exp(-gaps / width).sum() - np.log2(k)

        least = 1e-3 * own[ids].sum() / k
        width = brentq(excess, least, 1e3) if excess(least) < 0 else least
        weights[row, ids] = np.exp(-gaps / width)
    return weights


def union(weights):
    return weights + weights.T - weights * weights.T


def reset(weights):
    return union(weights / weights.max(axis=1, keepdims=True))


@settings(max_examples=10)
@given(st.integers(3, 30), st.floats(0, 1), st.floats(1, 3), st.sampled_from([1e-15, 1, 1e15]))
def test_it_is_the_definition_at_any_scale(k, share, connectivity, scale):
    weights = one_way(X, k, connectivity)
    options = {"set_op_mix_ratio": share, "local_connectivity": connectivity}
    found = graph_of(X * np.float32(scale), n_neighbors=k, **options)
    assert_allclose(found, share * union(weights) + (1 - share) * weights * weights.T, atol=2e-4)
    assert_array_equal(found, found.T)


def test_labels_of_any_type_weaken_links_between_classes_and_to_unknown_rows():
    is_unknown = (CLASSES[:, None] < 0) | (CLASSES < 0)
    lengths = np.where(is_unknown, 1, 10 * (CLASSES[:, None] != CLASSES))
    expected = reset(union(one_way(X, 15)) * np.exp(-lengths))
    for y in CLASSES, CLASSES.astype(float), np.array([-1, "c", "b", "a"], object)[CLASSES + 1]:
        assert_allclose(graph_of(X, y, target_weight=0.75), expected, atol=1e-4)


def test_a_continuous_target_multiplies_the_two_sets():
    data, target = union(one_way(X, 15)), one_way(VALUES[:, None], 6)
    left = np.where(data > 0, data, data[data > 0].min() / 2)
    right = np.where(target > 0, target, np.clip(target[target > 0].min() / 2, 1e-8, 1e-4))
    expected = reset(left ** (1 / 3) * right * (data + target > 0))
    found = graph_of(X, VALUES, target_metric="l2", target_weight=0.75, target_n_neighbors=6)
    assert_allclose(found, expected, atol=2e-4)


def test_each_way_to_give_neighbours_uses_the_nearest_15_of_30():
    graph, expected = knn_graph(X, 30), graph_of(X)
    stored = graph.to_csr()
    lists = stored.indices.reshape(60, 31), stored.data.reshape(60, 31)
    assert_array_equal(graph_of(graph), expected)
    assert_array_equal(graph_of(X, precomputed_knn=lists), expected)
    assert_allclose(graph_of(stored, metric="precomputed"), expected, atol=1e-5)
    assert_allclose(graph_of(cdist(X, X), metric="precomputed"), expected, atol=1e-4)
    assert_allclose(graph_of(csr_array(X)), expected, atol=1e-4)


def test_rows_with_nothing_in_common_are_not_linked_and_still_get_a_place():
    sets = np.kron(np.eye(8), 1 - np.eye(4))[:-3]
    model = UMAP(metric="jaccard", n_epochs=10).fit(sets)
    assert_array_equal(model.graph_.toarray() > 0, (sets @ sets.T > 0) & ~np.eye(29, dtype=bool))
    assert np.isfinite(model.embedding_).all()


@pytest.mark.skipif(not os.getenv("DISTGPU_SLOW_TESTS"), reason="umap-learn compiles for a minute")
@pytest.mark.parametrize(
    ("y", "options"),
    [
        (None, {}),
        (None, {"n_neighbors": 2, "spread": 3.0, "min_dist": 0.0}),
        (None, {"metric": "cosine", "local_connectivity": 2.5, "set_op_mix_ratio": 0.3}),
        (None, {"disconnection_distance": 1.5, "local_connectivity": 0.5}),
        (CLASSES, {}),
        (CLASSES, {"target_weight": 1.0}),
        (VALUES, {"target_metric": "l2"}),
        (VALUES, {"target_metric": "l1", "target_weight": 0.2, "target_n_neighbors": 5}),
    ],
)
def test_it_and_the_curve_match_umap_learn(y, options):
    umap = pytest.importorskip("umap")
    options = options | {"n_epochs": 0, "init": "random", "compatibility_layout": True}
    # If it went on to a layout, it would drop the weakest links from its graph_.
    ours, theirs = UMAP(**options).fit(X, y), umap.UMAP(transform_mode="graph", **options).fit(X, y)
    assert_allclose(ours.graph_.toarray(), theirs.graph_.toarray(), atol=1e-4)
    assert_allclose([ours.a_, ours.b_], [theirs._a, theirs._b], rtol=1e-3)
