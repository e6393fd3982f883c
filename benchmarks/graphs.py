"""Graphs and duplicates on a GPU: python -m benchmarks.graphs"""

from functools import partial
from typing import NamedTuple

import cupy as cp

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row

CHECKED_ROWS, PLANTED_SHARE, THRESHOLD = 2_000, 100, 0.95
PLANTED_COSINE = THRESHOLD + 2e-4
"""So that rounding to float16 leaves a planted pair at the threshold or above."""


class Case(NamedTuple):
    method: str
    n: int
    d: int
    k: int = 32
    kind: str = "float32"
    metric: str = "euclidean"

    def __str__(self) -> str:
        return f"{self.method}, {self.n:,} x {self.d}, k = {self.k}, {self.kind}, {self.metric}"


USUAL = Case("nn_descent", 1_000_000, 128)
GRAPHS = [
    USUAL._replace(method="exact"),
    USUAL._replace(k=64),
    USUAL._replace(d=768),
    USUAL._replace(n=10_000_000),
    *(USUAL._replace(d=width) for width in (96, 960, 3)),
    USUAL._replace(k=256),
    *(USUAL._replace(metric=metric) for metric in ("cosine", "inner_product")),
    *(USUAL._replace(kind=kind) for kind in ("noise", "half equal", "sorted")),
    Case("nn_descent", 60_000, 784, 15, "Fashion-MNIST"),
    *(
        Case(way, n, 100, 15)
        for n in (100, 10_007, 100_003, 3_000_017)
        for way in ("nn_descent", "auto")
    ),
]
DUPLICATES = [
    Case("duplicates", 10_000_000, 768, 1, "float16", "cosine"),
    Case("duplicates", 1_000_003, 384, 1, "float32", "cosine"),
    Case("duplicates", 1_000_003, 384, 1, "noise", "cosine"),
    Case("duplicates", 2_000_000, 128, 1, "half equal", "cosine"),
]


def measure_graph(case: Case) -> None:
    X = make_rows(case.kind, case.n, case.d)
    seconds, graph = best_time(partial(distgpu.knn_graph, X, case.k, case.metric, case.method), 3)
    rows = cp.random.RandomState(1).permutation(case.n)[:CHECKED_ROWS]
    exact, ids = distgpu.knn(X[rows], X, case.k + 1, case.metric)
    is_past = (ids == rows[:, None]).cumsum(axis=1)[:, :-1] > 0
    sign = -1 if case.metric == "inner_product" else 1
    truth, found = (
        sign * cp.where(is_past, exact[:, 1:], exact[:, :-1]),
        sign * graph.distances[rows],
    )
    recalls = (f"{float((found[:, :k] <= truth[:, k - 1 : k]).mean()):.4f}" for k in (case.k, 10))
    row(case, milliseconds(seconds), graph.method, graph.n_iter, f"{graph.recall:.4f}", *recalls)


def plant(X: cp.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
    """Replace some rows by others that are turned a little, in a random direction."""
    order = cp.random.RandomState(1).permutation(len(X))
    originals, twins = order[: 2 * (len(X) // PLANTED_SHARE)].reshape(2, -1)
    rows = X[originals].astype(float)
    lengths, aside = cp.linalg.norm(rows, axis=1, keepdims=True), make_rows("noise", *rows.shape, 2)
    aside = aside - rows * (aside * rows).sum(axis=1, keepdims=True) / lengths**2
    aside *= lengths / cp.linalg.norm(aside, axis=1, keepdims=True)
    X[twins] = PLANTED_COSINE * rows + (1 - PLANTED_COSINE**2) ** 0.5 * aside
    return cp.minimum(originals, twins), cp.maximum(originals, twins)


def measure_duplicates(case: Case) -> None:
    X = make_rows(case.kind, case.n, case.d)
    earlier, later = plant(X)
    seconds, found = best_time(partial(distgpu.find_duplicates, X, THRESHOLD), 3)

    def cosines(first: cp.ndarray, second: cp.ndarray) -> cp.ndarray:
        x, y = X[first].astype(float), X[second].astype(float)
        return (x * y).sum(axis=1) / cp.linalg.norm(x, axis=1) / cp.linalg.norm(y, axis=1)

    # A planted pair counts as found if its later row has that one, or one that is more similar.
    recall = (found.similarity[later] >= cosines(earlier, later) - 1e-6).mean()
    repeated = cp.flatnonzero(~found.keep)
    some = repeated[:: len(repeated) // 200_000 + 1]
    lowest = cosines(some, found.duplicate_of[some]).min()
    figures = (f"{float(figure):.4f}" for figure in (found.recall, recall))
    row(
        case,
        milliseconds(seconds),
        found.method,
        f"{len(repeated):,}",
        *figures,
        f"{float(lowest):.7f}",
    )


def main() -> None:
    header("Graph", "Time", "Way", "Rounds", "Its own recall", "Recall", "Recall@10")
    for case in chosen(__doc__, GRAPHS):
        measure_graph(case)
    header("Rows", "Time", "Way", "Duplicates", "Its own recall", "Planted found", "Lowest cosine")
    for case in chosen(__doc__, DUPLICATES):
        measure_duplicates(case)


if __name__ == "__main__":
    main()
