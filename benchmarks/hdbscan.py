"""HDBSCAN and its memberships on a GPU: python -m benchmarks.hdbscan"""

from functools import partial
from typing import NamedTuple

import cupy as cp
from sklearn.metrics import adjusted_rand_score

import distgpu
from benchmarks.benchdata import blobs
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row

MIN_CLUSTER_SIZE, MIN_SAMPLES, NEW_ROWS = 25, 5, 10_000


class Case(NamedTuple):
    n: int
    d: int
    kind: str = "float32"
    centres: int = 0

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d}, {self.centres or ''} {self.kind}".replace("  ", " ")


CASES = [
    Case(200_000, 64, "blobs", 20),
    Case(1_000_000, 128),
    Case(200_000, 64, "blobs", 500),
    Case(200_000, 5, "blobs", 500),
    Case(60_000, 784, "Fashion-MNIST"),
    Case(200_000, 128, "noise"),
    Case(200_000, 128, "half equal"),
    Case(10_007, 100),
    Case(1_009, 100),
]


def measure(case: Case) -> None:
    if case.centres:
        X, classes = blobs(cp, case.n, case.d, case.centres)
    else:
        X, classes = make_rows(case.kind, case.n, case.d), None
    seconds, model = best_time(lambda: distgpu.HDBSCAN(MIN_CLUSTER_SIZE, MIN_SAMPLES).fit(X), 3)
    score = "" if classes is None else f"{adjusted_rand_score(classes, model.labels_.get()):.3f}"
    weight = f"{float(model.minimum_spanning_tree_[:, 2].sum()):.7g}"
    calls = model.all_points_membership_vectors, partial(model.predict, X[:NEW_ROWS])
    later = (milliseconds(best_time(call, 3)[0]) for call in calls)
    row(case, milliseconds(seconds), model.n_clusters_, weight, score, *later)


def main() -> None:
    later = "Memberships", f"Predicting up to {NEW_ROWS:,} rows"
    header("Rows", "Fit", "Clusters", "The tree's weight", "Adjusted Rand index", *later)
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
