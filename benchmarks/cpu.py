"""The CPU backend beside Faiss, scikit-learn and SciPy: `python -m benchmarks.cpu`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.config
import faiss
import numpy as np
from dask.system import CPU_COUNT
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import rel_entr
from sklearn import cluster, metrics
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

import distgpu
from distgpu.backend.metrics import DISTANCES, GRAM_KERNELS, Terms, View
from workflows.prepare_data import load_fashion_mnist

ROUNDS, GRAPH_K = 20, 15
LISTS, SUBSPACES, PROBES = 256, 56, 16
MOST_INERTIA_A_ROW = 1.320e6
PRODUCT_ROWS, TERM_ROWS = 4000, 500
MINKOWSKI_ORDER = 3
SPARSE_SHAPE, SPARSE_DENSITY, SPARSE_QUERIES = (20_000, 100_000), 3e-4, 1000


def our_kmeans(rows: np.ndarray, first: np.ndarray) -> float:
    return distgpu.KMeans(len(first), init=first, max_iter=ROUNDS, tol=0).fit(rows).inertia_


def faiss_kmeans(rows: np.ndarray, first: np.ndarray) -> float:
    model = faiss.Kmeans(rows.shape[1], len(first), niter=ROUNDS, max_points_per_centroid=len(rows))
    model.train(rows, init_centroids=first)
    return model.assign(rows)[0].sum(dtype=float)


def our_nearest(rows: np.ndarray, centres: np.ndarray) -> float:
    return distgpu.nearest(rows, centres, "sqeuclidean")[0].sum(dtype=float)


def faiss_nearest(rows: np.ndarray, centres: np.ndarray) -> float:
    return faiss.knn(rows, centres, 1)[0].sum(dtype=float)


def best_of(repeats: int, function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The shortest time in seconds, and the result."""
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*args)
        runs.append((time.perf_counter() - start, result))
    return min(runs, key=lambda run: run[0])


def compare(rows: np.ndarray, repeats: int) -> None:
    print("| Work | distgpu | Faiss | Speed-up | Inertia a row | Faiss's |")
    print("|---|---|---|---|---|---|")
    pairs = {"k-means": (our_kmeans, faiss_kmeans), "nearest": (our_nearest, faiss_nearest)}
    for name, pair in pairs.items():
        pair[0](rows[:1000], rows[:16])  # compiles the loops
        for k in (100, 1024):
            (ours, our_sum), (theirs, their_sum) = (
                best_of(repeats, function, rows, rows[:k]) for function in pair
            )
            print(
                f"| {name}, k = {k:,} | {ours:.3f} s | {theirs:.3f} s | {theirs / ours:.1f} "
                f"| {our_sum / len(rows):,.0f} | {their_sum / len(rows):,.0f} |",
                flush=True,
            )


def compare_knn(rows: np.ndarray, repeats: int) -> None:
    queries = load_fashion_mnist("test")[0].astype(np.float32)
    print(
        "\n| knn of the test rows | distgpu | Faiss | Speed-up | Faiss's neighbours that are ours |"
    )
    print("|---|---|---|---|---|")
    distgpu.knn(queries[:9], rows[:99], 3)  # compiles the loops
    for k in (10, 100):
        (ours, our_ids), (theirs, their_ids) = (
            best_of(repeats, lambda search=search, k=k: search(queries, rows, k)[1])
            for search in (distgpu.knn, faiss.knn)
        )
        shared = np.mean([np.isin(*pair).mean() for pair in zip(their_ids, our_ids, strict=True)])
        print(f"| k = {k} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f} | {shared:.5f} |")


