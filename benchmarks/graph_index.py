"""`GraphIndex` on a GPU, beside Faiss's HNSW on all the cores: python -m benchmarks.graph_index"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cupy as cp

import distgpu
from benchmarks.benchdata import blobs
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from distgpu.formats.faiss_file import import_faiss

DEGREE, BEAM, K = 32, 64, 10
QUERY_COUNTS, CHECKED_QUERIES, MOST_ADDED = (10_000, 100, 1), 2_000, 1_000


class Case(NamedTuple):
    n: int
    d: int
    kind: str = "float32"
    metric: str = "euclidean"
    has_peer: bool = False

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d}, {self.kind}, {self.metric}{', Faiss' * self.has_peer}"


USUAL = Case(1_000_000, 128)
CASES = [
    USUAL._replace(has_peer=True),
    Case(60_000, 784, "Fashion-MNIST", has_peer=True),
    Case(200_000, 128, "noise", has_peer=True),
    Case(300_000, 64, "500 blobs", has_peer=True),
    *(Case(n, 100, has_peer=True) for n in (1_009, 10_007, 100_003)),
    *(USUAL._replace(metric=metric) for metric in ("cosine", "inner_product")),
    *(USUAL._replace(kind=kind) for kind in ("noise", "half equal", "500 blobs")),
    USUAL._replace(d=768),
    Case(3_000_017, 100),
]


def rows_and_queries(case: Case) -> tuple[Any, Any]:
    count = QUERY_COUNTS[0]
    if case.kind == "500 blobs":
        rows, _ = blobs(cp, case.n + count, case.d, 500)
        return rows[count:], rows[:count]
    kind = "float32" if case.kind == "half equal" else case.kind
    return make_rows(case.kind, case.n, case.d), make_rows(kind, count, case.d, seed=1)


def recall(case: Case, X: Any, queries: Any, ids: Any) -> str:
    """A row counts if in float64 it is as near as the k-th of an exact search."""
    queries, ids = queries[:CHECKED_QUERIES], cp.asarray(ids)[:CHECKED_QUERIES]

    def costs(ids: Any) -> Any:
        x, y = queries[:, None].astype(float), X[ids].astype(float)
        if case.metric == "cosine":
            y /= cp.linalg.norm(y, axis=2, keepdims=True)
        return cp.square(x - y).sum(axis=2) if case.metric == "euclidean" else -(x * y).sum(axis=2)

    kth = costs(distgpu.knn(queries, X, K, case.metric)[1]).max(axis=1, keepdims=True)
    return f"{float(((costs(ids) <= kth) & (ids >= 0)).mean()):.4f}"


def in_faiss(case: Case, X: Any, queries: Any, index: Any) -> tuple[str, str]:
    """The recall, and the best of three times for all the queries."""
    on_host, times = queries.get(), []
    for _ in range(3):
        start, (_, ids) = time.perf_counter(), index.search(on_host, K)
        times.append(time.perf_counter() - start)
    return recall(case, X, queries, ids), milliseconds(min(times))


def beside_faiss(case: Case, X: Any, queries: Any, ours: distgpu.GraphIndex) -> list[str]:
    faiss, on_host = import_faiss(), X.get()
    with tempfile.TemporaryDirectory() as folder:
        ours.to_faiss(path := Path(folder, "index.faiss"), BEAM)
        served = in_faiss(case, X, queries, faiss.read_index(str(path)))
    theirs, start = faiss.IndexHNSWFlat(case.d, DEGREE // 2), time.perf_counter()
    theirs.add(on_host)
    seconds, theirs.hnsw.efSearch = time.perf_counter() - start, BEAM
    return [*served, milliseconds(seconds), *in_faiss(case, X, queries, theirs)]


def measure(case: Case) -> None:
    X, queries = rows_and_queries(case)
    seconds, index = best_time(partial(distgpu.GraphIndex(DEGREE, case.metric).fit, X), 2)
    searches = [best_time(partial(index.search, queries[:n], K), 10) for n in QUERY_COUNTS]
    found = recall(case, X, queries, searches[0][1][1])
    peer = beside_faiss(case, X, queries, index) if case.has_peer else [""] * 5
    # Each call adds other rows, since copies would cost less.
    parts = iter(cp.split(queries[: 2 * min(MOST_ADDED, case.n // 100)], 2))
    adding, _ = best_time(lambda: index.add(next(parts)), 1)
    times = seconds, adding, *(own for own, _ in searches)
    row(case, *map(milliseconds, times), found, *peer)


def main() -> None:
    searches = (f"{count:,} queries" for count in QUERY_COUNTS)
    peer = "Recall in Faiss", "Its search", "Faiss's own build", "Its recall", "Its search"
    header("Rows", "Build", "Add", *searches, "Recall", *peer)
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
