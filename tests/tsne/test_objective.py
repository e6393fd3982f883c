"""The affinities, the gradient and the descent, against scikit-learn's."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import pdist, squareform
from scipy.stats import entropy
from sklearn import manifold
from sklearn.manifold import _t_sne
from sklearn.neighbors import NearestNeighbors

from distgpu import TSNE
from distgpu.backend import cpu
from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Csr
from distgpu.backend.select import get_backend
from distgpu.backend.tsne import Pace, degrees_of_freedom
from distgpu.tsne.affinities import conditional_probabilities
from distgpu.tsne.descent import Descent, Layout, Schedule
from distgpu.tsne.mesh import Convolution, mesh_over
from distgpu.tsne.repulsion import Repulsion
from tests.oracles import gaussian
from tests.spectral.helpers import graph_of

X, PERPLEXITY = gaussian(200, 6) * np.float32([6, 5, 4, 3, 2, 1]), 10


def before_the_descent(rows, **options):
    """The affinities and the start that a fit arrives at."""
    seen = SimpleNamespace()

    def only_look(descent, layout):
        offsets, columns, weights = map(to_host, descent._affinities)
        seen.affinities = sparse.csr_array((weights, columns, offsets)).toarray()
        seen.start = to_host(layout.positions)
        return layout._replace(done=True)

    with mock.patch.object(Descent, "round", only_look):
        TSNE(perplexity=PERPLEXITY, **options).fit(rows)
    return seen


def their_affinities(rows, metric="euclidean"):
    search = NearestNeighbors(n_neighbors=3 * PERPLEXITY + 1, metric=metric).fit(rows)
    squares = search.kneighbors_graph(mode="distance").power(2)
    return _t_sne._joint_probabilities_nn(squares, PERPLEXITY, 0)


def descent_on(backend, affinities, dtype, method, **changes):
    matrix = sparse.csr_array(affinities)
    parts = matrix.indptr.astype(int), matrix.indices.astype(np.int32), matrix.data.astype(dtype)
    schedule = Schedule(12.0, 50.0, 1000, 300, 0.0, method, 0.0)
    return Descent(backend, Csr(*map(backend.asarray, parts)), Schedule(**vars(schedule) | changes))


def repulsion_by_pairs(positions):
    offsets = positions[:, None].astype(float) - positions
    similarities = 1 / (1 + np.square(offsets).sum(axis=2)) - np.eye(len(positions))
    return np.einsum("ij,ijk->ki", similarities**2, offsets), similarities.sum()


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_affinities_and_start_at_any_scale(backend, scale):
    seen, expected = before_the_descent(X * np.float32(scale)), their_affinities(X).toarray()
    assert_allclose(seen.affinities, expected, rtol=1e-3, atol=1e-5 * expected.max())
    with mock.patch.object(manifold.TSNE, "_tsne", lambda *_, X_embedded, **__: X_embedded):
        assert_allclose(seen.start, manifold.TSNE().fit_transform(X), atol=1e-8)


def test_affinities_of_other_inputs(backend):
    expected = their_affinities(X, "cosine").toarray()
    for rows, metric in (X, "cosine"), (squareform(pdist(X, "cosine")), "precomputed"):
        assert_allclose(before_the_descent(rows, metric=metric).affinities, expected, atol=1e-7)
    expected = _t_sne._joint_probabilities(squareform(pdist(X, "sqeuclidean")), PERPLEXITY, 0)
    assert_allclose(
        before_the_descent(X, method="exact").affinities, squareform(expected), atol=1e-7
    )


def test_the_start_from_a_sample_and_from_sparse_rows(backend, monkeypatch):
    expected = before_the_descent(X).start
    with mock.patch("distgpu.neighbors.given.knn_graph", return_value=graph_of(X, 31)):
        assert_allclose(before_the_descent(sparse.csr_array(X)).start, expected, atol=1e-8)
    monkeypatch.setattr("distgpu.tsne.principal.SAMPLE_ROWS", (150, 150))
    start = before_the_descent(X + np.float32(1e4)).start
    assert np.corrcoef(start[:, 0], expected[:, 0])[0, 1] > 0.9


@given(arrays(np.float32, 12, elements=st.integers(0, 10**6)), st.floats(1, 12))
def test_the_perplexity_is_reached_unless_ties_forbid_it(distances, perplexity):
    (found,) = conditional_probabilities(np, distances[None], perplexity)
    ties = (distances == distances.min()).sum()
    assert found.sum() == pytest.approx(1)
    assert np.exp(entropy(found)) == pytest.approx(max(perplexity, ties), rel=1e-3)


@pytest.mark.parametrize(
    ("method", "n_axes", "dtype", "slack"),
    [
        ("exact", 2, np.float32, 1e-5),
        ("exact", 3, np.float64, 1e-9),
        ("barnes_hut", 2, np.float32, 1e-5),
        ("barnes_hut", 3, np.float64, 1e-4),
        ("fft", 2, np.float32, 1e-2),
    ],
)
def test_gradient_and_divergence(backend, method, n_axes, dtype, slack):
    """An angle of 0 makes the tree exact."""
    backend, affinities = get_backend(backend), their_affinities(X).toarray()
    points = 2 * gaussian(len(X), n_axes, dtype, seed=1)
    given = squareform(affinities), degrees_of_freedom(n_axes), *points.shape
    divergence, gradient = _t_sne._kl_divergence(points.ravel().astype(float), *given)

    descent = descent_on(backend, affinities, dtype, method)
    motion = descent.at_rest(backend.asarray(points))
    assert descent.divergence(motion.positions) == pytest.approx(divergence, rel=slack)
    gained = backend.tsne.move(motion, *descent.forces(motion.positions), Pace(1.0, 0.0, 1.0))
    assert_allclose(to_host(gained / motion.gains).ravel(), gradient, atol=slack * gradient.max())


def test_a_round_takes_the_same_steps(backend):
    backend, affinities = get_backend(backend), their_affinities(X).toarray()
    start = gaussian(len(X), 3, np.float64)
    expected, *_ = _t_sne._gradient_descent(
        _t_sne._kl_divergence,
        start.ravel(),
        *(0, 20),
        momentum=0.5,
        learning_rate=5.0,
        args=[12 * squareform(affinities), 2, *start.shape],
    )
    descent = descent_on(backend, affinities, float, "exact", max_iter=20, learning_rate=5.0)
    layout = descent.round(Layout(*descent.at_rest(backend.asarray(start))))
    assert_allclose(to_host(layout.positions).ravel(), expected, atol=1e-7)


@pytest.mark.parametrize("n_axes", [1, 2])
@pytest.mark.parametrize("scale", [1e-12, 0.3, 10])
def test_the_mesh_at_any_scale(n_axes, scale):
    positions = (gaussian(400, n_axes) + 3) * np.float32(scale)
    found = Convolution(cpu)(positions, mesh_over(float(positions.min()), float(positions.max())))
    forces, total = repulsion_by_pairs(positions)
    assert np.linalg.norm(found[:-1] - forces) < 0.01 * np.linalg.norm(forces)
    assert found[-1].sum() == pytest.approx(total, rel=1e-3)


@given(arrays(np.float32, st.tuples(st.integers(2, 40), st.just(2)), elements=st.integers(-9, 9)))
def test_a_tree_counts_every_point_once_even_among_equal_ones(positions):
    ends, (forces, total) = (
        (positions.min().item(), positions.max().item()),
        repulsion_by_pairs(positions),
    )
    found = Repulsion(cpu, "barnes_hut", 0)(positions, *ends)
    assert_allclose(found[:-1], forces, atol=1e-3)
    assert found[-1].sum() == pytest.approx(total, rel=1e-4)


def test_a_wider_angle_trades_accuracy():
    positions = 10 * gaussian(600, 2)
    ends, (forces, _) = (
        (positions.min().item(), positions.max().item()),
        repulsion_by_pairs(positions),
    )
    found = (Repulsion(cpu, "barnes_hut", angle)(positions, *ends) for angle in (0.2, 0.5))
    narrow, usual = (np.linalg.norm(own[:-1] - forces) / np.linalg.norm(forces) for own in found)
    assert 1e-4 < narrow < usual < 0.03


def test_the_divergence_counts_rows_that_lie_on_one_another(backend):
    """scikit-learn's tree leaves such pairs out, and its figure is then too low."""
    X = gaussian(4, 3).repeat(10, axis=0)
    model = TSNE(perplexity=13, max_iter=250, method="barnes_hut", angle=0).fit(X)
    affinities = _t_sne._joint_probabilities(squareform(pdist(X, "sqeuclidean")), 13, 0)
    similarities = 1 / (1 + pdist(model.embedding_, "sqeuclidean"))
    assert model.kl_divergence_ == pytest.approx(entropy(affinities, similarities), abs=1e-3)
