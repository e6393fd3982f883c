"""The benchmarks' rows, on the device."""

import os
from typing import Any

import numpy as np

import distgpu
from benchmarks.benchdata import embeddings
from benchmarks.device import xp
from workflows.prepare_data import load_fashion_mnist

SENTENCES = "DISTGPU_SENTENCES"
"""The variable that names a file from `benchmarks.sentences`."""


def make_rows(kind: str, n: int, d: int, seed: int = 0) -> Any:
    if kind == "noise":
        return xp.random.default_rng(seed).standard_normal((n, d), dtype=np.float32)
    if kind == "Fashion-MNIST":
        return xp.asarray(load_fashion_mnist("test" if seed else "train")[0][:n], np.float32)
    if kind == "int8":
        return xp.rint(embeddings(xp, n, d, seed) * 32).clip(-128, 127).astype(np.int8)
    if kind == "uint8":
        return make_rows("int8", n, d, seed).view(np.uint8) ^ 0x80
    if kind == "sentences":
        rows = np.load(os.environ[SENTENCES])
        return xp.asarray(rows[-n:] if seed else rows[:n], np.float32)
    rows = embeddings(xp, n, d, seed, kind if kind.startswith("float") else np.float32)
    if kind.startswith("outlier"):
        rows[0 if kind == "outlier centre" else n // 2] *= 1e6
    elif kind == "twins":
        rows[n - n // 2 :] = rows[xp.random.RandomState(0).permutation(n // 2)]
    elif kind == "half equal":
        rows[n // 2 :] = rows[0]
    elif kind == "unit length":
        rows /= xp.linalg.norm(rows, axis=1, keepdims=True)
    elif kind == "sorted":
        return rows[xp.argsort(distgpu.nearest(rows, rows[:4096])[1])]
    return rows
