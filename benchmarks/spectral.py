"""Spectral clustering on a GPU, beside any FlashLib: python -m benchmarks.spectral"""

import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import cupy as cp
import numpy as np
from sklearn.metrics import adjusted_rand_score

import distgpu
from benchmarks.benchdata import blobs, thin_shape
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from workflows.prepare_data import load_fashion_mnist

NEIGHBOURS = 15
THIN = "ring", "rings", "moons", "spirals"


class Case(NamedTuple):
    n: int
    d: int
    clusters: int
    kind: str = "float32"
    options: dict[str, Any] = {}  # noqa: RUF012
    has_peer: bool = False

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        return f"{self.n:,} x {self.d}, {self.kind}, {self.clusters:,} clusters{options}"


USUAL = Case(1_000_000, 128, 20)
CASES = [
    Case(200_000, 64, 20, "blobs", has_peer=True),
    USUAL._replace(has_peer=True),
    Case(1_000_000, 2, 3, "ring"),
    Case(60_000, 784, 10, "Fashion-MNIST", has_peer=True),
    Case(200_000, 128, 20, "noise", has_peer=True),
    Case(10_007, 100, 7, has_peer=True),
    Case(1_009, 100, 7, has_peer=True),
    USUAL._replace(options={"assign_labels": "cluster_qr"}),
    Case(50_000, 128, 20, options={"affinity": "rbf", "gamma": 0.1}),
    *(Case(1_000_000, 2, 4, kind) for kind in THIN[1:]),
    Case(200_000, 128, 20, "half equal"),
    USUAL._replace(n=10_000_000),
    Case(200_000, 128, 1_000),
]


def rows_and_classes(case: Case) -> tuple[Any, np.ndarray | None]:
    if case.kind == "blobs":
        return blobs(cp, case.n, case.d, case.clusters)
    if case.kind in THIN:
        return cp.asarray(thin_shape(case.kind, case.n)[0]), None
    classes = load_fashion_mnist()[1] if case.kind == "Fashion-MNIST" else None
    return make_rows(case.kind, case.n, case.d), classes


def our_model(case: Case) -> distgpu.SpectralClustering:
    return distgpu.SpectralClustering(case.clusters, n_neighbors=NEIGHBOURS, **case.options)


def peer_labels(case: Case, X: Any) -> Any:
    import torch
    from flashlib.primitives.spectral_clustering import flash_spectral_clustering

    return flash_spectral_clustering(torch.from_dlpack(X), case.clusters, NEIGHBOURS)


def measure(case: Case) -> None:
    X, classes = rows_and_classes(case)

    def score(labels: Any) -> str:
        on_host = cp.from_dlpack(labels).get()
        return "" if classes is None else f"{adjusted_rand_score(classes, on_host):.3f}"

    seconds, model = best_time(lambda: our_model(case).fit(X), 3)
    peer = ["", ""]
    if case.has_peer and find_spec("flashlib"):
        theirs, labels = best_time(partial(peer_labels, case, X), 3)
        peer = [milliseconds(theirs), score(labels)]
    rounds = f"{model.n_iter_}{'' if model.converged_ else ', unconverged'}"
    spectrum = (f"{value:.1e}" for value in (model.eigenvalues_[-1], model.residuals_.max()))
    cells = model.n_connected_components_, rounds, *spectrum, score(model.labels_)
    row(case, milliseconds(seconds), *cells, *peer)


def main() -> None:
    warnings.filterwarnings("ignore", "The graph has")
    solved = "Components", "Rounds", "Last eigenvalue", "Largest residual"
    header("Rows", "Time", *solved, "Adjusted Rand index", "FlashLib", "Its index")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
