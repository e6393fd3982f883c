"""`Graph.to_csr` in scikit-learn and scanpy, against their own exact neighbours."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import save_npz
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap, SpectralEmbedding
from sklearn.neighbors import KNeighborsTransformer
from threadpoolctl import threadpool_limits

from distgpu import knn_graph
from tests.matrix_oracles import nearly_equal_rows
from tests.oracles import gaussian

# scikit-learn only warns of rows that are not sorted by distance.
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")

X = gaussian(120, 4, np.float64)
SPECTRAL = {"affinity": "precomputed_nearest_neighbors", "random_state": 0}
LAYOUT = {"metric": "precomputed", "init": "random", "random_state": 0, "max_iter": 250}

SCANPY = """
import sys
from types import SimpleNamespace

import numpy as np
import scanpy
from scipy.sparse import load_npz

theirs, ours = (scanpy.AnnData(np.load(sys.argv[1])) for _ in range(2))
scanpy.pp.neighbors(theirs, n_neighbors=15)
given = SimpleNamespace(
    get_params=lambda: {"n_neighbors": 15}, fit_transform=lambda X: load_npz(sys.argv[2])
)
scanpy.pp.neighbors(ours, transformer=given)
for name in "distances", "connectivities":
    np.testing.assert_allclose(ours.obsp[name].toarray(), theirs.obsp[name].toarray(), atol=1e-4)
"""


def test_the_matrix_is_that_of_scikit_learn(backend):
    ours, theirs = knn_graph(X, 14).to_csr(), KNeighborsTransformer(n_neighbors=14).fit_transform(X)
    assert ours.shape == theirs.shape
    assert ours.indices.dtype == ours.indptr.dtype == np.int32
    assert_array_equal(ours.indptr, theirs.indptr)
    assert_array_equal(ours.indices, theirs.indices)
    assert_allclose(ours.data, theirs.data, rtol=1e-9)


@pytest.mark.parametrize(
    ("k", "fitted"),
    [
        (14, lambda G: SpectralEmbedding(n_neighbors=15, **SPECTRAL).fit_transform(G)),
        (15, lambda G: Isomap(n_neighbors=15, metric="precomputed").fit(G).dist_matrix_),
        (14, lambda G: DBSCAN(0.9, metric="precomputed").fit_predict(G)),
        (16, lambda G: TSNE(perplexity=5, **LAYOUT).fit(G).kl_divergence_),
    ],
    ids=["SpectralEmbedding", "Isomap", "DBSCAN", "TSNE"],
)
def test_scikit_learn_takes_it(k, fitted):
    theirs = KNeighborsTransformer(n_neighbors=k).fit_transform(X)
    with threadpool_limits(1):
        assert_allclose(fitted(knn_graph(X, k).to_csr()), fitted(theirs), rtol=1e-5, atol=1e-8)


def test_copies_stay_as_stored_zeros_after_the_row_itself(backend):
    matrix = knn_graph(np.repeat(X[:5], 4, axis=0), 3).to_csr()
    assert matrix.nnz == 80 and not matrix.data.any()
    assert_array_equal(matrix.indices[::4], range(20))
    labels = DBSCAN(0.1, min_samples=4, metric="precomputed").fit_predict(matrix)
    assert_array_equal(labels, np.repeat(range(5), 4))


def test_no_divergence_is_negative(backend):
    rows = np.vstack(nearly_equal_rows(30, np.float32))
    assert (knn_graph(rows, 5, "kl_divergence").to_csr().data >= 0).all()


def test_products_are_no_distances():
    with pytest.raises(
        ValueError, match=r"metric is inner_product\. Build it with metric='cosine'"
    ):
        knn_graph(X, 3, "inner_product").to_csr()


@pytest.mark.skipif(not find_spec("scanpy"), reason="needs scanpy")
def test_14_neighbours_are_the_15_of_scanpy(tmp_path):
    rows, files = np.vstack([X, np.full((2, 4), 8)]), [tmp_path / "X.npy", tmp_path / "graph.npz"]
    np.save(files[0], rows)
    save_npz(files[1], knn_graph(rows, 14).to_csr())
    # In a process of its own, where umap-learn need not be compiled.
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", SCANPY, *files], env=environment, check=True)
