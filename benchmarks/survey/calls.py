"""The public calls, each described once as a workflow's step would be."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.device import ON_GPU

K, PROBES, CLUSTERS, NEIGHBOURS = 10, 16, 10, 15


class Call(NamedTuple):
    name: str
    """The public function or class, or after a dot the method of a fitted one."""
    step: str | None
    rows: tuple[int, int] | None
    """The usual number, on a CPU and on a GPU. A method has its model's."""
    options: Mapping[str, Any] = {}
    arrays: Mapping[str, str] = {"data": "X"}
    """The step's keys, in the call's order, and which of X, `queries` and y each gets."""

    @property
    def usual_rows(self) -> int:
        return self.rows[ON_GPU]

    @property
    def methods(self) -> list["Call"]:
        """The calls of the model that this one fits."""
        return [call for name, call in CALLS.items() if name.startswith(f"{self.name}.")]


LARGE, GRAPH, MODEL = (20_000, 1_000_000), (10_000, 300_000), (2_000, 50_000)
_PAIRS, _SEARCH = {"data": "X", "Y": "queries"}, {"queries": "queries"}
_SPECTRAL = {"affinity": "nearest_neighbors", "n_neighbors": NEIGHBOURS}
_LLOYD = {"n_clusters": 200, "init": "random", "max_iter": 20, "tol": 0}  # as the peers start
_ALL = [
    Call("nearest", None, LARGE, {}, _PAIRS),
    Call("knn", "knn", LARGE, {"k": K}, _SEARCH | {"data": "X"}),
    Call("pairwise_distances", "pairwise_distances", (10_000, 50_000), {}, _PAIRS),
    Call("pairwise_kernels", "pairwise_kernels", (10_000, 50_000), {"metric": "rbf"}, _PAIRS),
    Call("knn_graph", "knn_graph", GRAPH, {"k": NEIGHBOURS}),
    Call("find_duplicates", "find_duplicates", GRAPH, {"threshold": 0.95}),
    Call("KMeans", "kmeans", LARGE, _LLOYD),
    Call("KMeans.predict", None, None),
    Call("IVFFlat", "ivf_flat", LARGE),
    Call("IVFFlat.search", None, None, {"k": K, "n_probes": PROBES}, _SEARCH),
    Call("IVFPQ", "ivf_pq", (10_000, LARGE[1])),
    Call("IVFPQ.search", None, None, {"k": K, "n_probes": PROBES}, _SEARCH),
    Call("GraphIndex", "graph_index", GRAPH),
    Call("GraphIndex.search", None, None, {"k": K}, _SEARCH),
    Call("SpectralEmbedding", "spectral_embedding", MODEL, _SPECTRAL | {"n_components": CLUSTERS}),
    Call("SpectralClustering", "spectral_clustering", MODEL, _SPECTRAL | {"n_clusters": CLUSTERS}),
    Call("HDBSCAN", "hdbscan", MODEL, {"min_cluster_size": 25, "min_samples": 5}),
    Call("UMAP", "umap", MODEL, {"n_epochs": 200}),
    Call("UMAP.transform", None, None, {}, {"data": "queries"}),
    Call("TSNE", "tsne", MODEL),
    Call("SVC", "svc", MODEL, {}, {"data": "X", "y": "y"}),
    Call("SVC.predict", None, None, {}, {"data": "queries"}),
]
CALLS = {call.name: call for call in _ALL}
