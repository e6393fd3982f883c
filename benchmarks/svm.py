"""SVC on a GPU: python -m benchmarks.svm"""

from typing import Any, NamedTuple

import cupy as cp
import numpy as np

import distgpu
from benchmarks.benchdata import blobs, two_classes
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from workflows.prepare_data import load_fashion_mnist

KERNELS, TESTED = ("linear", "poly", "rbf", "sigmoid"), 2000


class Case(NamedTuple):
    n: int
    d: int
    kind: str
    kernel: str = "rbf"
    C: float = 1

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d:,}, {self.kind}, {self.kernel}, C={self.C}"


CASES = [
    *(Case(50_000, 1000, "blobs", kernel) for kernel in KERNELS),
    *(Case(50_000, 2, "blobs 3 apart", kernel) for kernel in ("poly", "rbf")),
    *(Case(2048, 100_000, "blobs", kernel) for kernel in KERNELS),
    *(Case(n, 784, "Fashion-MNIST", C=10) for n in (60_000, 10_000)),
    Case(50_000, 128, "noise"),
    *(Case(n, 101, "blobs 3 apart") for n in (10_007, 1009)),
]


def labelled_rows(case: Case) -> tuple[Any, np.ndarray, Any, np.ndarray]:
    """Those to train on, and those to test on."""
    n, d, kind = case[:3]
    if kind == "Fashion-MNIST":
        y, truth = load_fashion_mnist()[1][:n], load_fashion_mnist("test")[1][:TESTED]
        return make_rows(kind, n, d), y, make_rows(kind, TESTED, d, seed=1), truth
    if kind == "blobs":
        X, y = blobs(cp, n + TESTED, d, 2)
    else:
        X, y = two_classes(cp, n + TESTED, d, 0 if kind == "noise" else 3)
    return X[:n], y[:n], X[n:], y[n:]


def measure(case: Case) -> None:
    X, y, new, truth = labelled_rows(case)
    fitting, model = best_time(lambda: distgpu.SVC(kernel=case.kernel, C=case.C).fit(X, y))
    predicting, labels = best_time(lambda: model.predict(new))
    steps = f"{model.n_iter_.sum():,}" + ", unconverged" * model.fit_status_
    accuracy = f"{np.mean(labels.get() == truth):.4f}"
    row(case, milliseconds(fitting), steps, len(model.support_), milliseconds(predicting), accuracy)


def main() -> None:
    header("Rows", "Fit", "Steps", "Support vectors", f"Predict {TESTED:,}", "Accuracy")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
