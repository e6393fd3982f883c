"""Dense matrices on a GPU, beside torch if it is installed: python -m benchmarks.pairwise"""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import cupy as cp
import dask.config
import numpy as np

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from distgpu.backend.metrics import DISTANCES, GRAM_KERNELS, View

CHECKED_ROWS = 64


class Case(NamedTuple):
    metric: str
    n: int
    d: int
    kind: str = "float32"
    p: float = 3

    def __str__(self) -> str:
        order = f" {self.p}" if self.metric == "minkowski" else ""
        return f"{self.metric}{order}, {self.n:,} x {self.n:,}, d = {self.d:,}, {self.kind}"


CASES = [
    Case("euclidean", 16_384, 128),
    Case("euclidean", 16_384, 768),
    Case("manhattan", 16_384, 128),
    *(Case(kernel, 16_384, 32) for kernel in GRAM_KERNELS),
    Case("rbf", 8_192, 128),
    Case("rbf", 4_096, 1_024),
    *(Case(name, 16_384, 128) for name in DISTANCES if name not in ("euclidean", "manhattan")),
    Case("minkowski", 16_384, 128, p=2.5),
    *(Case("euclidean", 16_384, 128, kind) for kind in ("twins", "half equal", "outlier", "noise")),
    Case("euclidean", 16_384, 128, "float64"),
    Case("euclidean", 10_000, 784, "Fashion-MNIST"),
    Case("euclidean", 16_383, 3),
    Case("linear", 16_384, 8),
    Case("linear", 16_384, 20),
    Case("linear", 16_383, 32),
    Case("euclidean", 5_003, 301),
    Case("euclidean", 100, 20),
    Case("euclidean", 100, 128),
    Case("inner_product", 16_384, 768),
]


def rows_for(case: Case, seed: int) -> cp.ndarray:
    X = make_rows(case.kind, case.n, case.d, seed)
    view = DISTANCES[case.metric].view if case.metric in DISTANCES else View.AS_IS
    if view is View.NONZERO:
        return cp.maximum(X, 0)
    return X if view in (View.AS_IS, View.CENTRED) else abs(X)


def peer(X: cp.ndarray, Y: cp.ndarray, metric: str) -> str:
    if not find_spec("torch"):
        return ""
    import torch

    x, y, gamma = torch.from_dlpack(X), torch.from_dlpack(Y), 1 / X.shape[1]
    calls = {
        "euclidean": lambda: torch.cdist(x, y),
        "manhattan": lambda: torch.cdist(x, y, 1),
        "linear": lambda: x @ y.T,
        "poly": lambda: (x @ y.T).mul_(gamma).add_(1).pow_(3),
        "rbf": lambda: torch.cdist(x, y).square_().mul_(-gamma).exp_(),
        "sigmoid": lambda: (x @ y.T).mul_(gamma).add_(1).tanh_(),
    }
    return milliseconds(best_time(calls[metric], 20)[0]) if metric in calls else ""


def measure(case: Case) -> None:
    if case.metric in GRAM_KERNELS:
        call = partial(distgpu.pairwise_kernels, metric=case.metric)
    else:
        call = partial(distgpu.pairwise_distances, metric=case.metric, p=case.p)
    X, Y = rows_for(case, 0), rows_for(case, 1)
    alone, (seconds, matrix) = (
        best_time(partial(call, X), 20)[0],
        best_time(partial(call, X, Y), 20),
    )
    with dask.config.set({"distgpu.backend": "cpu"}):
        expected = call(X[:CHECKED_ROWS].get().astype(float), Y.get().astype(float))
    finite = np.isfinite(expected)
    errors = abs(matrix[:CHECKED_ROWS].get()[finite] - expected[finite])
    worst = errors.max(initial=0) / abs(expected[finite]).max(initial=np.finfo(float).tiny)
    times = map(milliseconds, (alone, seconds, best_time(partial(matrix.fill, 0), 5)[0]))
    row(case, *times, peer(X, Y, case.metric), f"{worst:.1e}")


def main() -> None:
    header("Matrix", "X alone", "X and Y", "Writing", "torch", "Largest error over largest entry")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
