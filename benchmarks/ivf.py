"""IVF indexes on a GPU, beside FlashLib if it is installed: python -m benchmarks.ivf"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import cupy as cp

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row

K, QUERY_COUNTS, CHECKED_QUERIES = 10, (10_000, 100, 1), 2000


class Case(NamedTuple):
    n: int
    d: int
    n_lists: int
    pq_dim: int | None
    """None is for `IVFFlat`."""
    kind: str = "float32"
    n_probes: int = 32
    options: dict[str, Any] = {}  # noqa: RUF012
    has_peer: bool = False

    def __str__(self) -> str:
        coding = f"pq_dim {self.pq_dim}" if self.pq_dim else "flat"
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        return f"{self.n:,} x {self.d}, {self.n_lists:,} lists, {coding}, {self.kind}{options}"


QUICK = {"train_fraction": 0.01, "max_iter": 10}
USUAL = Case(1_000_000, 128, 1_024, 64)
CASES = [
    Case(10_000_000, 128, 10_000, 64, has_peer=True),
    Case(2_000_000, 768, 2_048, 96, has_peer=True),
    Case(10_000_000, 128, 10_000, 128, options=QUICK),
    Case(60_000, 784, 256, 56, "Fashion-MNIST", 16, has_peer=True),
    USUAL._replace(kind="noise", has_peer=True),
    Case(1_000_003, 100, 777, 25, has_peer=True),
    Case(10_007, 50, 37, 7, n_probes=8, has_peer=True),
    Case(10_000_000, 128, 10_000, None),
    Case(10_000_000, 128, 100_000, 64),
    USUAL,
    *(USUAL._replace(kind=kind) for kind in ("half equal", "outlier", "float16")),
    *(USUAL._replace(options={"metric": metric}) for metric in ("cosine", "inner_product")),
    *(USUAL._replace(options=options) for options in ({"pq_bits": 4}, {"opq": True})),
]


def our_index(case: Case, data: cp.ndarray) -> Callable[[cp.ndarray], Any]:
    kind = partial(distgpu.IVFPQ, pq_dim=case.pq_dim) if case.pq_dim else distgpu.IVFFlat
    index = kind(case.n_lists, **case.options).fit(data)
    return lambda queries: index.search(queries, K, case.n_probes)[1]


def peer_index(case: Case, data: cp.ndarray) -> Callable[[cp.ndarray], Any]:
    import torch
    from flashlib.primitives.ivf_pq import flash_ivf_pq_build, flash_ivf_pq_search

    sample = max(case.n // 10, min(case.n, 64 * case.n_lists))
    index = flash_ivf_pq_build(
        torch.from_dlpack(data), case.n_lists, m=case.pq_dim, train_size=sample
    )
    return lambda queries: flash_ivf_pq_search(
        index, torch.from_dlpack(queries), K, nprobe=case.n_probes
    )[1]


def measure(case: Case) -> None:
    data, queries = (
        make_rows(case.kind, case.n, case.d),
        make_rows(case.kind, QUERY_COUNTS[0], case.d, 1),
    )
    if case.kind == "half equal":
        queries[::2] = data[0]
    metric = case.options.get("metric", "euclidean")
    truth = distgpu.knn(queries[:CHECKED_QUERIES], data, K, metric)[1]
    builders = {"distgpu": our_index}
    if case.has_peer and find_spec("flashlib"):
        builders["FlashLib"] = peer_index
    for name, build in builders.items():
        seconds, search = best_time(partial(build, case, data), 3)
        searches = [best_time(partial(search, queries[:count]), 30) for count in QUERY_COUNTS]
        found = cp.from_dlpack(searches[0][1])[:CHECKED_QUERIES]
        recall = float((found[:, :, None] == truth[:, None]).any(axis=1).mean())
        row(
            case,
            name,
            *(milliseconds(t) for t in (seconds, *(t for t, _ in searches))),
            f"{recall:.4f}",
        )


def main() -> None:
    header("Index", "By", "Build", *(f"Search for {n:,}" for n in QUERY_COUNTS), f"Recall@{K}")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
