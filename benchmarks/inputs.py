"""The GPU benchmarks' rows, on the device."""

from typing import Any

import cupy as cp
import numpy as np

import distgpu
from benchmarks.benchdata import embeddings
from workflows.prepare_data import load_fashion_mnist


def make_rows(kind: str, n: int, d: int, seed: int = 0) -> Any:
    if kind == "noise":
        return cp.random.default_rng(seed).standard_normal((n, d), dtype=np.float32)
    if kind == "Fashion-MNIST":
        return cp.asarray(load_fashion_mnist("test" if seed else "train")[0][:n], np.float32)
    if kind == "int8":
        return cp.rint(embeddings(cp, n, d, seed) * 32).clip(-128, 127).astype(np.int8)
    rows = embeddings(cp, n, d, seed, kind if kind.startswith("float") else np.float32)
    if kind.startswith("outlier"):
        rows[0 if kind == "outlier centre" else n // 2] *= 1e6
    elif kind == "twins":
        rows[n - n // 2 :] = rows[cp.random.RandomState(0).permutation(n // 2)]
    elif kind == "half equal":
        rows[n // 2 :] = rows[0]
    elif kind == "sorted":
        return rows[cp.argsort(distgpu.nearest(rows, rows[:4096])[1])]
    return rows
