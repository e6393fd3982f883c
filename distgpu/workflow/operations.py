"""What a step can run. Its keys are read from the Python call's signature."""

from distgpu.distances.knn import knn
from distgpu.distances.pairwise import pairwise_distances, pairwise_kernels
from distgpu.hdbscan.estimator import HDBSCAN
from distgpu.index.graph.estimator import GraphIndex
from distgpu.index.ivf.estimators import IVFPQ, IVFFlat
from distgpu.kmeans.estimator import KMeans
from distgpu.kmeans.parameters import SEEDINGS
from distgpu.neighbors.duplicates import Duplicates, duplicates_request, find_duplicates
from distgpu.neighbors.graph import Graph, graph_request, knn_graph
from distgpu.spectral.estimators import SpectralClustering, SpectralEmbedding
from distgpu.svm.estimator import SVC
from distgpu.tsne.estimator import TSNE
from distgpu.tsne.parameters import STARTS as TSNE_STARTS
from distgpu.umap.estimator import UMAP
from distgpu.umap.parameters import STARTS
from distgpu.workflow import figures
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

OPERATIONS: dict[str, Operation] = {
    "kmeans": Fit(
        KMeans,
        per_row=["labels", "distances"],
        others=["cluster_centers", "cluster_sizes"],
        figures=figures.kmeans,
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
        knn_graph, graph_request, Graph.array_names, figures.graph, row_numbers="indices"
    ),
    "find_duplicates": Build(
        find_duplicates,
        duplicates_request,
        Duplicates.array_names,
        figures.duplicates,
        row_numbers="duplicate_of",
    ),
    "spectral_embedding": FitToGraph(SpectralEmbedding, ["embedding"], figures.spectral),
    "spectral_clustering": FitToGraph(
        SpectralClustering, ["embedding", "labels"], figures.spectral
    ),
    "hdbscan": FitToGraph(HDBSCAN, ["labels", "probabilities", "outlier_scores"], figures.hdbscan),
    "umap": FitToGraph(UMAP, ["embedding"], figures.umap, words={"init": STARTS}),
    "transform": Apply(UMAP, "transform", array="embedding"),
    "tsne": FitToGraph(TSNE, ["embedding"], figures.tsne, words={"init": TSNE_STARTS}),
    "svc": FitToLabels(SVC, [], figures.svc),
    "decision_function": Apply(SVC, "decision_function", array="decisions"),
    "ivf_pq": BuildIndex(IVFPQ),
    "ivf_flat": BuildIndex(IVFFlat),
    "graph_index": BuildIndex(GraphIndex),
    "add": Add(),
    "search": Search(),
    "evaluate": Evaluate(),
    "ids_of": IdsOf(),
}
