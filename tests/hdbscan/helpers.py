"""Rows with clusters of many sizes and densities, and a spanning tree from the whole matrix."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.cluster.hierarchy import linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist, squareform

from distgpu.backend.arrays import to_host


def patches(count, width=2, seed=0):
    random = np.random.default_rng(seed)
    centres, spreads = random.uniform(-12, 12, (8, width)), random.uniform(0.1, 1.2, 8)
    own = random.choice(8, count, p=random.dirichlet(np.full(8, 4)))
    rows = centres[own] + spreads[own, None] * random.standard_normal((count, width))
    rows[::15] = random.uniform(-15, 15, rows[::15].shape)
    return rows


def check_tree(model, X, **options):
    """Its edges span the rows, have their true weights, and weigh what a minimal tree's do."""
    distances = squareform(pdist(np.asarray(X, float), model.metric, **options))
    cores = np.sort(distances)[:, (model.min_samples or model.min_cluster_size) - 1]
    weights = np.maximum(np.maximum.outer(cores, cores), distances / model.alpha)
    tree = to_host(model.minimum_spanning_tree_)
    ends = tuple(tree[:, :2].T.astype(int))
    close = {"rtol": 1e-5, "atol": 1e-6 * (model.metric in ("cosine", "correlation"))}
    assert connected_components(coo_array((np.ones(len(tree)), ends), weights.shape))[0] == 1
    assert_allclose(to_host(model.core_distances_), cores, **close)
    assert_allclose(tree[:, 2], weights[ends], **close)
    assert_allclose(tree[:, 2], linkage(squareform(weights, checks=False))[:, 2], **close)


def outcome(model):
    names = "labels_", "probabilities_", "outlier_scores_", "minimum_spanning_tree_"
    return [to_host(getattr(model, name)) for name in names]
