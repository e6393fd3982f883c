"""Eigenvalues and subspaces, against a dense solver and against formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn import manifold
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

from benchmarks.benchdata import blobs
from distgpu import SpectralClustering, SpectralEmbedding
from tests.oracles import gaussian
from tests.spectral.helpers import check_spectrum, cycle, graph_of

pytestmark = pytest.mark.filterwarnings("ignore:The graph has", "error::RuntimeWarning")

REPEATING = {
    "cycle": cycle(301),
    "torus": sparse.kronsum(cycle(18), cycle(18)),
    "complete": sparse.csr_array(np.ones((90, 90))),
    "star": sparse.csr_array((np.ones(199), (np.zeros(199), np.arange(1, 200))), (200, 200)),
    "twins": sparse.block_diag([cycle(100)] * 3),
}


@pytest.mark.parametrize("name", REPEATING)
@pytest.mark.parametrize("is_dense", [False, True])
def test_repeated_eigenvalues_keep_all_their_copies(backend, name, is_dense):
    affinity = REPEATING[name].toarray() if is_dense else REPEATING[name]
    check_spectrum(SpectralEmbedding(8, affinity="precomputed").fit(affinity), affinity)


@given(
    count=st.integers(2, 120),
    links=st.floats(0.3, 12),
    wanted=st.integers(1, 30),
    scale=st.sampled_from([1e-30, 1, 1e30]),
    orders=st.sampled_from([0, 3]),
    is_dense=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_graph(backend, count, links, wanted, scale, orders, is_dense, seed):
    affinity = sparse.random_array((count, count), density=min(1, links / count), rng=seed)
    affinity.data = scale * 10 ** (orders * affinity.data)
    model = SpectralEmbedding(min(wanted, count - 1), affinity="precomputed", random_state=seed)
    model.fit(affinity.toarray() if is_dense else affinity)
    assert model.n_connected_components_ == connected_components(affinity)[0]
    check_spectrum(model, affinity)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("affinity", ["nearest_neighbors", "rbf"])
def test_the_embedding_is_scikit_learns(backend, affinity, dtype):
    X = gaussian(300, 3, dtype) * np.array([1, 0.7, 0.4], dtype)
    expected = manifold.SpectralEmbedding(3, affinity=affinity, random_state=0).fit_transform(X)
    found = SpectralEmbedding(3, affinity=affinity, eigen_tol=1e-7).fit_transform(X)
    assert found.dtype == dtype
    assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def test_a_tolerance_of_zero_reaches_the_rounding(backend):
    X = gaussian(500, 4, float)
    model = SpectralEmbedding(5, n_neighbors=8, eigen_tol=0).fit(X)
    assert model.residuals_.max() < 1e-13
    check_spectrum(model, kneighbors_graph(X, 7), slack=1e-9)


@pytest.mark.parametrize("gamma", [0.05, 1, 8])
def test_a_kernel_over_several_squares(backend, monkeypatch, gamma):
    monkeypatch.setattr("distgpu.spectral.jobs.TILE_ROWS", (256, 256))
    monkeypatch.setattr("distgpu.spectral.dense.KEPT_ENTRIES", 0)
    X = np.random.default_rng(0).uniform(0, [30, 1], (700, 2))
    model = SpectralEmbedding(4, affinity="rbf", gamma=gamma).fit(X + 1e4)
    check_spectrum(model, rbf_kernel(X, gamma=gamma))


def test_rows_that_are_barely_linked_lie_with_their_neighbours(backend):
    X = np.concatenate([np.linspace(0, 20, 400), [-5, -12, 26]])[:, None]
    line = SpectralEmbedding(1, affinity="rbf", gamma=1).fit_transform(X).ravel()
    assert_allclose(line[400:], line[[0, 0, 399]], rtol=0.06)


@pytest.mark.parametrize(
    ("gamma", "outliers"),
    [(0.1, [30]), (1, [-12, 9]), (1, [9, 15, 21, 28])],
    ids=["high eigenvalues", "lone rows", "a chain"],
)
def test_outliers_obey_the_eigenvalue_equation(backend, gamma, outliers):
    X = np.concatenate([gaussian(150, 3, float), np.outer(outliers, [1, 0, 0])])
    model = SpectralEmbedding(3, affinity="rbf", gamma=gamma).fit(X)
    weights, found = rbf_kernel(X, gamma=gamma) - np.eye(len(X)), model.embedding_
    means = weights @ found / weights.sum(axis=1, keepdims=True)
    errors = (means - found * (1 - model.eigenvalues_))[150:]
    assert (abs(errors).max(axis=1) < 1e-5 * abs(found[150:]).max(axis=1)).all()
    check_spectrum(model, weights)


@pytest.mark.parametrize("scale", [1e-2, 1e-4])
def test_a_kernel_far_wider_than_the_rows_gives_their_principal_axes(backend, scale):
    X = gaussian(200, 3, float) * [1, 0.6, 0.2]
    found = SpectralEmbedding(affinity="rbf").fit_transform(X * scale)
    assert abs(np.corrcoef(found.T, PCA(2).fit_transform(X).T).diagonal(2)).min() > 0.9999


def test_more_nearly_separate_blobs_than_the_block_has_vectors(backend):
    X = blobs(np, 600, 3, 30)[0].astype(float)
    check_spectrum(SpectralEmbedding(2, affinity="rbf", gamma=2).fit(X), rbf_kernel(X, gamma=2))


def test_a_long_cycle_has_its_tiny_eigenvalues(backend, monkeypatch):
    monkeypatch.setattr("distgpu.spectral.multilevel.MOST_FACTORISED", 2000)
    count, order = 20_000, np.random.default_rng(0).permutation(20_000)
    model = SpectralEmbedding(2, affinity="precomputed").fit(cycle(count)[order][:, order])
    assert model.converged_
    assert_allclose(model.eigenvalues_, 2 * np.sin(np.pi / count) ** 2, rtol=1e-5)
    assert_allclose(np.square(model.embedding_).sum(axis=1), 1 / count, rtol=1e-3)


def test_hundreds_of_vectors(backend):
    points = np.random.default_rng(0).random((900, 2))
    model = SpectralEmbedding(150, n_neighbors=10).fit(graph_of(points, 9))
    check_spectrum(model, kneighbors_graph(points, 9))


def test_components_are_flat_and_the_first_vector_is_constant(backend):
    sizes = [30, 50, 1, 40]
    affinity = sparse.block_diag([sparse.csr_array(np.ones((size, size))) for size in sizes])
    model = SpectralClustering(6, affinity="precomputed").fit(affinity)
    check_spectrum(model, affinity)
    assert_array_equal(model.eigenvalues_[:4], 0)
    assert [len(np.unique(model.embedding_[:, :n], axis=0)) for n in (1, 4)] == [1, 4]


def test_an_unconverged_answer_is_not_passed_off(backend, monkeypatch):
    monkeypatch.setattr("distgpu.spectral.solver.MOST_ROUNDS", 2)
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 rounds"):
        model = SpectralEmbedding(affinity="precomputed").fit(cycle(1000))
    assert not model.converged_
    assert model.residuals_.min() > 1e-4
