"""A round's fixed cost and bytes moved, on 1 to 32 CPU workers: python -m benchmarks.rounds"""

import time
from collections.abc import Callable

import dask.array as da
import dask.config
import numpy as np
import psutil
from distributed import Client

import distgpu
from benchmarks.tables import header, megabytes, milliseconds, row
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import FLOAT32
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job, Work
from distgpu.runtime.jobs import run
from distgpu.runtime.local_cluster import local_cluster
from distgpu.runtime.table import Table

WORKERS = (1, 2, 4, 8, 16, 32)
SMALL, LARGE = (16_384, 8, 16), (16_384, 768, 2_048)
"""Rows, width and clusters: with next to no computing, and with sums of 25 MB."""
EXCHANGED_BYTES = 200_000_000


def noise(rows: int, width: int) -> da.Array:
    return da.random.default_rng(0).standard_normal((rows, width), chunks=(512, -1), dtype="f4")


def each_round(
    gauge: Callable[[], float], shape: tuple[int, int, int], few: int, many: int
) -> float:
    """What one more round adds to a gauge."""

    def fit(rounds: int) -> float:
        before = gauge()
        model = distgpu.KMeans(shape[2], init="random", max_iter=rounds, tol=0).fit(
            noise(*shape[:2])
        )
        assert model.n_iter_ == rounds
        return gauge() - before

    repeats = 2 if gauge is time.perf_counter else 1
    least = [min(fit(rounds) for _ in range(repeats)) for rounds in (few, many)]
    return (least[1] - least[0]) / (many - few)


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def time_exchange(table: Table) -> tuple[float, None]:
    """The bytes a second that each worker sends, while it receives as many."""
    peers, seconds = table.peers, []
    part = np.ones(EXCHANGED_BYTES // peers.size, np.uint8)
    for _ in range(3):
        peers.share(None)
        start = time.perf_counter()
        peers.exchange([part] * peers.size)
        seconds.append(peers.fold(lambda start=start: time.perf_counter() - start, max))
    return part.nbytes * (peers.size - 1) / min(seconds), None


def main() -> None:
    header("Workers", "Fixed cost", "Tasks", "Bytes a worker", "Throughput a worker")
    settings = {"distgpu.backend": "cpu", "distgpu.min-task-time": 0}
    with (
        dask.config.set(settings),
        local_cluster(max(WORKERS)) as cluster,
        Client(cluster) as client,
    ):
        for workers in reversed(WORKERS):
            client.retire_workers(list(client.nthreads())[workers:])
            cost = each_round(time.perf_counter, SMALL, 2, 32)
            tasks = each_round(lambda: cluster.scheduler.n_tasks, SMALL, 2, 12)
            moved = each_round(loopback_bytes, LARGE, 1, 2) / workers
            job = Job(as_input(noise(*SMALL[:2]), "X"), EUCLIDEAN, FLOAT32, Work(1, (), 0))
            speed = f"{run(job, time_exchange)[0] / 1e9:.2f} GB/s" if workers > 1 else ""
            row(workers, milliseconds(cost), f"{tasks:.0f}", megabytes(moved), speed)


if __name__ == "__main__":
    main()
