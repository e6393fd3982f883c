"""Each metric in float64 by SciPy, and how near to that a matrix must be."""

from decimal import Decimal, localcontext

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import rel_entr

DISTRIBUTIONS = ("hellinger", "jensenshannon", "kl_divergence")
BOOLEAN = ("russellrao", "jaccard", "dice")
KL_FLOORS = {np.float32: 1e-13, np.float64: 1e-30}
"""About the square of a share's rounding."""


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
        sizes = abs(rel_entr(shares(X)[:, None], shares(Y))).sum(axis=2)
        # In float64 the floor is SciPy's own, from the rounding of its shares.
        allowed = bound * sizes + (1e-15 if is_wide else KL_FLOORS[np.float32])
        is_finite = np.isfinite(expected)
        assert (found[~is_finite] == np.inf).all()
        assert (abs(found[is_finite] - expected[is_finite]) <= allowed[is_finite]).all()
    else:
        assert_allclose(found, expected, rtol=1e-9 if is_wide else 1e-4)


def nearly_equal_rows(width, dtype):
    """A row, and others that differ from it by a last bit up to a factor of a few."""
    random = np.random.default_rng(width)
    row = np.exp(3 * random.standard_normal(width))
    changes = np.geomspace(np.finfo(dtype).eps, 1, 12)[:, None]
    others = row * np.exp(changes * random.standard_normal((12, width)))
    return row[None].astype(dtype), np.vstack([others, row * 3]).astype(dtype)


def assert_kl_to_sixty_digits(found, X, Y):
    def exact_shares(row):
        values = [Decimal(float(value)) for value in row]
        total = sum(values)
        return [value / total for value in values]

    bound = Decimal("1e-9" if X.dtype == np.float64 else "1e-6")
    with localcontext(prec=60):
        for i, j in np.ndindex(found.shape):
            pairs = zip(exact_shares(X[i]), exact_shares(Y[j]), strict=True)
            terms = [x * (x / y).ln() for x, y in pairs]
            error = abs(Decimal(float(found[i, j])) - sum(terms))
            assert error - bound * sum(map(abs, terms)) <= KL_FLOORS[X.dtype.type]


def plain_kernels(X, Y, metric, gamma=None, degree=3, coef0=1):
    """One matrix product and its finish, all in the rows' own type."""
    products, gamma = X @ Y.T, 1 / X.shape[1] if gamma is None else gamma
    if metric == "rbf":
        squares = (X * X).sum(axis=1)[:, None] + (Y * Y).sum(axis=1) - 2 * products
        return np.exp(-gamma * np.maximum(squares, 0))
    if metric == "poly":
        return (gamma * products + coef0) ** degree
    return np.tanh(gamma * products + coef0) if metric == "sigmoid" else products
