"""`knn` on a GPU, beside FlashLib if it is installed: python -m benchmarks.knn"""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import cupy as cp

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen, missed
from benchmarks.tables import header, milliseconds, row


class Case(NamedTuple):
    n: int
    m: int
    d: int
    k: int
    kind: str = "float32"
    metric: str = "euclidean"
    has_peer: bool = False

    def __str__(self) -> str:
        return f"{self.n:,} x {self.m:,}, d = {self.d}, k = {self.k:,}, {self.kind}, {self.metric}"


USUAL = Case(10_000, 1_000_000, 128, 10)
KINDS = ("half equal", "twins", "sorted", "outlier", "int8", "float16", "float64")
CASES = [
    USUAL._replace(has_peer=True),
    USUAL._replace(k=100, has_peer=True),
    USUAL._replace(d=768, has_peer=True),
    USUAL._replace(k=1_024),
    Case(1, 10_000_000, 128, 10, has_peer=True),
    Case(100, 10_000_000, 128, 10, has_peer=True),
    USUAL._replace(kind="noise", has_peer=True),
    Case(10_000, 60_000, 784, 10, "Fashion-MNIST", has_peer=True),
    Case(1_003, 100_003, 100, 37, has_peer=True),
    Case(1_000_003, 1_001, 48, 5, has_peer=True),
    Case(10_007, 1_000_003, 3, 20, has_peer=True),
    Case(100, 1_000, 32, 5, has_peer=True),
    *(USUAL._replace(kind=kind) for kind in KINDS),
    *(USUAL._replace(metric=metric) for metric in ("cosine", "inner_product", "correlation")),
    USUAL._replace(n=1_000, metric="manhattan"),
    Case(1, 10_000_000, 128, 10, metric="manhattan"),
]


def peer(queries: cp.ndarray, data: cp.ndarray, case: Case) -> list[object]:
    if not (case.has_peer and find_spec("flashlib")):
        return ["", ""]
    import torch
    from flashlib.primitives.knn import flash_knn

    sides = map(torch.from_dlpack, (queries, data))
    seconds, (_, ids) = best_time(partial(flash_knn, *sides, case.k, backend="triton"), 5)
    return [milliseconds(seconds), missed(queries, data, cp.from_dlpack(ids))]


def measure(case: Case) -> None:
    data = make_rows(case.kind, case.m, case.d)
    # Queries are drawn from rows that have copies, so that they meet those.
    has_copies = case.kind in ("half equal", "twins")
    queries = (
        data[:: case.m // case.n].copy() if has_copies else make_rows(case.kind, case.n, case.d, 1)
    )
    seconds, (_, ids) = best_time(partial(distgpu.knn, queries, data, case.k, case.metric), 20)
    rate = 2 * case.n * case.m * case.d / seconds / 1e12
    wrong = missed(queries, data, ids, case.metric)
    row(case, milliseconds(seconds), f"{rate:.0f}", wrong, *peer(queries, data, case))


def main() -> None:
    header("Search", "Time", "TFLOP/s", "Missed", "FlashLib", "It missed")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
