"""K-means on a GPU, beside FlashLib if it is installed: python -m benchmarks.kmeans"""

from importlib.util import find_spec
from typing import Any, NamedTuple

import cupy as cp

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, check, chosen
from benchmarks.tables import header, milliseconds, row

ROUNDS = 20


class Case(NamedTuple):
    kind: str
    n: int
    d: int
    k: int
    rounds: int = ROUNDS

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d:,}, k = {self.k:,}, {self.kind}"


CASES = [
    Case("float32", 10_000_000, 128, 1_024),
    Case("float32", 10_000_000, 128, 16_384),
    Case("float32", 2_000_000, 768, 4_096),
    Case("outlier row", 10_000_000, 128, 1_024),
    Case("outlier centre", 10_000_000, 128, 1_024),
    Case("float64", 10_000_000, 128, 1_024),
    Case("float16", 100_000_000, 128, 32_768),
    Case("noise", 10_000_000, 128, 1_024),
    Case("Fashion-MNIST", 60_000, 784, 100),
    Case("float32", 100_003, 100, 37),
    Case("float32", 5_000_011, 3, 257),
    Case("float32", 3_000_017, 384, 10),
    Case("float32", 1_000_003, 1_009, 777),
]


def peer(X: cp.ndarray, case: Case) -> list[str]:
    """FlashLib's time on the same rows, its mean squared distance, and its time on float16."""
    if not find_spec("flashlib") or case.kind not in ("float32", "noise", "Fashion-MNIST"):
        return ["", "", ""]
    import torch
    from flashlib.primitives.kmeans import flash_kmeans

    def fit(rows: Any) -> tuple[float, Any]:
        options = {"max_iters": case.rounds, "backend": "triton"}
        return best_time(
            lambda: flash_kmeans(
                rows, case.k, init_centroids=rows[None, : case.k].clone(), **options
            ),
            repeats=3,
        )

    rows = torch.from_dlpack(X)
    seconds, (labels, centres, _) = fit(rows)
    quality = check(X, cp.from_dlpack(centres), cp.from_dlpack(labels))[0]
    return [milliseconds(seconds), f"{quality:.4g}", milliseconds(fit(rows.half())[0])]


def seeding_seconds(X: cp.ndarray, case: Case) -> float:
    """How much longer one round takes from the default seeding than from given centres."""
    seeded, given = (
        distgpu.KMeans(case.k, init=init, max_iter=1, tol=0) for init in ("k-means++", X[: case.k])
    )
    return best_time(lambda: seeded.fit(X), 3)[0] - best_time(lambda: given.fit(X), 3)[0]


def measure(case: Case) -> None:
    X = make_rows(case.kind, case.n, case.d)
    model = distgpu.KMeans(case.k, init=X[: case.k], max_iter=case.rounds, tol=0)
    seconds, _ = best_time(lambda: model.fit(X), repeats=10)
    quality, wrong = check(X, model.cluster_centers_, model.labels_)
    seeding = milliseconds(seeding_seconds(X, case)) if case.kind == "float32" else ""
    row(
        case, milliseconds(seconds), model.n_iter_, f"{quality:.4g}", wrong, seeding, *peer(X, case)
    )


def main() -> None:
    header(
        "Rows",
        "Time",
        "Rounds",
        "Mean square",
        "Wrong",
        "Seeding",
        "FlashLib",
        "Its mean square",
        "On float16",
    )
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
