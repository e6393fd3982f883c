"""HDBSCAN on the CPU beside scikit-learn, in CPU time: python -m benchmarks.hdbscan_cpu"""

import time
from collections.abc import Iterator
from typing import Any

import dask.config
import numpy as np
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

import distgpu
from benchmarks.benchdata import blobs, embeddings
from benchmarks.tables import header, row
from workflows.prepare_data import load_fashion_mnist

OPTIONS = {"min_cluster_size": 25, "min_samples": 5, "copy": True}


def inputs() -> Iterator[tuple[str, np.ndarray]]:
    yield "Fashion-MNIST", load_fashion_mnist("test")[0].astype(np.float32)
    yield "blobs", blobs(np, 10_007, 64, 20)[0]
    yield "noise", np.random.default_rng(0).standard_normal((10_000, 128), np.float32)
    yield "embeddings", embeddings(np, 10_000, 128)
    yield "blobs", blobs(np, 30_000, 5, 50)[0]


def timed(model: Any, X: np.ndarray) -> float:
    start = time.process_time()
    model.fit(X)
    return time.process_time() - start


def measure(name: str, X: np.ndarray) -> None:
    ours, theirs = distgpu.HDBSCAN(**OPTIONS).fit(X[:3000]), cluster.HDBSCAN(**OPTIONS)
    seconds = (f"{timed(model, X):.2f} s" for model in (ours, theirs))
    cells = [f"{len(X):,} x {X.shape[1]}, {name}", *seconds]
    weights = ours.minimum_spanning_tree_[:, 2].sum(), theirs._single_linkage_tree_["value"].sum()
    agreement = adjusted_rand_score(ours.labels_, theirs.labels_)
    row(*cells, ours.n_clusters_, f"{abs(weights[0] / weights[1] - 1):.0e}", f"{agreement:.4f}")


def main() -> None:
    compared = "Relative gap in the trees' weights", "Adjusted Rand index"
    header("Rows", "distgpu", "scikit-learn", "Clusters", *compared)
    with threadpool_limits(1), dask.config.set({"distgpu.backend": "cpu"}):
        for name, X in inputs():
            measure(name, X)


if __name__ == "__main__":
    main()
