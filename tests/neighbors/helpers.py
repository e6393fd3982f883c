"""Rows with structure, and float64 checks of graphs and duplicates."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.oracles import gaussian, true_matrix

DESCENT_ROWS = 2500
"""Fewer rows have too few cells, and are searched exactly."""


def structured(count=DESCENT_ROWS, width=16, seed=0):
    """Rows of eight dimensions, in any width."""
    return gaussian(count, 8, seed=seed) @ gaussian(8, width, seed=seed + 1)


def check_lists(graph, n_rows, k):
    """Full, sorted, free of repeats and of the row itself."""
    indices, sign = graph.indices, -1 if graph.metric == "inner_product" else 1
    assert indices.shape == graph.distances.shape == (n_rows, k)
    assert indices.dtype == np.int64
    assert indices.min() >= 0 and indices.max() < n_rows
    assert (indices != np.arange(n_rows)[:, None]).all()
    assert np.diff(np.sort(indices)).all()
    assert (np.lexsort((indices, sign * graph.distances)) == np.arange(k)).all()


def true_recall(graph, X, k):
    """Also checks the lists, and their distances to within the promise."""
    check_lists(graph, len(X), k)
    is_wide, metric = X.dtype == np.float64, graph.metric
    assert graph.distances.dtype == (np.float64 if is_wide else np.float32)
    truth = true_matrix(X, X, metric)
    listed = np.take_along_axis(truth, graph.indices, 1)
    if metric == "inner_product":
        sizes = np.take_along_axis(
            true_matrix(*[abs(X.astype(float))] * 2, metric), graph.indices, 1
        )
    else:
        sizes = 1 if metric == "cosine" else 10 * listed
    slack = (1e-10 if is_wide else 1e-6) * sizes
    assert (abs(graph.distances - listed) <= slack).all()

    sign = -1 if metric == "inner_product" else 1
    truth *= sign
    np.fill_diagonal(truth, np.inf)
    truth.partition(k - 1)
    return (sign * listed <= truth[:, k - 1 : k] + 2 * slack).mean()


def check_duplicates(found, X, threshold):
    """Returns the share of the rows with a duplicate that have their most similar one."""
    cosines = 1 - true_matrix(X, X, "cosine")
    cosines[~np.tri(len(X), k=-1, dtype=bool)] = -2
    best, (rows,) = cosines.max(axis=1), np.nonzero(found.duplicate_of >= 0)
    assert_array_equal(found.keep, found.duplicate_of == -1, strict=True)
    assert_array_equal(np.isnan(found.similarity), found.keep)
    assert (found.similarity[rows].astype(float) >= threshold).all()
    assert (abs(found.similarity[rows] - cosines[rows, found.duplicate_of[rows]]) <= 1e-6).all()
    has_one = best >= threshold + 1e-6
    return (found.similarity >= best - 2e-6)[has_one].mean() if has_one.any() else 1
