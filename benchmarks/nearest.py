"""`nearest` on a GPU by each method, beside cuBLAS's product alone: python -m benchmarks.nearest"""

from functools import partial
from typing import NamedTuple

import cupy as cp
import numpy as np

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, check, chosen
from benchmarks.tables import header, milliseconds, row
from distgpu.backend.gpu.product import product
from distgpu.backend.gpu.screen import PRODUCT_BYTES


class Case(NamedTuple):
    kind: str
    n: int
    m: int
    d: int

    def __str__(self) -> str:
        return f"{self.n:,} x {self.m:,}, d = {self.d:,}, {self.kind}"


CASES = [
    Case("float32", 10_000_000, 16_384, 128),
    Case("float32", 1_000_000, 8_192, 768),
    Case("float32", 1_000_000, 8_192, 1_536),
    Case("float32", 1_000_000, 8_192, 2_048),
    Case("int8", 10_000_000, 16_384, 128),
    Case("float32", 16_384, 4_096, 128),
    Case("float32", 16_384, 4_096, 64),
    Case("noise", 1_000_000, 16_384, 128),
    Case("noise", 1_000_000, 8_192, 768),
    Case("Fashion-MNIST", 10_000, 60_000, 784),
    Case("float32", 1_000_003, 1_001, 3),
    Case("float32", 1_000_003, 5_003, 100),
    Case("float32", 1_000_003, 5_003, 384),
    Case("float32", 333_333, 777, 1_009),
    Case("float32", 1, 1_000_000, 128),
    Case("float32", 1_000, 1_000, 4_096),
    Case("float32", 1_000, 1_000, 16_384),
    Case("float32", 4_000, 1_000, 16_384),
    Case("float32", 100_000, 8_192, 4_096),
]


def product_seconds(X: cp.ndarray, Y: cp.ndarray) -> float:
    """The split method's product with nothing before or after it, in the same batches."""
    narrow = np.int8 if X.dtype == np.int8 else np.float16
    x, y = (
        cp.pad(rows.astype(narrow), ((0, -len(rows) % multiple), (0, -rows.shape[1] % 64)))
        for rows, multiple in ((X, 1), (Y, 64))
    )
    batch = max(64, PRODUCT_BYTES // (4 * len(y)))

    def multiply() -> None:
        for start in range(0, len(x), batch):
            product(x[start : start + batch], y)

    return best_time(multiply, repeats=3)[0]


def measure(case: Case) -> None:
    X, Y = make_rows(case.kind, case.n, case.d, seed=1), make_rows(case.kind, case.m, case.d)
    runs = [
        best_time(partial(distgpu.nearest, X, Y, method=method), 2000 if case.n < 1e5 else 3)
        for method in ("auto", "fused", "split")
    ]
    times, (distances, labels) = [seconds for seconds, _ in runs], runs[0][1]
    assert all((found[1] == labels).all() and (found[0] == distances).all() for _, found in runs)
    rate = 2 * case.n * case.m * case.d / times[0] / 1e12
    cells = map(milliseconds, [*times[1:], product_seconds(X, Y)])
    row(case, milliseconds(times[0]), f"{rate:.0f}", *cells, check(X, Y, labels)[1])


def main() -> None:
    header("Shape", "auto", "TFLOP/s", "fused", "split", "Product alone", "Wrong")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
