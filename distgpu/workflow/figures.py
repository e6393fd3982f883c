"""For each kind of result, its lines in the closing summary and the report."""

import numpy as np

from distgpu.hdbscan.estimator import HDBSCAN
from distgpu.kmeans.estimator import KMeans
from distgpu.neighbors.duplicates import Duplicates
from distgpu.neighbors.graph import Graph
from distgpu.spectral.base import Spectral
from distgpu.svm.estimator import SVC
from distgpu.tsne.estimator import TSNE
from distgpu.umap.estimator import UMAP
from distgpu.workflow.messages import counted


def kmeans(model: KMeans) -> dict[str, str]:
    sizes, rows = model.cluster_sizes_, len(model.labels_)
    median = f"{np.median(sizes):,.1f}".removesuffix(".0")
    return {
        "rows": f"{rows:,} of {model.n_features_in_:,} columns, in {len(sizes):,} clusters",
        "sizes": f"smallest {sizes.min():,}, median {median}, largest {sizes.max():,}",
        "inertia": f"{model.inertia_:.7g} ({model.inertia_ / rows:.7g} a row)",
        "rounds": f"{model.n_iter_}" + " (max_iter)" * (model.n_iter_ == model.max_iter),
    }


def graph(graph: Graph) -> dict[str, str]:
    n_rows, k = graph.indices.shape
    rounds = f", {counted(graph.n_iter, 'round')}" * (graph.method != "exact")
    return {
        "rows": f"{n_rows:,}, with k={k} by {graph.metric}",
        "recall": f"{graph.recall:.4f} ({graph.method}{rounds})",
    }


def duplicates(found: Duplicates) -> dict[str, str]:
    n_rows, kept = len(found.keep), int(found.keep.sum())
    return {
        "rows": f"{n_rows:,}, with {kept:,} to keep and {n_rows - kept:,} to drop",
        "recall": f"{found.recall:.4f} ({found.method})",
    }


def spectral(model: Spectral) -> dict[str, str]:
    (n_rows, width), count = model.embedding_.shape, model.n_connected_components_
    return {
        "rows": f"{n_rows:,}, in {counted(count, 'connected component')}",
        "vectors": f"{width:,}, with eigenvalues up to {model.eigenvalues_.max():.3g}",
        "rounds": f"{model.n_iter_}" + " (not converged)" * (not model.converged_),
    }


def hdbscan(model: HDBSCAN) -> dict[str, str]:
    n_rows, count = len(model.labels_), model.n_clusters_
    return {
        "rows": f"{n_rows:,}, in {counted(count, 'cluster')}",
        "noise": f"{int((model.labels_ < 0).sum()):,}",
        "tree": f"{n_rows - 1:,} edges, of which {model.n_unproven_edges_:,} are unproven",
    }


def umap(model: UMAP) -> dict[str, str]:
    (n_rows, width), k = model.embedding_.shape, model.knn_indices_.shape[1]
    return {
        "rows": f"{n_rows:,}, in {counted(width, 'dimension')}",
        "neighbours": f"{k + 1:,} by {model.graph_metric_}",
    }


def tsne(model: TSNE) -> dict[str, str]:
    n_rows, width = model.embedding_.shape
    return {
        "rows": f"{n_rows:,}, on {width} ax{'i' if width == 1 else 'e'}s",
        "divergence": f"{model.kl_divergence_:.4g}, after {model.n_iter_ + 1:,} steps",
    }


def svc(model: SVC) -> dict[str, str]:
    return {
        "classes": f"{len(model.classes_):,}, with {len(model.support_):,} support vectors",
        "steps": f"{model.n_iter_.sum():,}" + " (not converged)" * model.fit_status_,
    }
