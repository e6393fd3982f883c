"""Each reader's stated overhead against what Python and Arrow allocate for it."""

import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import dask.config
import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import distgpu
from tests.faults.fleet import follow_parent
from tests.formats.writers import WRITERS, upload

UNCOUNTED = 64 << 10
X = np.random.default_rng(0).standard_normal((6000, 64)).astype(np.float32)
POOLS = [pa.default_memory_pool()]
"""Arrow may still hold buffers of a pool, which must outlive them."""


@pytest.fixture(scope="module")
def traced_process():
    """Its tracing never stops: that can crash CPython while a thread of Arrow's awaits the GIL."""
    with ProcessPoolExecutor(1, get_context("spawn"), start_tracing) as process:
        yield process


def start_tracing():
    """Once this module is imported, which is slow under a trace."""
    follow_parent()
    tracemalloc.start()


def peak_of(rows):
    piece = rows.pieces()[0]
    out = np.empty((len(piece), *rows.shape[1:]), rows.dtype)
    rows._read(piece.start, piece.stop, out)  # It may import something.
    POOLS.append(pool := pa.proxy_memory_pool(POOLS[0]))
    pa.set_memory_pool(pool)
    tracemalloc.clear_traces()
    rows._read(piece.start, piece.stop, out)
    return tracemalloc.get_traced_memory()[1] + pool.max_memory()


def peaks_and_overheads(path, folder):
    path = upload(path, folder) if "://" in folder else path
    whole = distgpu.open(path)
    forms = whole, whole[::2], whole[::-1], distgpu.open(path, dtype="float16")
    return [(peak_of(rows), rows.reading().overhead) for rows in forms]


@pytest.mark.parametrize(
    "name",
    [
        *("list.parquet", "wide.parquet", "fixed.feather", "wide.arrow", "stream.arrow"),
        *("gzip.h5", "wide.csv", "c.npy", "fortran.npy", "rows.fvecs"),
    ],
)
def test_overhead_bounds_the_peak(traced_process, tmp_path, folder, name):
    options = {"group": 4000} if name.endswith(("parquet", "feather", "arrow")) else {}
    WRITERS[name](path := tmp_path / name, X[:1000] if "csv" in name else X, **options)
    for peak, overhead in traced_process.submit(peaks_and_overheads, path, folder).result():
        assert peak <= overhead + UNCOUNTED


def test_parquet_is_streamed_under_a_limit(tmp_path):
    rows = np.tile(X, (32, 1))
    WRITERS["list.parquet"](tmp_path / "x.parquet", rows, group=5000, use_dictionary=False)
    model = distgpu.KMeans(4, init=X[:4], max_iter=2)
    expected = model.fit(rows).labels_
    with dask.config.set({"distgpu.memory-limit": "40MB"}):
        assert_array_equal(model.fit(tmp_path / "x.parquet").labels_, expected)


def test_a_row_group_that_cannot_fit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.memory.LONG_PIECE_BYTES", X.nbytes // 2)
    WRITERS["list.parquet"](tmp_path / "x.parquet", X, group=None)
    with (
        dask.config.set({"distgpu.memory-limit": "1MB", "distgpu.backend": "cpu"}),
        pytest.raises(ValueError, match=r"read 6,000 at a time.*distgpu convert"),
    ):
        distgpu.KMeans(4).fit(tmp_path)
