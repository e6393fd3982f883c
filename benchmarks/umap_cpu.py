"""UMAP on one CPU thread beside umap-learn, on Fashion-MNIST: python -m benchmarks.umap_cpu"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import dask.config
import numba
import numpy as np
import umap
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

import distgpu
from benchmarks.tables import header, row
from workflows.prepare_data import load_fashion_mnist

NEIGHBOURS, JUDGED_ROWS, NEW_ROWS = 15, 4000, 2000
WARMING_ROWS = 4200
"""With fewer, umap-learn would not compile its search."""


def cpu_time(function: Callable[[Any], Any], rows: np.ndarray) -> tuple[str, Any]:
    start = time.process_time()
    result = function(rows)
    return f"{time.process_time() - start:.2f} s", result


def measure(name: str, estimator: type) -> None:
    (X, classes), (new, new_classes) = load_fashion_mnist("test"), load_fashion_mnist("train")
    X, new = X.astype(np.float32), new[:NEW_ROWS].astype(np.float32)
    estimator(n_epochs=12, random_state=0).fit(X[:WARMING_ROWS]).transform(new[:10])
    fitting, model = cpu_time(estimator(random_state=0).fit, X)
    placing, placed = cpu_time(model.transform, new)
    judged = X[:JUDGED_ROWS], model.embedding_[:JUDGED_ROWS]
    trust = trustworthiness(*judged, n_neighbors=NEIGHBOURS)
    voters = KNeighborsClassifier(NEIGHBOURS).fit(model.embedding_, classes)
    row(
        name,
        fitting,
        f"{trust:.4f}",
        placing,
        f"{voters.score(placed, new_classes[:NEW_ROWS]):.3f}",
    )


def main() -> None:
    warnings.filterwarnings("ignore", module="umap|__main__")
    numba.set_num_threads(1)  # as umap-learn itself does when it has a seed
    header("", "`fit`", "Trustworthiness", "`transform`", "New rows among their class")
    with dask.config.set({"distgpu.backend": "cpu"}), threadpool_limits(1):
        measure("distgpu", distgpu.UMAP)
        measure(f"umap-learn {umap.__version__}", umap.UMAP)


if __name__ == "__main__":
    main()
