"""What a user would call instead. Each is imported when it is first called.

`python -m benchmarks.survey.peers NAME FOLDER SIZES` is the script beside `distgpu run`.
"""

import json
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.device import ON_GPU
from benchmarks.survey.calls import CALLS, CLUSTERS, NEIGHBOURS, PROBES, K

Peer = Callable[..., Any]
"""It takes the fitted model if there is one, the call's arrays, and an index's sizes by name."""


def _faiss() -> Any:
    return import_module("faiss")


def _faiss_kmeans(X: Any) -> Any:
    options = CALLS["KMeans"].options
    model = _faiss().Kmeans(
        X.shape[1], options["n_clusters"], niter=options["max_iter"], max_points_per_centroid=len(X)
    )
    model.train(X)
    model.assign(X)
    return model


def _faiss_index(X: Any, recipe: str, **settings: int) -> Any:
    index = _faiss().index_factory(X.shape[1], recipe)
    index.train(X)
    index.add(X)
    for name, value in settings.items():
        _faiss().ParameterSpace().set_index_parameter(index, name, value)
    return index


def _faiss_pq(X: Any, n_lists: int, pq_dim: int) -> Any:
    padding = f"Pad{X.shape[1] + spare}," if (spare := -X.shape[1] % pq_dim) else ""
    return _faiss_index(X, f"{padding}IVF{n_lists},PQ{pq_dim}np", nprobe=PROBES)


def _faiss_duplicates(X: Any) -> Any:
    _faiss().normalize_L2(units := X.astype(np.float32))
    return _faiss().knn(units, units, 2, _faiss().METRIC_INNER_PRODUCT)


def _estimator(module: str, name: str, **extra: Any) -> Peer:
    """A class with our own name and parameters."""

    def fit(*arrays: Any) -> Any:
        return getattr(import_module(module), name)(**CALLS[name].options, **extra).fit(*arrays)

    return fit


def _pairwise() -> Any:
    return import_module("sklearn.metrics.pairwise")


ON_CPUS: dict[str, Peer] = {
    "nearest": lambda X, Y: _faiss().knn(X, Y, 1),
    "knn": lambda queries, X: _faiss().knn(queries, X, K),
    "pairwise_distances": lambda X, Y: _pairwise().euclidean_distances(X, Y),
    "pairwise_kernels": lambda X, Y: _pairwise().rbf_kernel(X, Y),
    "knn_graph": lambda X: (
        import_module("sklearn.neighbors").NearestNeighbors().fit(X).kneighbors(None, NEIGHBOURS)
    ),
    "find_duplicates": _faiss_duplicates,
    "KMeans": _faiss_kmeans,
    "KMeans.predict": lambda model, X: model.assign(X),
    "IVFFlat": lambda X, n_lists: _faiss_index(X, f"IVF{n_lists},Flat", nprobe=PROBES),
    "IVFPQ": _faiss_pq,
    "GraphIndex": lambda X: _faiss_index(X, "HNSW16", efSearch=64),
    **{
        f"{name}.search": lambda index, queries: index.search(queries, K)
        for name in ("IVFFlat", "IVFPQ", "GraphIndex")
    },
    "SpectralEmbedding": _estimator("sklearn.manifold", "SpectralEmbedding"),
    "SpectralClustering": _estimator("sklearn.cluster", "SpectralClustering"),
    "HDBSCAN": _estimator("sklearn.cluster", "HDBSCAN", copy=True),
    "UMAP": _estimator("umap", "UMAP"),
    "UMAP.transform": lambda model, queries: model.transform(queries),
    "TSNE": _estimator("sklearn.manifold", "TSNE"),
    "SVC": _estimator("sklearn.svm", "SVC"),
    "SVC.predict": lambda model, queries: model.predict(queries),
}


def _flash(module: str, suffix: str = "") -> Any:
    return getattr(import_module(f"flashlib.primitives.{module}"), f"flash_{module}{suffix}")


def _cdist(X: Any, Y: Any) -> Any:
    return import_module("torch").cdist(X, Y)


def _flash_knn(queries: Any, X: Any, k: int) -> Any:
    return _flash("knn")(queries, X, k, backend="triton")


def _flash_kmeans(X: Any) -> Any:
    options = CALLS["KMeans"].options
    return _flash("kmeans")(
        X, options["n_clusters"], max_iters=options["max_iter"], backend="triton"
    )


ON_GPUS: dict[str, Peer] = {
    "nearest": lambda X, Y: _flash_knn(X, Y, 1),
    "knn": lambda queries, X: _flash_knn(queries, X, K),
    "pairwise_distances": _cdist,
    "pairwise_kernels": lambda X, Y: _cdist(X, Y).square_().div_(-X.shape[1]).exp_(),
    "knn_graph": lambda X: _flash_knn(X, X, NEIGHBOURS + 1),
    "find_duplicates": lambda X: _flash_knn(units := X / X.norm(dim=1, keepdim=True), units, 2),
    "KMeans": _flash_kmeans,
    "KMeans.predict": lambda model, X: _flash_knn(X, model[1], 1),
    "IVFFlat": lambda X, n_lists: _flash("ivf_flat", "_build")(X, n_lists),
    "IVFFlat.search": lambda *given: _flash("ivf_flat", "_search")(*given, K, nprobe=PROBES),
    "IVFPQ": lambda X, n_lists, pq_dim: _flash("ivf_pq", "_build")(X, n_lists, m=pq_dim),
    "IVFPQ.search": lambda *given: _flash("ivf_pq", "_search")(*given, K, nprobe=PROBES),
    "GraphIndex": lambda X: _flash("cagra", "_build")(X),
    "GraphIndex.search": lambda *given: _flash("cagra", "_search")(*given, K),
    "SpectralClustering": lambda X: _flash("spectral_clustering")(X, CLUSTERS, NEIGHBOURS),
    "HDBSCAN": lambda X: _flash("hdbscan")(X, **CALLS["HDBSCAN"].options),
    "UMAP": lambda X: _flash("umap")(X, n_neighbors=NEIGHBOURS, **CALLS["UMAP"].options),
}
PEERS = ON_GPUS if ON_GPU else ON_CPUS


def for_peer(array: Any) -> Any:
    """An array from any interface, as the peers take it."""
    array = array[:] if isinstance(array, zarr.Array) else array
    return import_module("torch").from_dlpack(array).cuda().float() if ON_GPU else array


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    arrays = (for_peer(zarr.open_array(folder / own)) for own in CALLS[name].arrays.values())
    PEERS[name](*arrays, **json.loads(sys.argv[3]))
