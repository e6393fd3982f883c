"""Exact, repeatable vector clustering on one GPU or a Dask cluster of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distgpu.version import __version__ as __version__

if TYPE_CHECKING:
    from distgpu.distances.knn import knn
    from distgpu.distances.nearest import nearest
    from distgpu.distances.pairwise import pairwise_distances, pairwise_kernels
    from distgpu.hdbscan.estimator import HDBSCAN
    from distgpu.index.graph.estimator import GraphIndex
    from distgpu.index.ivf.estimators import IVFPQ, IVFFlat
    from distgpu.kmeans.estimator import KMeans
    from distgpu.loading import load
    from distgpu.neighbors.duplicates import Duplicates, find_duplicates
    from distgpu.neighbors.graph import Graph, knn_graph
    from distgpu.runtime.dataset import Dataset, open
    from distgpu.spectral.estimators import SpectralClustering, SpectralEmbedding
    from distgpu.svm.estimator import SVC
    from distgpu.tsne.estimator import TSNE
    from distgpu.umap.estimator import UMAP
    from distgpu.workflow import run

__all__ = [
    "HDBSCAN",
    "IVFPQ",
    "SVC",
    "TSNE",
    "UMAP",
    "Dataset",
    "Duplicates",
    "Graph",
    "GraphIndex",
    "IVFFlat",
    "KMeans",
    "SpectralClustering",
    "SpectralEmbedding",
    "find_duplicates",
    "knn",
    "knn_graph",
    "load",
    "nearest",
    "open",
    "pairwise_distances",
    "pairwise_kernels",
    "run",
]

# Each name is imported when it is first used, so that the command line starts at once.
_MODULES = {
    "Dataset": "runtime.dataset",
    "Duplicates": "neighbors.duplicates",
    "Graph": "neighbors.graph",
    "GraphIndex": "index.graph.estimator",
    "HDBSCAN": "hdbscan.estimator",
    "IVFFlat": "index.ivf.estimators",
    "IVFPQ": "index.ivf.estimators",
    "KMeans": "kmeans.estimator",
    "SVC": "svm.estimator",
    "SpectralClustering": "spectral.estimators",
    "SpectralEmbedding": "spectral.estimators",
    "TSNE": "tsne.estimator",
    "UMAP": "umap.estimator",
    "find_duplicates": "neighbors.duplicates",
    "knn": "distances.knn",
    "knn_graph": "neighbors.graph",
    "load": "loading",
    "nearest": "distances.nearest",
    "open": "runtime.dataset",
    "pairwise_distances": "distances.pairwise",
    "pairwise_kernels": "distances.pairwise",
    "run": "workflow",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'distgpu' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"distgpu.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
