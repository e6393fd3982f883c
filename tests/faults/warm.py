"""Imported once by the process that all others are forked from, so that they start at once.

It must not touch CUDA, which does not survive a fork.
"""

import gc
import tempfile
from importlib import import_module

import dask.config

import distgpu
from tests.oracles import gaussian, store

for module in (
    *("dask.array", "distgpu.runtime.coordinator", "distgpu.runtime.checkpoint", "pytest"),
    *("tests.formats.processes", "tests.workflow.hooked"),
):
    import_module(module)

with dask.config.set({"distgpu.backend": "cpu"}), tempfile.TemporaryDirectory() as folder:
    rows = gaussian(600, 4)
    for weights in (None, abs(rows[:, 0]).astype(float)):
        model = distgpu.KMeans(4, max_iter=2, checkpoint=folder)
        model.fit(store(f"{folder}/{weights is None}", rows), sample_weight=weights)
    distgpu.nearest(rows, rows[:9])

gc.freeze()  # so that no child's collector copies all these pages
