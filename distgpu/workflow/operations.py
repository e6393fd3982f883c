"""What a step can run. Its keys are read from the Python call's signature."""

import numpy as np

from distgpu.distances.knn import knn
from distgpu.distances.pairwise import pairwise_distances, pairwise_kernels
from distgpu.hdbscan.estimator import HDBSCAN
from distgpu.index.graph.estimator import GraphIndex
from distgpu.index.ivf.estimators import IVFPQ, IVFFlat
from distgpu.kmeans.estimator import KMeans
from distgpu.kmeans.parameters import SEEDINGS
from distgpu.neighbors.duplicates import Duplicates, duplicates_request, find_duplicates
from distgpu.neighbors.graph import Graph, graph_request, knn_graph
from distgpu.spectral.base import Spectral
from distgpu.spectral.estimators import SpectralClustering, SpectralEmbedding
from distgpu.svm.estimator import SVC
from distgpu.tsne.estimator import TSNE
from distgpu.tsne.parameters import STARTS as TSNE_STARTS
from distgpu.umap.estimator import UMAP
from distgpu.umap.parameters import STARTS
from distgpu.workflow.function_steps import Build, Compute
from distgpu.workflow.id_steps import IdsOf
from distgpu.workflow.index_steps import Add, BuildIndex, Evaluate, Search
from distgpu.workflow.matrix_jobs import (
    distances_job,
    kernels_job,
    matrix_shapes,
    neighbours_job,
    neighbours_shapes,
)
from distgpu.workflow.model_steps import Apply, Fit, FitToGraph, FitToLabels
from distgpu.workflow.operation import Operation


def _kmeans_figures(model: KMeans) -> dict[str, str]:
    sizes, rows = model.cluster_sizes_, len(model.labels_)
    median = f"{np.median(sizes):,.1f}".removesuffix(".0")
    return {
        "rows": f"{rows:,} of {model.n_features_in_:,} columns, in {len(sizes):,} clusters",
        "sizes": f"smallest {sizes.min():,}, median {median}, largest {sizes.max():,}",
        "inertia": f"{model.inertia_:.7g} ({model.inertia_ / rows:.7g} a row)",
        "rounds": f"{model.n_iter_}" + " (max_iter)" * (model.n_iter_ == model.max_iter),
    }


def _graph_figures(graph: Graph) -> dict[str, str]:
    n_rows, k = graph.indices.shape
    rounds = f", {graph.n_iter} round{'s' * (graph.n_iter != 1)}" * (graph.method != "exact")
    return {
        "rows": f"{n_rows:,}, with k={k} by {graph.metric}",
        "recall": f"{graph.recall:.4f} ({graph.method}{rounds})",
    }


def _duplicates_figures(found: Duplicates) -> dict[str, str]:
    n_rows, kept = len(found.keep), int(found.keep.sum())
    return {
        "rows": f"{n_rows:,}, with {kept:,} to keep and {n_rows - kept:,} to drop",
        "recall": f"{found.recall:.4f} ({found.method})",
    }


def _spectral_figures(model: Spectral) -> dict[str, str]:
    (n_rows, width), count = model.embedding_.shape, model.n_connected_components_
    return {
        "rows": f"{n_rows:,}, in {count:,} connected component{'s' * (count != 1)}",
        "vectors": f"{width:,}, with eigenvalues up to {model.eigenvalues_.max():.3g}",
        "rounds": f"{model.n_iter_}" + " (not converged)" * (not model.converged_),
    }


def _hdbscan_figures(model: HDBSCAN) -> dict[str, str]:
    n_rows, count = len(model.labels_), model.n_clusters_
    return {
        "rows": f"{n_rows:,}, in {count:,} cluster{'s' * (count != 1)}",
        "noise": f"{int((model.labels_ < 0).sum()):,}",
        "tree": f"{n_rows - 1:,} edges, of which {model.n_unproven_edges_:,} are unproven",
    }


def _umap_figures(model: UMAP) -> dict[str, str]:
    (n_rows, width), k = model.embedding_.shape, model.knn_indices_.shape[1]
    return {
        "rows": f"{n_rows:,}, in {width:,} dimension{'s' * (width != 1)}",
        "neighbours": f"{k + 1:,} by {model.graph_metric_}",
    }


def _tsne_figures(model: TSNE) -> dict[str, str]:
    n_rows, width = model.embedding_.shape
    return {
        "rows": f"{n_rows:,}, on {width} ax{'i' if width == 1 else 'e'}s",
        "divergence": f"{model.kl_divergence_:.4g}, after {model.n_iter_ + 1:,} steps",
    }


def _svc_figures(model: SVC) -> dict[str, str]:
    return {
        "classes": f"{len(model.classes_):,}, with {len(model.support_):,} support vectors",
        "steps": f"{model.n_iter_.sum():,}" + " (not converged)" * model.fit_status_,
    }


OPERATIONS: dict[str, Operation] = {
    "kmeans": Fit(
        KMeans,
        per_row=["labels", "distances"],
        others=["cluster_centers", "cluster_sizes"],
        figures=_kmeans_figures,
        words={"init": SEEDINGS},
    ),
    "predict": Apply(KMeans, "predict", array="labels"),
    "pairwise_distances": Compute(
        pairwise_distances, distances_job, ["matrix"], matrix_shapes, by_chunk=True
    ),
    "pairwise_kernels": Compute(
        pairwise_kernels, kernels_job, ["matrix"], matrix_shapes, by_chunk=True
    ),
    "knn": Compute(
        knn, neighbours_job, ["distances", "indices"], neighbours_shapes, row_numbers="indices"
    ),
    "knn_graph": Build(
        knn_graph, graph_request, Graph.array_names, _graph_figures, row_numbers="indices"
    ),
    "find_duplicates": Build(
        find_duplicates,
        duplicates_request,
        Duplicates.array_names,
        _duplicates_figures,
        row_numbers="duplicate_of",
    ),
    "spectral_embedding": FitToGraph(SpectralEmbedding, ["embedding"], _spectral_figures),
    "spectral_clustering": FitToGraph(
        SpectralClustering, ["embedding", "labels"], _spectral_figures
    ),
    "hdbscan": FitToGraph(HDBSCAN, ["labels", "probabilities", "outlier_scores"], _hdbscan_figures),
    "umap": FitToGraph(UMAP, ["embedding"], _umap_figures, words={"init": STARTS}),
    "transform": Apply(UMAP, "transform", array="embedding"),
    "tsne": FitToGraph(TSNE, ["embedding"], _tsne_figures, words={"init": TSNE_STARTS}),
    "svc": FitToLabels(SVC, [], _svc_figures),
    "decision_function": Apply(SVC, "decision_function", array="decisions"),
    "ivf_pq": BuildIndex(IVFPQ),
    "ivf_flat": BuildIndex(IVFFlat),
    "graph_index": BuildIndex(GraphIndex),
    "add": Add(),
    "search": Search(),
    "evaluate": Evaluate(),
    "ids_of": IdsOf(),
}
