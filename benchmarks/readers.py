"""Each reader against its library's own read, from the page cache to one NumPy array.

python -m benchmarks.readers [PATTERN] [--gigabytes 2] [--one-thread]
"""

import argparse
import math
import os
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import zarr

import distgpu
from benchmarks.tables import header, row

WIDTH, GROUP_ROWS = 128, 65_536
TEXT_BYTES_A_VALUE = 10.9
LEAST_TURNS, MOST_TURNS, PATIENCE_SECONDS = 3, 9, 20


class Case(NamedTuple):
    name: str
    suffix: str
    write: Callable[[Path, np.ndarray], Any]
    library: str
    read: Callable[[Path], np.ndarray]


def as_lists(rows: np.ndarray) -> pa.Table:
    lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)
    return pa.table({"vector": lists.cast(pa.list_(pa.float32()))})


def as_columns(rows: np.ndarray) -> pa.Table:
    return pa.table({f"x{index}": column for index, column in enumerate(rows.T)})


def as_array(table: pa.Table) -> np.ndarray:
    """By the quickest of pyarrow's ways, with each value copied once."""
    if table.num_columns == 1:
        parts = [chunk.flatten().to_numpy().reshape(-1, WIDTH) for chunk in table[0].chunks]
    else:
        parts = [batch.to_tensor(row_major=False).to_numpy() for batch in table.to_batches(4096)]
    return np.concatenate(parts, out=np.empty((len(table), WIDTH), np.float32))


def write_parquet(
    path: Path, rows: np.ndarray, layout: Any = as_lists, group: int | None = GROUP_ROWS
) -> None:
    pq.write_table(layout(rows), path, row_group_size=group, use_dictionary=False)


def write_feather(path: Path, rows: np.ndarray, compression: str) -> None:
    pa.feather.write_feather(as_lists(rows), path, compression)


def write_fbin(path: Path, rows: np.ndarray) -> None:
    with path.open("wb") as file:
        np.array(rows.shape, np.uint32).tofile(file)
        rows.tofile(file)


def write_fvecs(path: Path, rows: np.ndarray) -> None:
    np.insert(rows.view(np.int32), 0, WIDTH, axis=1).tofile(path)


def write_hdf5(path: Path, rows: np.ndarray, **options: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("train", data=rows, **options)


def read_parquet(path: Path) -> np.ndarray:
    return as_array(pq.read_table(path))


def read_feather(path: Path) -> np.ndarray:
    return as_array(pa.feather.read_table(path, memory_map=True))


def read_fbin(path: Path) -> np.ndarray:
    return np.fromfile(path, np.float32, offset=8).reshape(-1, WIDTH)


def read_fvecs(path: Path) -> np.ndarray:
    return np.memmap(path, np.float32, "r").reshape(-1, WIDTH + 1)[:, 1:].copy()


def read_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["train"][:]


def read_csv(path: Path) -> np.ndarray:
    types = pa.csv.ConvertOptions(column_types={f"x{i}": pa.float32() for i in range(WIDTH)})
    return as_array(pa.csv.read_csv(path, pa.csv.ReadOptions(block_size=8 << 20), None, types))


CHUNKS = (8192, WIDTH)
CASES = [
    Case(
        "Zarr, zstd",
        "zarr",
        lambda p, x: zarr.create_array(p, data=x, chunks=CHUNKS),
        "zarr-python",
        lambda p: zarr.open_array(p)[:],
    ),
    Case(".npy", "npy", np.save, "NumPy", np.load),
    Case(
        ".npy, Fortran order",
        "npy",
        lambda p, x: np.save(p, np.asfortranarray(x)),
        "NumPy",
        lambda p: np.ascontiguousarray(np.load(p)),
    ),
    Case("fbin", "fbin", write_fbin, "NumPy", read_fbin),
    Case("fvecs", "fvecs", write_fvecs, "NumPy", read_fvecs),
    Case("Parquet, lists", "parquet", write_parquet, "pyarrow", read_parquet),
    Case(
        "Parquet, lists, groups of 1,000",
        "parquet",
        partial(write_parquet, group=1000),
        "pyarrow",
        read_parquet,
    ),
    Case(
        "Parquet, lists, groups of 1M",
        "parquet",
        partial(write_parquet, group=None),
        "pyarrow",
        read_parquet,
    ),
    Case(
        "Parquet, 128 columns",
        "parquet",
        partial(write_parquet, layout=as_columns),
        "pyarrow",
        read_parquet,
    ),
    Case(
        "Arrow",
        "arrow",
        partial(write_feather, compression="uncompressed"),
        "pyarrow",
        read_feather,
    ),
    Case("Arrow, LZ4", "arrow", partial(write_feather, compression="lz4"), "pyarrow", read_feather),
    Case("HDF5", "h5", write_hdf5, "h5py", read_hdf5),
    Case("HDF5, chunks", "h5", partial(write_hdf5, chunks=CHUNKS), "h5py", read_hdf5),
    Case("HDF5, gzip", "h5", partial(write_hdf5, chunks=CHUNKS, compression=1), "h5py", read_hdf5),
    Case("CSV", "csv", lambda p, x: pa.csv.write_csv(as_columns(x), p), "pyarrow", read_csv),
]


def read_ours(one_thread: bool, path: Path) -> np.ndarray:
    """Opening is timed too."""
    rows = distgpu.open(path, dtype="float32")
    return rows.read_here() if one_thread else np.asarray(rows)


def best_times(case: Case, path: Path, rows: np.ndarray, one_thread: bool) -> np.ndarray:
    """Wall-clock and CPU seconds for us and for the library, which take turns."""
    best, began = np.full((2, 2), math.inf), time.perf_counter()
    for turn in range(MOST_TURNS):
        if turn >= LEAST_TURNS and time.perf_counter() - began > PATIENCE_SECONDS:
            break
        for side in (0, 1) if turn % 2 else (1, 0):
            start = np.array([time.perf_counter(), time.process_time()])
            found = (partial(read_ours, one_thread), case.read)[side](path)
            spent = [time.perf_counter(), time.process_time()] - start
            best[side] = np.minimum(best[side], spent)
            assert turn or np.array_equal(found, rows)
            del found
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--one-thread", action="store_true", help="on distgpu's side")
    options = parser.parse_args()
    n_rows = int(options.gigabytes * 1e9 / WIDTH / 4)
    rows = np.random.default_rng(0).standard_normal((n_rows, WIDTH), np.float32)
    header("Format", "Library", "distgpu", "Library's", "distgpu, CPU", "Library's, CPU")
    for case in CASES:
        if re.search(options.pattern, case.name):
            own = rows[: int(n_rows * 4 / TEXT_BYTES_A_VALUE)] if case.suffix == "csv" else rows
            with tempfile.TemporaryDirectory() as folder:
                case.write(path := Path(folder, f"rows.{case.suffix}"), own)
                os.sync()
                times = best_times(case, path, own, options.one_thread)
            row(case.name, case.library, *(f"{seconds:.2f} s" for seconds in times.T.ravel()))


if __name__ == "__main__":
    main()
