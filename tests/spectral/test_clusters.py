"""Labels, inputs and results of the spectral estimators."""

import pickle

import dask.array as da
import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import cluster, datasets
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score, pairwise_distances
from sklearn.utils.estimator_checks import parametrize_with_checks

import distgpu
from benchmarks.benchdata import blobs, thin_shape
from distgpu import SpectralClustering, SpectralEmbedding
from tests.conftest import needs_gpu
from tests.oracles import assert_same_arrays, gaussian, store
from tests.spectral.helpers import graph_of
from workflows.prepare_data import FASHION_MNIST, load_fashion_mnist

pytestmark = pytest.mark.filterwarnings("ignore:The graph has")

WAYS = ["kmeans", "cluster_qr"]
X, TRUTH = datasets.make_blobs(600, centers=[[0, 0], [5, 0], [0, 6], [7, 7]], random_state=0)


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_five_far_blobs_are_right_for_every_seed(backend, scale):
    for seed in range(800 if backend == "gpu" else 40):
        rows, truth = datasets.make_blobs([200] * 5, 30, random_state=seed)
        model = SpectralClustering(5, n_neighbors=20, random_state=seed)
        assert adjusted_rand_score(truth, model.fit_predict(np.float32(rows * scale))) == 1


@pytest.mark.parametrize("form", [np.array, sparse.coo_matrix])
@pytest.mark.parametrize("way", WAYS)
def test_an_isolated_node_is_alone(backend, form, way):
    affinity = form([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
    model = SpectralClustering(2, affinity="precomputed", assign_labels=way)
    assert model.fit_predict(affinity).tolist() == [0, 1, 0]


def test_with_more_components_than_clusters_the_smallest_share_one(backend):
    sizes = [2, 9, 1, 30, 9]
    affinity = sparse.block_diag([sparse.csr_array(np.ones((size, size))) for size in sizes])
    with pytest.warns(UserWarning, match="5 connected components. All but the 2 largest"):
        labels = SpectralClustering(3, affinity="precomputed").fit_predict(affinity)
    assert_array_equal(labels, np.repeat(np.int32([2, 1, 2, 0, 2]), sizes), strict=True)


@pytest.mark.parametrize("count", [1, 2])
def test_too_few_eigenvectors_to_split_a_component_are_named(backend, count):
    model = SpectralClustering(3, n_components=count, affinity="precomputed")
    with pytest.warns(UserWarning, match=f"{count} of the 3 clusters. Raise n_components"):
        model.fit(np.kron(np.eye(2), np.ones((4, 4))))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("affinity", ["nearest_neighbors", "rbf"])
def test_the_labels_are_scikit_learns(backend, way, affinity):
    options = {"affinity": affinity, "assign_labels": way, "random_state": 0}
    rows = np.concatenate([X, X[:100] / 9 + 40])  # a second component
    expected = cluster.SpectralClustering(5, **options).fit_predict(rows)
    assert adjusted_rand_score(expected, SpectralClustering(5, **options).fit_predict(rows)) == 1


@pytest.mark.parametrize("shape", ["rings", "moons", "spirals"])
def test_thin_shapes_that_a_bridge_joins(backend, shape):
    points, truth = thin_shape(shape, 6000)
    graph = graph_of(points, 14)
    graph.indices[0, -1] = np.argmax(truth != truth[0])
    affinity = graph.to_csr().sign()
    affinity[0, graph.indices[0, -1]] = 1e-4
    model = SpectralClustering(2, affinity="precomputed").fit(affinity)
    assert (model.n_connected_components_, model.converged_) == (1, True)
    assert adjusted_rand_score(truth, model.labels_) == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_sample_finds_a_cluster_of_a_few_rows(backend, monkeypatch, way):
    monkeypatch.setattr("distgpu.kmeans.seeding.MIN_SAMPLE", 100)
    rows, truth = datasets.make_blobs(
        [2500, 2500, 5], 3, centers=np.diag([6, 6, 90]), random_state=0
    )
    model = SpectralClustering(3, n_neighbors=5, assign_labels=way)
    assert adjusted_rand_score(truth, model.fit_predict(rows)) > 0.99
    assert np.bincount(model.labels_).min() == 5


@needs_gpu
def test_a_thousand_clusters_in_one_component():
    rows, truth = blobs(np, 40_000, 32, 1000)
    graph = distgpu.knn_graph(rows, 14)
    graph.indices[::10, -1] = np.random.default_rng(0).integers(len(rows), size=4000)
    model = SpectralClustering(1000, n_neighbors=15, assign_labels="cluster_qr").fit(graph)
    assert model.converged_
    assert model.n_connected_components_ < 10
    assert adjusted_rand_score(truth, model.labels_) > 0.999


def test_500_identical_rows_among_5000(backend):
    rows = gaussian(5000, 4)
    rows[1000:1500] = rows[0]
    model = SpectralClustering(4).fit(rows)
    assert model.converged_
    assert np.isfinite(model.embedding_).all()
    assert np.unique(model.labels_).tolist() == [0, 1, 2, 3]
    assert np.ptp(model.labels_[1000:1500]) == 0


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Fashion-MNIST")
def test_fashion_mnist(backend):
    rows, classes = load_fashion_mnist("test")
    labels = SpectralClustering(10, n_neighbors=15).fit_predict(rows)
    assert normalized_mutual_info_score(classes, labels) >= 0.57


def test_a_graph_stands_in_for_the_rows(backend, tmp_path):
    expected = SpectralClustering(4).fit(X)
    (graph := distgpu.knn_graph(X, 30)).save(tmp_path / "graph")
    forms = [graph, tmp_path / "graph", graph.to_csr(), pairwise_distances(X)]
    for form, affinity in zip(forms, ["", "", "precomputed_", "precomputed_"], strict=True):
        model = SpectralClustering(4, affinity=f"{affinity}nearest_neighbors").fit(form)
        assert_array_equal(model.embedding_, expected.embedding_, strict=True)
        assert_array_equal(model.labels_, expected.labels_, strict=True)


def test_a_fit_to_a_graph_forgets_the_width_of_earlier_rows(backend):
    model = SpectralClustering(1).fit(X[:20])
    assert not hasattr(model.fit(graph_of(X[:20], 9)), "n_features_in_")


def test_a_bad_gamma_is_named_before_there_are_rows():
    with pytest.raises(ValueError, match="gamma must"):
        SpectralEmbedding(affinity="rbf", gamma="scale").check_parameters()


def test_sparse_rows_and_other_metrics(backend):
    rows = sparse.csr_array(gaussian(300, 4, float).clip(0) + np.eye(300, 4))
    expected = SpectralEmbedding().fit_transform(distgpu.knn_graph(rows, 29, "cosine"))
    assert_array_equal(SpectralEmbedding(metric="cosine").fit_transform(rows), expected)


@needs_gpu
@pytest.mark.parametrize("way", WAYS)
def test_device_arrays_give_device_arrays(way):
    import cupy as cp
    from cupyx.scipy.sparse import csr_matrix

    affinity = distgpu.knn_graph(X, 9).to_csr().sign()
    expected = SpectralClustering(4, assign_labels=way).fit(X)
    for given, kind in (cp.asarray(X), "nearest_neighbors"), (csr_matrix(affinity), "precomputed"):
        model = SpectralClustering(4, affinity=kind, assign_labels=way).fit(given)
        assert isinstance(model.labels_, cp.ndarray)
        assert_same_arrays(
            [model.labels_, model.embedding_], [expected.labels_, expected.embedding_]
        )


@pytest.mark.parametrize("kind", [SpectralClustering, SpectralEmbedding])
def test_saving_loading_and_pickling_keep_everything(backend, tmp_path, kind):
    expected = kind(4, n_neighbors=10).fit(X)
    (lazy := kind(4, n_neighbors=10).fit(store(tmp_path / "rows", X))).save(tmp_path / "model")
    assert isinstance(lazy.embedding_, da.Array)
    for model in lazy, distgpu.load(tmp_path / "model"), pickle.loads(pickle.dumps(lazy)):
        assert model.get_params() == expected.get_params()
        for name in (*kind.per_row, "eigenvalues", "residuals", "n_iter", "converged"):
            assert_array_equal(getattr(model, f"{name}_"), getattr(expected, f"{name}_"))


def with_entry(value, form=np.array):
    affinity = np.ones((20, 20))
    affinity[7, 3] = value
    return form(affinity)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"n_clusters": 21}, X[:20], "n_clusters=21 .* n_samples=20"),
        ({"n_neighbors": 21}, X[:20], "n_neighbors=21 .* n_samples=20"),
        ({"n_neighbors": 12}, graph_of(X, 10), "needs a graph with k=11, .* has k=10"),
        ({"affinity": "rbf"}, graph_of(X, 10), "X is a graph"),
        ({"affinity": "rbf", "gamma": -1}, X, "gamma must"),
        ({"affinity": "rbf"}, with_entry(np.inf), "infinity in row 7"),
        ({"affinity": "poly"}, X, "affinity must be one of"),
        ({"assign_labels": "discretize"}, X, "assign_labels must be one of"),
        ({"assign_labels": "cluster_qr", "n_components": 3}, X, "one cluster for each"),
        ({"eigen_tol": -1}, X, "eigen_tol must"),
        ({"affinity": "precomputed"}, X, "must be square"),
        ({"affinity": "precomputed"}, with_entry(-1), "negative affinity in row 7"),
        (
            {"affinity": "precomputed"},
            with_entry(-1, sparse.csr_array),
            "negative affinity in row 7",
        ),
        ({"affinity": "precomputed"}, with_entry(np.nan, sparse.csr_array), "infinity in row 7"),
        ({"affinity": "precomputed"}, with_entry(1e308), "Scale X down"),
    ],
)
def test_bad_input_is_named(backend, options, rows, message):
    with pytest.raises(ValueError, match=message):
        SpectralClustering(**options).fit(rows)


@parametrize_with_checks([SpectralClustering(2, n_init=1, n_neighbors=5), SpectralEmbedding(1)])
def test_scikit_learn_conventions(estimator, check):
    with dask.config.set({"distgpu.backend": "cpu"}):
        check(estimator)
