"""UMAP on a GPU, beside any FlashLib: python -m benchmarks.umap"""

from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import cupy as cp
from sklearn.manifold import trustworthiness

import distgpu
from benchmarks.benchdata import blobs
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, chosen
from benchmarks.tables import header, milliseconds, row

NEIGHBOURS, EPOCHS, JUDGED_ROWS, BLOBS, NEW_ROWS = 15, 200, 4000, 20, 10_000


class Case(NamedTuple):
    n: int
    d: int
    kind: str = "float32"
    width: int = 2
    has_peer: bool = True

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d}, {self.kind}, to {self.width}"


CASES = [
    Case(200_000, 64, "blobs"),
    Case(1_000_000, 128),
    Case(60_000, 784, "Fashion-MNIST"),
    Case(200_000, 128, "noise"),
    Case(10_007, 100),
    Case(1_009, 100),
    Case(1_000_000, 128, width=5, has_peer=False),
    Case(200_000, 128, width=50, has_peer=False),
    Case(200_000, 128, "half equal", has_peer=False),
    Case(10_000_000, 128, has_peer=False),
]


def peer_layout(X: Any) -> Any:
    import torch
    from flashlib.primitives.umap import flash_umap

    return flash_umap(torch.from_dlpack(X), n_neighbors=NEIGHBOURS, n_epochs=EPOCHS)


def measure(case: Case) -> None:
    n, d, kind, width, has_peer = case
    X = blobs(cp, n, d, BLOBS)[0] if kind == "blobs" else make_rows(kind, n, d)

    def trust(places: Any) -> str:
        judged = (cp.from_dlpack(own)[:JUDGED_ROWS].get() for own in (X, places))
        return f"{trustworthiness(*judged, n_neighbors=NEIGHBOURS):.3f}"

    def fit(data: Any, n_epochs: int = EPOCHS) -> distgpu.UMAP:
        return distgpu.UMAP(NEIGHBOURS, width, n_epochs=n_epochs).fit(data)

    whole, model = best_time(partial(fit, X), 3)
    search, graph = best_time(partial(distgpu.knn_graph, X, NEIGHBOURS - 1), 3)
    start, layout = (best_time(partial(fit, graph, count), 3)[0] for count in (0, EPOCHS))
    placing = best_time(partial(model.transform, X[:NEW_ROWS] * 1.01), 3)[0]
    peer = ["", ""]
    if has_peer and find_spec("flashlib"):
        theirs, places = best_time(partial(peer_layout, X), 3)
        peer = [milliseconds(theirs), trust(places)]
    parts = map(milliseconds, (search, start, layout - start, placing))
    row(case, milliseconds(whole), trust(model.embedding_), *parts, *peer)


def main() -> None:
    parts = "Graph", "Fuzzy set and start", "Epochs", f"Placing up to {NEW_ROWS:,} rows"
    header("Rows", "Time", "Trustworthiness", *parts, "FlashLib", "Its trustworthiness")
    for case in chosen(__doc__, CASES):
        measure(case)


if __name__ == "__main__":
    main()