def our_index(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    index = distgpu.IVFPQ(LISTS, SUBSPACES).fit(rows)
    return lambda queries: index.search(queries, 10, PROBES)[1]


def faiss_index(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    index = faiss.index_factory(rows.shape[1], f"IVF{LISTS},PQ{SUBSPACES}np")
    index.train(rows)
    index.add(rows)
    index.nprobe = PROBES
    return lambda queries: index.search(queries, 10)[1]


def compare_indexes(rows: np.ndarray, repeats: int) -> None:
    queries = load_fashion_mnist("test")[0].astype(np.float32)
    truth = distgpu.knn(queries, rows, 10)[1]

    def recall(ids: np.ndarray) -> str:
        return f"{(ids[:, :, None] == truth[:, None]).any(axis=1).mean():.4f}"

    print("\n| Index | Build | Search of the test rows | Recall@10 |")
    print("|---|---|---|---|")
    our_index(rows[:1000])(queries[:9])  # compiles the loops
    for name, build in {"distgpu's IVF-PQ": our_index, "Faiss's": faiss_index}.items():
        building, search = best_of(repeats, build, rows)
        searching, ids = best_of(repeats, search, queries)
        print(f"| {name} | {building:.2f} s | {searching:.2f} s | {recall(ids)} |", flush=True)
    building, graph = best_of(1, distgpu.GraphIndex().fit, rows)
    with tempfile.TemporaryDirectory() as folder:
        graph.to_faiss(path := f"{folder}/graph.faiss")
        searching, (_, ids) = best_of(repeats, faiss.read_index(path).search, queries, 10)
    print(f"| GraphIndex, in Faiss | {building:.2f} s | {searching:.2f} s | {recall(ids)} |")


def compare_spectral(repeats: int) -> None:
    rows, classes = load_fashion_mnist("test")
    rows = rows.astype(np.float32)
    options = {"affinity": "nearest_neighbors", "n_neighbors": GRAPH_K, "random_state": 0}
    print("\n| Spectral clustering of the test rows | Time | NMI with the classes |")
    print("|---|---|---|")
    for name, library in {"distgpu": distgpu, "scikit-learn": cluster}.items():
        model = library.SpectralClustering(10, **options).fit(rows[:500])  # compiles the loops
        seconds, labels = best_of(repeats, model.fit_predict, rows)
        score = metrics.normalized_mutual_info_score(classes, labels)
        print(f"| {name} | {seconds:.2f} s | {score:.3f} |", flush=True)


def peer_for(metric: str) -> tuple[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]:
    """scikit-learn for what is a matrix product, and SciPy for the rest."""

    def shares(rows: np.ndarray) -> np.ndarray:
        return rows / rows.sum(axis=1, keepdims=True)

    def hellinger(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return metrics.euclidean_distances(np.sqrt(shares(x) / 2), np.sqrt(shares(y) / 2))

    def correlation(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        centred = (rows - rows.mean(axis=1, keepdims=True) for rows in (x, y))
        return metrics.pairwise.cosine_distances(*centred)

    def kl_divergence(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        y = shares(y)
        return np.stack([rel_entr(row, y).sum(axis=1) for row in shares(x)])

    products = {name: partial(metrics.pairwise_kernels, metric=name) for name in GRAM_KERNELS} | {
        "euclidean": metrics.euclidean_distances,
        "sqeuclidean": partial(metrics.euclidean_distances, squared=True),
        "cosine": metrics.pairwise.cosine_distances,
        "inner_product": metrics.pairwise.linear_kernel,
        "correlation": correlation,
        "hellinger": hellinger,
    }
    if metric in products:
        return "scikit-learn", products[metric]
    if metric == "kl_divergence":
        return "SciPy", kl_divergence
    if DISTANCES[metric].view is View.NONZERO:
        return "SciPy", lambda x, y: cdist(x != 0, y != 0, metric)
    options = {"p": MINKOWSKI_ORDER} if metric == "minkowski" else {}
    return "SciPy", partial(cdist, metric=metric.replace("manhattan", "cityblock"), **options)


def compare_matrices(rows: np.ndarray, repeats: int) -> None:
    print("\n| Matrix | Rows a side | distgpu | Peer | Peer's time | Speed-up |")
    print("|---|---|---|---|---|---|")
    for metric in [*DISTANCES, *GRAM_KERNELS]:
        if metric in GRAM_KERNELS:
            count, call = PRODUCT_ROWS, partial(distgpu.pairwise_kernels, metric=metric)
        else:
            count = TERM_ROWS if isinstance(DISTANCES[metric].measure, Terms) else PRODUCT_ROWS
            call = partial(distgpu.pairwise_distances, metric=metric, p=MINKOWSKI_ORDER)
        (name, peer), x, y = peer_for(metric), rows[:count] / 255, rows[-count:] / 255
        call(x[:9], y[:9])  # compiles the loops
        ours, theirs = (best_of(repeats, function, x, y)[0] for function in (call, peer))
        print(
            f"| {metric} | {count:,} | {ours:.3f} s | {name} | {theirs:.3f} s "
            f"| {theirs / ours:.1f} |",
            flush=True,
        )


def compare_sparse(repeats: int) -> None:
    """Every pair shares a column of ones, as documents share their commonest words."""
    words = sparse.random_array(SPARSE_SHAPE, density=SPARSE_DENSITY, dtype=np.float32, rng=0)
    rows = sparse.hstack([words, np.ones((SPARSE_SHAPE[0], 1), np.float32)], format="csr")
    pairs = {
        "linear": (distgpu.pairwise_kernels, metrics.pairwise_kernels),
        "euclidean": (distgpu.pairwise_distances, metrics.pairwise_distances),
        "cosine knn, k = 10": (
            partial(distgpu.knn, k=10, metric="cosine"),
            lambda x, y: NearestNeighbors(n_neighbors=10, metric="cosine").fit(y).kneighbors(x),
        ),
    }
    print("\n| Sparse | distgpu | scikit-learn | Speed-up |")
    print("|---|---|---|---|")
    for name, pair in pairs.items():
        pair[0](rows[:9], rows[:99])  # compiles the loops
        ours, theirs = (best_of(repeats, call, rows[:SPARSE_QUERIES], rows)[0] for call in pair)
        print(f"| {name} | {ours:.3f} s | {theirs:.3f} s | {theirs / ours:.1f} |", flush=True)


def show_graphs(rows: np.ndarray) -> None:
    print(f"\n| Graph, k = {GRAPH_K} | Time | Rounds | Its own recall | Recall of all the rows |")
    print("|---|---|---|---|---|")
    distgpu.knn_graph(rows[:5000], GRAPH_K, method="nn_descent")  # compiles the loops
    runs = [
        best_of(1, distgpu.knn_graph, rows, GRAPH_K, "euclidean", way)
        for way in ("exact", "nn_descent")
    ]
    for seconds, graph in runs:
        recall = (graph.distances <= runs[0][1].distances[:, -1:]).mean()
        cells = (
            graph.method,
            f"{seconds:.1f} s",
            graph.n_iter,
            f"{graph.recall:.4f}",
            f"{recall:.4f}",
        )
        print("|", " | ".join(map(str, cells)), "|")


def show_quality(rows: np.ndarray) -> None:
    print(f"\nInertia a row with k = 100 and the defaults, at most {MOST_INERTIA_A_ROW:,.0f}:")
    for seed in range(5):
        model = distgpu.KMeans(100, random_state=seed).fit(rows)
        print(f"seed {seed}: {model.inertia_ / len(rows):,.0f} after {model.n_iter_} rounds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=CPU_COUNT)
    options = parser.parse_args()
    rows = load_fashion_mnist()[0].astype(np.float32)
    print(f"{len(rows):,} x {rows.shape[1]} float32, {options.threads} thread(s)\n")
    with threadpool_limits(options.threads), dask.config.set({"distgpu.backend": "cpu"}):
        compare(rows, options.repeats)
        compare_knn(rows, options.repeats)
        compare_indexes(rows, options.repeats)
        compare_spectral(options.repeats)
        compare_matrices(rows, options.repeats)
        compare_sparse(options.repeats)
        show_graphs(rows)
        show_quality(rows)


if __name__ == "__main__":
    main()
