"""Matrices between sparse rows on a GPU, checking included: python -m benchmarks.sparse"""

from functools import partial
from typing import NamedTuple

import cupyx.scipy.sparse
import numpy as np
from scipy import sparse

import distgpu
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row
from distgpu.backend.metrics import DISTANCES
from tests.matrix_oracles import true_distances

ROWS, VALUES, ORDER = 16_384, 32, 3
CHECKED_ROWS, CHECKED_VALUES = 4, 1 << 24
"""The oracle needs dense rows, so it sees the first few, and as many others as make so much."""


class Case(NamedTuple):
    metric: str
    d: int = 16_384
    kind: str = "random columns"

    def __str__(self) -> str:
        return f"{self.metric}, {ROWS:,} x {ROWS:,}, d = {self.d:,}, {self.kind}"


VARIED = ("jensenshannon", "euclidean", "cosine", "inner_product", "chebyshev", "kl_divergence")
CASES = [
    Case("jensenshannon"),
    *(Case(name) for name in DISTANCES if name != "jensenshannon"),
    *(Case(name, kind="Zipf columns") for name in VARIED),
    *(Case(name, 1_000_000) for name in VARIED[:2]),
    *(Case(name, 1_000_000, "one full row") for name in VARIED[:2]),
    Case("euclidean", kind="half equal"),
    Case("euclidean", kind="float64"),
]


def rows_for(case: Case) -> sparse.csr_matrix:
    """Each row draws `VALUES` columns. Those that it draws twice are summed."""
    random, size = np.random.default_rng(0), ROWS * VALUES
    weights = 1 / np.arange(1, case.d + 1) if case.kind == "Zipf columns" else np.ones(case.d)
    places = np.arange(ROWS).repeat(VALUES), random.choice(case.d, size, p=weights / weights.sum())
    X = sparse.csr_matrix((random.uniform(0.01, 1, size), places), (ROWS, case.d))
    if case.kind == "one full row":
        X = sparse.vstack([sparse.csr_matrix(random.uniform(0.01, 1, (1, case.d))), X[1:]], "csr")
    elif case.kind == "half equal":
        X = X[np.arange(ROWS) * (np.arange(ROWS) < ROWS // 2)]
    return X.astype(np.float64 if case.kind == "float64" else np.float32)


def measure(case: Case) -> None:
    X = rows_for(case)
    on_device = cupyx.scipy.sparse.csr_matrix(X)
    seconds, matrix = best_time(
        partial(distgpu.pairwise_distances, on_device, None, case.metric, ORDER), 10
    )
    others = X[: CHECKED_VALUES // case.d].toarray()
    expected = true_distances(others[:CHECKED_ROWS], others, case.metric, ORDER)
    found = matrix[:CHECKED_ROWS, : len(others)].get()
    with np.errstate(invalid="ignore"):
        errors = np.where(found == expected, 0, abs(found - expected))
    worst = errors.max() / max(abs(expected[np.isfinite(expected)]).max(), np.finfo(float).tiny)
    writing, _ = best_time(partial(matrix.fill, 0), 5)
    row(case, milliseconds(seconds), milliseconds(writing), f"{worst:.1e}")


def main() -> None:
    header("Matrix", "Time", "Writing alone", "Largest error over largest entry")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
