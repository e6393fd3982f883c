"""Each metric in float64 by SciPy, and how near to that a matrix must be."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import rel_entr

DISTRIBUTIONS = ("hellinger", "jensenshannon", "kl_divergence")
BOOLEAN = ("russellrao", "jaccard", "dice")


def shares(rows):
    return rows / rows.sum(axis=1, keepdims=True)


def true_distances(X, Y, metric, p=2):
    X, Y = X.astype(float), Y.astype(float)
    if metric == "inner_product":
        return X @ Y.T
    if metric == "hellinger":
        return cdist(np.sqrt(shares(X)), np.sqrt(shares(Y))) / np.sqrt(2)
    if metric == "kl_divergence":
        return rel_entr(shares(X)[:, None], shares(Y)).sum(axis=2)
    if metric in BOOLEAN:
        X, Y = X != 0, Y != 0
    options = {"p": p} if metric == "minkowski" else {}
    matrix = cdist(X, Y, "cityblock" if metric == "manhattan" else metric, **options)
    # SciPy gives NaN where a row has no direction, where both are zero, and for a root of -1e-17.
    return np.where(np.isnan(matrix), float(metric in ("cosine", "correlation")), matrix)


def assert_true_distances(found, X, Y, metric, p=2):
    expected, is_wide = true_distances(X, Y, metric, p), np.float64 in (X.dtype, Y.dtype)
    assert found.dtype == (np.float64 if is_wide else np.float32)
    found, X, Y = np.asarray(found, float), X.astype(float), Y.astype(float)
    bound = 1e-9 if is_wide else 1e-6
    if metric in ("cosine", "correlation"):
        assert_allclose(found, expected, rtol=0, atol=bound)
    elif metric in ("hellinger", "jensenshannon"):
        assert_allclose(found**2, expected**2, rtol=0, atol=bound)
    elif metric == "inner_product":
        assert (abs(found - expected) <= bound * (abs(X) @ abs(Y.T))).all()
    elif metric == "kl_divergence":
        assert_allclose(found, expected, rtol=bound, atol=bound * (1 + np.log(X.shape[1])))
    else:
        assert_allclose(found, expected, rtol=1e-9 if is_wide else 1e-4)
