"""t-SNE on a GPU, with 1,000 steps: python -m benchmarks.tsne"""

from typing import Any, NamedTuple

import cupy as cp

import distgpu
from benchmarks.benchdata import blobs
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from benchmarks.tsne_cpu import trust

BLOBS = 20


class Case(NamedTuple):
    n: int
    d: int
    kind: str = "float32"
    method: str = "fft"
    n_components: int = 2

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d} to {self.n_components}, {self.kind}, {self.method}"


USUAL = Case(200_000, 64, "blobs")
CASES = [
    USUAL,
    USUAL._replace(method="barnes_hut"),
    USUAL._replace(n_components=3),
    Case(10_000, 784, "Fashion-MNIST test rows"),
    Case(10_000, 784, "Fashion-MNIST test rows", "exact"),
    Case(60_000, 784, "Fashion-MNIST"),
    Case(200_000, 128, "noise"),
    Case(200_000, 128, "half equal"),
    Case(1_000_000, 128),
    Case(10_007, 100),
    Case(1_009, 100),
]


def rows_of(case: Case) -> Any:
    if case.kind == "blobs":
        return blobs(cp, case.n, case.d, BLOBS)[0]
    kind = case.kind.removesuffix(" test rows")
    return make_rows(kind, case.n, case.d, seed=int(kind != case.kind))


def measure(case: Case) -> None:
    X, model = rows_of(case), distgpu.TSNE(case.n_components, method=case.method)
    seconds, layout = best_time(lambda: model.fit_transform(X), 3)
    quality = trust(X.get(), layout.get()), f"{model.kl_divergence_:.3f}"
    row(case, milliseconds(seconds), model.n_iter_ + 1, *quality)


def main() -> None:
    header("Rows", "Time", "Steps", "Trustworthiness", "KL divergence")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
