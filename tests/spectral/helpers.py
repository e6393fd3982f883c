"""Graphs with known spectra, and a dense float64 solver."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import eigh
from scipy.spatial import KDTree

from distgpu import Graph
from distgpu.backend.arrays import to_host


def cycle(count):
    onward = sparse.csr_array((np.ones(count), (np.arange(count), np.arange(1, count + 1) % count)))
    return onward + onward.T


def graph_of(points, k):
    """For thin shapes, where a tree is far quicker than a search of all pairs."""
    distances, indices = KDTree(points).query(points, k + 1)
    return Graph({"metric": "euclidean"}, {}, [distances[:, 1:], indices[:, 1:]])


def check_spectrum(model, affinity, slack=1e-3):
    """Hold a fitted model's eigenvalues, residuals and subspaces to a dense solver's."""
    weights = np.array(affinity.toarray() if sparse.issparse(affinity) else affinity, float)
    weights = (weights + weights.T) / 2
    np.fill_diagonal(weights, 0)
    degrees = weights.sum(axis=1)
    roots = np.sqrt(np.where(degrees > 0, degrees, degrees.max() or 1))
    laplacian = (np.diag(degrees) - weights) / roots / roots[:, None]
    values, vectors = eigh(laplacian)

    found, own = to_host(model.embedding_) * roots[:, None], model.eigenvalues_
    rounding = 1e-12 + 8 * np.finfo(model.embedding_.dtype).eps
    end = model.dropped + len(own)
    assert model.converged_
    assert_allclose(own, values[model.dropped : end], rtol=slack, atol=1e-13)
    assert_allclose(found.T @ found, np.eye(len(own)), atol=1e-6)
    lengths = np.linalg.norm(laplacian @ found - found * own, axis=0)
    assert_allclose(lengths, model.residuals_, rtol=0.05, atol=rounding)
    # A copy of the last eigenvalue may stand in for it.
    outside = vectors[:, values > values[end - 1] * 1.02 + 1e-10]
    assert np.linalg.norm(outside.T @ found, axis=0).max() <= slack + rounding
