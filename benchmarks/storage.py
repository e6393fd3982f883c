"""Zarr in the page cache to a GPU, and on to saved labels: python -m benchmarks.storage"""

import tempfile
from functools import partial
from pathlib import Path

import zarr
from distributed import Client

import distgpu
from benchmarks.inputs import make_rows
from benchmarks.measure import best_time
from benchmarks.tables import header, milliseconds, row
from distgpu.backend.select import get_backend
from distgpu.runtime.local_cluster import local_cluster

ROWS, WIDTH, CLUSTERS, ROUNDS = 10_000_000, 128, 1_024, 20
LAYOUTS = {
    "raw, chunks of 32 MB": {"chunks": (65_536, WIDTH), "compressors": None},
    "zstd, chunks of 32 MB": {"chunks": (65_536, WIDTH)},
    "zstd, chunks of 1 MB in shards": {"chunks": (2_048, WIDTH), "shards": (262_144, WIDTH)},
}


def main() -> None:
    rows = make_rows("float32", ROWS, WIDTH)
    on_host = rows.get()
    with tempfile.TemporaryDirectory() as folder:
        header("Layout", "To the device", "GB/s")
        paths = [Path(folder, f"{index}.zarr") for index in range(len(LAYOUTS))]
        for path, (name, layout) in zip(paths, LAYOUTS.items(), strict=True):
            zarr.create_array(path, data=on_host, **layout)
            seconds, read = best_time(partial(distgpu.open(path).read, get_backend("gpu")), 3)
            assert (read == rows).all()
            row(name, milliseconds(seconds), f"{rows.nbytes / seconds / 1e9:.1f}")

        model = distgpu.KMeans(CLUSTERS, init=on_host[:CLUSTERS], max_iter=ROUNDS, tol=0)
        expected, saved = model.fit(rows).labels_.get(), Path(folder, "clusters")
        with local_cluster(1) as cluster, Client(cluster):
            seconds, _ = best_time(lambda: model.fit(paths[0]).save(saved), 5)
        assert (zarr.open_array(saved / "labels")[:] == expected).all()
        header("Work", "Time")
        row("Raw Zarr to saved labels, on a running LocalCUDACluster", milliseconds(seconds))


if __name__ == "__main__":
    main()
