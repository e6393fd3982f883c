import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import ShardingCodec

from distgpu.formats.saved import read_result, write_result
from tests.formats.helpers import open_zarr
from tests.formats.test_zarr_source import DIRECT, LAYOUTS

pytestmark = pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")

UNCOUNTED = 64 << 10
# Random bits, which no codec shrinks.
NOISE = np.random.default_rng(0).integers(1, 2**32, (8192, 48), np.uint32)


@pytest.fixture(autouse=True)
def small_pieces_and_no_allowances(monkeypatch):
    """The allowances are for memory that tracemalloc cannot see, and would hide a wrong bound."""
    monkeypatch.setattr("distgpu.formats.zarr_rows.PIECE_BYTES", NOISE.nbytes // 2)
    monkeypatch.setattr("distgpu.formats.zarr_rows._CODEC_BYTES", 0)
    monkeypatch.setattr("distgpu.formats.zarr_codecs._WORKSPACE_BYTES", 0)


def is_within_overhead(source, most_kept=np.inf):
    """It may try again, since a first read imports, and every thread is traced."""
    bounds = source.overhead + UNCOUNTED, most_kept
    return any(np.less_equal(measure(source), bounds).all() for _ in range(3))


def measure(source):
    """The peak while reading the first piece and parts of it, and what is kept afterwards."""
    _, stop = source.pieces(0, source.shape[0])[0]
    out = np.empty((stop, *source.shape[1:]), source.dtype)
    tracemalloc.start()
    try:
        for low, high in [(0, stop), (1, stop - 1)]:
            source.read(low, high, out[low:high])
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak, kept


@pytest.mark.parametrize("chunks", [(4096, 48), (1024, 20)], ids=["whole-rows", "split-rows"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_overhead_bounds_the_peak(folder, layout, chunks):
    options = dict(LAYOUTS[layout])
    shards = (2 * chunks[0], chunks[1])
    if layout == "index-first":
        options["shards"] = {**options["shards"], "shape": shards}
    elif "shards" in options:
        options["shards"] = shards
    if layout == "nested-shards":
        options["serializer"] = ShardingCodec(chunk_shape=(512, chunks[1]))
    zarr.create_array(folder, data=NOISE, chunks=chunks, **options)
    source = open_zarr(folder)
    if layout in DIRECT and "://" not in folder:
        assert is_within_overhead(source, most_kept=UNCOUNTED)
        assert source.overhead <= 2 * measure(source)[0]
    else:
        assert is_within_overhead(source)


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None},
        {"compressors": None, "shards": (512, 48)},
        {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    ],
)
def test_overhead_covers_tiny_chunks(folder, options):
    zarr.create_array(folder, data=NOISE[:200], chunks=(1, 48), **options)
    source = open_zarr(folder)
    assert is_within_overhead(source)


def test_overhead_covers_the_search_for_missing_chunks(folder):
    values = np.full(NOISE.shape, np.nan, "f2")
    options = {"fill_value": np.nan, "config": {"write_empty_chunks": True}, "order": "F"}
    zarr.create_array(folder, data=values, chunks=(8192, 48), zarr_format=2, **options)
    source = open_zarr(folder)
    assert is_within_overhead(source)


def test_a_saved_array_has_overhead_only_in_an_object_store(folder):
    with write_result(folder + "/result", "kmeans", {}, {}) as writer:
        writer.put("rows", NOISE)
    source = read_result(folder + "/result").source("rows")
    assert (source.overhead > 0) == ("://" in folder)
    assert is_within_overhead(source)
