"""Workers that share a GPU, one killed, and checkpoints: python -m benchmarks.recovery"""

import os
import signal
import tempfile
import time
from pathlib import Path

import dask.config
import zarr
from distributed import Client

import distgpu
from benchmarks.clusters import sharing_one_gpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time
from benchmarks.tables import header, milliseconds, row
from distgpu.runtime import progress

ROWS, WIDTH, CLUSTERS, ROUNDS, LONG_ROUNDS, WORKERS = 10_000_000, 128, 16_384, 20, 100, 4


def killed_halfway(client: Client, model: distgpu.KMeans, path: Path, victim: int) -> float:
    client.wait_for_workers(WORKERS, timeout=120)
    model.fit(path)  # warms a worker that was restarted
    pids, setbacks = [sorted(client.run(os.getpid).values())[victim]], []

    def listen(event: progress.Event) -> None:
        if isinstance(event, progress.Advanced) and event.done >= ROUNDS // 2 and pids:
            os.kill(pids.pop(), signal.SIGKILL)
        setbacks.append(isinstance(event, progress.SetBack))

    start = time.perf_counter()
    with progress.listening(listen):
        model.fit(path)
    assert any(setbacks)
    return time.perf_counter() - start


def main() -> None:
    rows = make_rows("float32", ROWS, WIDTH).get()
    model = distgpu.KMeans(CLUSTERS, init=rows[:CLUSTERS], max_iter=ROUNDS, tol=0)
    expected = model.fit(rows).cluster_centers_
    header("Run", "Whole fit", "A round")

    def report(name: str, seconds: float) -> None:
        assert model.max_iter != ROUNDS or (model.cluster_centers_ == expected).all()
        row(name, milliseconds(seconds), milliseconds(seconds / model.n_iter_))

    with tempfile.TemporaryDirectory() as folder, sharing_one_gpu(WORKERS) as client:
        path = Path(folder, "x.zarr")
        zarr.create_array(path, data=rows, chunks=(65_536, WIDTH), compressors=None)
        with dask.config.set({"distgpu.min-task-time": "1h"}):
            report("One worker", best_time(lambda: model.fit(path), 3)[0])
        with dask.config.set({"distgpu.min-task-time": 0}):
            report(f"{WORKERS} workers", best_time(lambda: model.fit(path), 3)[0])
            for victim in (0, 1):
                report("One of them killed halfway", killed_halfway(client, model, path, victim))

        def with_checkpoint() -> None:
            with tempfile.TemporaryDirectory() as checkpoint:
                model.set_params(checkpoint=checkpoint).fit(rows)

        model.set_params(max_iter=LONG_ROUNDS)
        report(f"{LONG_ROUNDS} rounds, no cluster", best_time(lambda: model.fit(rows), 2)[0])
        report("The same with a checkpoint", best_time(with_checkpoint, 2)[0])


if __name__ == "__main__":
    main()
