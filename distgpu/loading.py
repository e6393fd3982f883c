"""Open any saved result."""

import os
from typing import Any

from distgpu.formats.manifest import ROOT
from distgpu.formats.saved import SavedResult, read_result
from distgpu.hdbscan.estimator import HDBSCAN
from distgpu.index.graph.estimator import GraphIndex
from distgpu.index.ivf.estimators import IVFPQ, IVFFlat
from distgpu.kmeans.estimator import KMeans
from distgpu.neighbors.duplicates import Duplicates
from distgpu.neighbors.graph import Graph
from distgpu.spectral.estimators import SpectralClustering, SpectralEmbedding
from distgpu.svm.estimator import SVC
from distgpu.tsne.estimator import TSNE
from distgpu.umap.estimator import UMAP

_KINDS: tuple[Any, ...] = KMeans, Graph, Duplicates, IVFFlat, IVFPQ, GraphIndex
_KINDS += HDBSCAN, SpectralClustering, SpectralEmbedding, SVC, TSNE, UMAP
_READERS = {kind.saved_kind: kind.from_saved for kind in _KINDS}


def load(path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None) -> Any:
    """Open what `save` wrote. Per-row arrays stay in storage, as Dask arrays."""
    return from_saved(read_result(path, storage_options=storage_options))


def from_saved(saved: SavedResult) -> Any:
    if saved.kind not in _READERS:
        arrays = "it" if ROOT in saved.names else f"one of its arrays ({', '.join(saved.names)})"
        raise ValueError(f"{saved!r} is not a model. Open {arrays} with distgpu.open or Zarr.")
    return _READERS[saved.kind](saved)
