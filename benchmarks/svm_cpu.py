"""SVC on the CPU, beside scikit-learn's, each on one thread: python -m benchmarks.svm_cpu"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask.config
import numpy as np
from sklearn import svm
from threadpoolctl import threadpool_limits

import distgpu
from benchmarks.benchdata import two_classes
from benchmarks.tables import header, row
from workflows.prepare_data import load_fashion_mnist

TESTED, WARMING = 2000, 300


def cases() -> Iterator[tuple[str, dict[str, Any], np.ndarray, np.ndarray]]:
    """The last rows of each are for testing."""
    (X, y), (new, truth) = load_fashion_mnist(), load_fashion_mnist("test")
    X, y = np.concatenate([X[:10_000], new[:TESTED]]), np.append(y[:10_000], truth[:TESTED])
    yield "Fashion-MNIST", {"C": 10}, X.astype(np.float32), y
    yield "blobs 3 apart", {}, *two_classes(np, 50_000 + TESTED, 2, 3)
    yield "noise", {}, *two_classes(np, 5003 + TESTED, 101, 0)
    yield "blobs 3 apart", {"kernel": "linear"}, *two_classes(np, 5003 + TESTED, 20, 3)


def timed(call: Callable[[], Any]) -> tuple[str, Any]:
    start, result = time.process_time(), call()
    return f"{time.process_time() - start:.2f} s", result


def measure(model: Any, X: np.ndarray, y: np.ndarray) -> tuple[list[str], np.ndarray]:
    model.fit(X[:WARMING], y[:WARMING]).predict(X[:WARMING])
    fitting, _ = timed(partial(model.fit, X[:-TESTED], y[:-TESTED]))
    predicting, labels = timed(partial(model.predict, X[-TESTED:]))
    accuracy = f"{np.mean(labels == y[-TESTED:]):.4f}"
    return [fitting, predicting, accuracy], model.decision_function(X[-WARMING:])


def main() -> None:
    header("Rows", "Fit", "Predict", "Accuracy", "Its fit", "Its predict", "Its accuracy", "Apart")
    for name, options, X, y in cases():
        (ours, found), (theirs, expected) = (
            measure(kind(decision_function_shape="ovo", **options), X, y)
            for kind in (distgpu.SVC, svm.SVC)
        )
        described = "".join(f", {key}={value}" for key, value in options.items())
        shape, apart = f"{len(X) - TESTED:,} x {X.shape[1]}", abs(found - expected).max()
        row(f"{shape}, {name}{described}", *ours, *theirs, f"{apart:.4f}")


if __name__ == "__main__":
    with threadpool_limits(1), dask.config.set({"distgpu.backend": "cpu"}):
        main()
