"""Dense matrices on a GPU, beside the time that writing one takes: python -m benchmarks.pairwise"""

from functools import partial
from typing import NamedTuple

import cupy as cp
import dask.config
import numpy as np

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from distgpu.backend.metrics import DISTANCES, GRAM_KERNELS, View

CHECKED_ROWS, ORDER = 64, 3


class Case(NamedTuple):
    metric: str
    n: int
    d: int
    kind: str = "float32"
    target_ms: float | None = None

    def __str__(self) -> str:
        return f"{self.metric}, {self.n:,} x {self.n:,}, d = {self.d:,}, {self.kind}"


CASES = [
    Case("euclidean", 16_384, 128, target_ms=1.0),
    Case("euclidean", 16_384, 768, target_ms=3.5),
    Case("manhattan", 16_384, 128, target_ms=6),
    *(Case(kernel, 16_384, 32, target_ms=0.6) for kernel in GRAM_KERNELS),
    Case("rbf", 8_192, 128, target_ms=0.37),
    Case("rbf", 4_096, 1_024, target_ms=0.37),
    *(Case(name, 16_384, 128) for name in DISTANCES if name not in ("euclidean", "manhattan")),
    *(Case("euclidean", 16_384, 128, kind) for kind in ("twins", "half equal", "outlier")),
    Case("euclidean", 16_384, 128, "float64"),
    Case("euclidean", 16_383, 3),
    Case("inner_product", 16_384, 768),
]


def rows_for(case: Case) -> cp.ndarray:
    X = make_rows(case.kind, case.n, case.d)
    view = DISTANCES[case.metric].view if case.metric in DISTANCES else View.AS_IS
    return X if view in (View.AS_IS, View.CENTRED) else cp.maximum(X, 0)


def measure(case: Case) -> None:
    if case.metric in GRAM_KERNELS:
        call = partial(distgpu.pairwise_kernels, metric=case.metric)
    else:
        call = partial(distgpu.pairwise_distances, metric=case.metric, p=ORDER)
    X = rows_for(case)
    seconds, matrix = best_time(partial(call, X))
    with dask.config.set({"distgpu.backend": "cpu"}):
        exact = X.get().astype(float)
        expected = call(exact[:CHECKED_ROWS], exact)
    finite = np.isfinite(expected)
    errors = abs(matrix[:CHECKED_ROWS].get()[finite] - expected[finite])
    worst = errors.max() / max(abs(expected[finite]).max(), np.finfo(float).tiny)
    writing, _ = best_time(partial(matrix.fill, 1))
    target = milliseconds(case.target_ms / 1e3) if case.target_ms else ""
    row(case, milliseconds(seconds), target, milliseconds(writing), f"{worst:.1e}")


def main() -> None:
    header("Matrix", "Time", "Target", "Writing alone", "Largest error over largest entry")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
