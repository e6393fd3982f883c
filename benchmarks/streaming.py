"""K-means on rows that a GPU cannot hold: python -m benchmarks.streaming"""

import tempfile
import time
from pathlib import Path
from typing import Any

import cupy as cp
import dask.config
import numpy as np
import zarr

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time, fit_times
from benchmarks.tables import header, megabytes, milliseconds, row
from distgpu.backend.protocol import Backend
from distgpu.backend.select import get_backend
from distgpu.runtime import progress

ROWS, WIDTH, CLUSTERS, ROUNDS, LIMIT = 10_000_000, 128, 16_384, 20, "2GB"


def measure(name: str, rows: Any, model: distgpu.KMeans, expected: np.ndarray) -> None:
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc), dask.config.set({"distgpu.memory-limit": LIMIT}):
        seconds, a_round = fit_times(lambda: model.fit(rows), 2)
    assert (np.asarray(model.labels_) == expected).all()
    row(name, milliseconds(seconds), milliseconds(a_round), megabytes(pool.total_bytes()))


def copy(gpu: Backend, out: cp.ndarray, rows: np.ndarray) -> None:
    with gpu.pinned(rows):
        gpu.upload(out, rows[: len(out)])


def beside_a_hog(rows: np.ndarray, model: distgpu.KMeans, expected: np.ndarray) -> None:
    """With no limit. Once the fit has its plan, all but 1.5 GB of the card is taken from it."""
    runtime, hog, setbacks = cp.cuda.runtime, [], []

    def listen(event: progress.Event) -> None:
        if isinstance(event, progress.Advanced) and not hog:
            hog.append(runtime.malloc(runtime.memGetInfo()[0] - 1_500_000_000))
        setbacks.append(isinstance(event, progress.SetBack))

    cp.get_default_memory_pool().free_all_blocks()
    start = time.perf_counter()
    with progress.listening(listen):
        assert (model.fit(rows).labels_ == expected).all()
    seconds = time.perf_counter() - start
    runtime.free(*hog)
    print(f"\nBeside a hog: {milliseconds(seconds)}, with {sum(setbacks)} setback(s)")


def main() -> None:
    on_device = make_rows("float32", ROWS, WIDTH)
    rows = on_device.get()
    model = distgpu.KMeans(CLUSTERS, init=rows[:CLUSTERS], max_iter=ROUNDS, tol=0)
    expected = model.fit(on_device).labels_.get()
    gpu = get_backend("gpu")
    locking, _ = best_time(lambda: copy(gpu, on_device[:1], rows), 2)
    copying = best_time(lambda: copy(gpu, on_device, rows), 2)[0] - locking
    print(f"Pinning the rows: {milliseconds(locking)}. Copying them: {milliseconds(copying)}.")
    header(f"Rows, under a limit of {LIMIT}", "Whole fit", "A round", "GPU memory")
    measure("NumPy array", rows, model, expected)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "x.npy"), rows)
        measure("Memory map", np.load(path, mmap_mode="r"), model, expected)
        path = Path(folder, "x.zarr")
        zarr.create_array(path, data=rows, chunks=(65_536, WIDTH), compressors=None)
        measure("Raw Zarr", path, model, expected)
    beside_a_hog(rows, model, expected)


if __name__ == "__main__":
    main()
