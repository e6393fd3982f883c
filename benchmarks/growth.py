"""Time and memory as the rows grow past the limit: python -m benchmarks.growth

It runs on a one-worker cluster, with whichever backend `distgpu.backend` gives.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask.config
import numpy as np
import psutil
import zarr
from distributed import Client

import distgpu
from benchmarks.benchdata import embeddings
from benchmarks.tables import header, megabytes, milliseconds, row
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.runtime.local_cluster import local_cluster
from distgpu.runtime.settings import backend_setting

WIDTH, CHUNK_ROWS, ROUNDS, REPEATS = 128, 16_384, 5, 2
CASES = {"cpu": (200e6, 256), "gpu": (1e9, 4_096)}
"""The limit, and the number of clusters."""


def peaks_during(call: Callable[[], object], *gauges: Callable[[], int]) -> list[float]:
    """The seconds that a call takes, and how far each gauge rose, read every few milliseconds."""
    readings, stop = [[gauge() for gauge in gauges]], threading.Event()

    def watch() -> None:
        while not stop.wait(0.005):
            readings.append([gauge() for gauge in gauges])

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        call()
        seconds = time.perf_counter() - start
    finally:
        stop.set()
        watcher.join()
    return [seconds, *(np.max(readings, axis=0) - readings[0])]


def main() -> None:
    backend = resolve_backend(backend_setting())
    (limit, clusters), some = CASES[backend], embeddings(np, 16 * CHUNK_ROWS, WIDTH)
    model = distgpu.KMeans(clusters, init=some[:clusters], max_iter=ROUNDS, tol=0)
    count = int(limit // some[0].nbytes)
    header(f"Rows, under {megabytes(limit)}", "Time", "Worker's device", "Client")
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster(1) as cluster,
        Client(cluster) as client,
    ):
        stored = zarr.create_array(
            Path(folder, "x"),
            shape=(20 * count, WIDTH),
            dtype="f4",
            chunks=(CHUNK_ROWS, WIDTH),
            compressors=None,
        )
        for start in range(0, stored.shape[0], len(some)):
            stored[start : start + len(some)] = (
                some[: stored.shape[0] - start] + start / stored.shape[0]
            )
        rows, worker = distgpu.open(stored), psutil.Process(*client.run(os.getpid).values())

        def on_device() -> int:
            if backend == "cpu":
                return worker.memory_info().rss
            return -get_backend("gpu").free_memory()

        def fit(times: int) -> None:
            model.fit(rows[: times * count]).save(Path(folder, "clusters"))

        gauges = on_device, lambda: psutil.Process().memory_info().rss
        with dask.config.set({"distgpu.memory-limit": int(limit)}):
            fit(1)  # starts the backend, and compiles
            for times in (1, 2, 10, 20):
                runs = [peaks_during(partial(fit, times), *gauges) for _ in range(REPEATS)]
                seconds, peaks = min(run[0] for run in runs), np.max(runs, axis=0)[1:]
                row(megabytes(times * limit), milliseconds(seconds), *map(megabytes, peaks))


if __name__ == "__main__":
    main()
