import itertools
import json
import pickle
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

from distgpu.formats.location import Location
from distgpu.formats.zarr_source import open_array
from tests.formats.helpers import delete, files, open_zarr, overwrite, read, rows

pytestmark = pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")

DIRECT = {
    "raw": {"compressors": None},
    "zstd": {},
    "gzip": {"compressors": GzipCodec()},
    "blosc": {"compressors": BloscCodec()},
    "checksum": {"compressors": Crc32cCodec()},
    "zstd-checksum": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "sharded-raw": {"shards": (16, 6), "compressors": None},
    "sharded-zstd": {"shards": (16, 6)},
    "index-first": {"shards": {"shape": (16, 6), "index_location": "start"}},
    "v2-raw": {"zarr_format": 2, "compressors": None},
    "v2-blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2-lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2-zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
}
INDIRECT = {
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "nested-shards": {"shards": (16, 6), "serializer": ShardingCodec(chunk_shape=(4, 6))},
    "v2-fortran": {"zarr_format": 2, "order": "F"},
    "v2-filter": {"zarr_format": 2, "filters": numcodecs.Shuffle(4)},
    "v2-lzma": {"zarr_format": 2, "compressors": numcodecs.LZMA(preset=0)},
}
LAYOUTS = DIRECT | INDIRECT
X = rows((37, 6))


def store(path, layout, data=X):
    """Write an array, and return the key of the file that holds row 16."""
    array = zarr.create_array(path, data=data, chunks=(8, 6), **LAYOUTS[layout])
    return array.metadata.encode_chunk_key((1 if array.shards else 2, 0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reads_what_zarr_wrote(folder, layout):
    key = store(folder, layout)
    source = pickle.loads(pickle.dumps(open_zarr(folder)))
    assert (source.shape, source.dtype) == (X.shape, X.dtype)
    for start, stop in [(0, 37), (3, 35), (17, 18), (9, 9)]:
        assert_array_equal(read(source, start, stop), X[start:stop])
    assert source.locate(16) == f"{folder}/{key}"


@pytest.mark.parametrize("layout", DIRECT)
def test_common_local_layouts_bypass_zarr_python(tmp_path, monkeypatch, layout):
    store(tmp_path, layout)
    source = open_zarr(tmp_path)
    monkeypatch.delattr(zarr.Array, "__getitem__")
    assert_array_equal(read(source), X)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_chunking_type_and_range(data):
    shape = data.draw(st.tuples(st.integers(0, 30)) | st.tuples(*[st.integers(1, 12)] * 2))
    chunks = tuple(data.draw(st.integers(size // 4 + 1, size + 2)) for size in shape)
    dtype = data.draw(st.sampled_from(["<f2", "<f4", ">f4", "<f8", "i1", "u1", ">i8", "?"]))
    shards = tuple(size * data.draw(st.integers(1, 3)) for size in chunks)
    layout = data.draw(st.sampled_from([{}, {"shards": shards}, {"zarr_format": 2}]))
    compressors = data.draw(st.sampled_from([None, "auto"]))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, shape[0])] * 2)))
    values = rows(shape, dtype)
    with tempfile.TemporaryDirectory() as path:
        array = zarr.create_array(
            data.draw(st.sampled_from([path, {}])),
            data=values,
            chunks=chunks,
            compressors=compressors,
            **layout,
        )
        source = open_zarr(array)
        assert source.dtype.isnative
        assert_array_equal(read(source, start, stop), values[start:stop])


@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("chunk_rows", [100, 5000, 300_000])
def test_pieces_cover_the_range_and_split_only_raw_chunks(tmp_path, compressors, chunk_rows):
    zarr.create_array(
        tmp_path, shape=(10**6, 128), chunks=(chunk_rows, 128), dtype="f4", compressors=compressors
    )
    source = open_zarr(tmp_path)
    pieces = source.pieces(7, 999_000)
    assert (pieces[0][0], pieces[-1][1]) == (7, 999_000)
    assert all(a[1] == b[0] for a, b in itertools.pairwise(pieces))
    assert source.pieces(5, 5) == []
    largest = max(8 << 20, chunk_rows * 512 if compressors else 0)
    assert all(largest / 2 < (stop - start) * 512 <= largest for start, stop in pieces[1:-1])
    if compressors:
        assert all(start % chunk_rows == 0 for start, _ in pieces[1:])


@pytest.mark.parametrize("compressors", [None, "auto"])
def test_threads_share_a_source(tmp_path, compressors):
    values = rows((20_000, 64))
    zarr.create_array(
        tmp_path, data=values, chunks=(2000, 40), shards=(8000, 80), compressors=compressors
    )
    source = open_zarr(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda start: read(source, start, start + 500), range(0, 20_000, 500))
    assert_array_equal(np.concatenate(list(parts)), values)


@pytest.mark.parametrize("layout", ["raw", "zstd", "sharded-zstd", "v2-blosc", "transposed"])
def test_a_deleted_file_is_an_error_or_fill_values(folder, layout):
    key = store(folder, layout)
    delete(f"{folder}/{key}")
    source = open_zarr(folder)
    assert_array_equal(read(source, 0, 16), X[:16])
    option = re.escape('distgpu.open(path, missing_chunks="fill")')
    with pytest.raises(ValueError, match=f"{key} .*missing.*only the fill value.*{option}"):
        read(source)
    filled = read(open_zarr(folder, missing_chunks="fill"))
    assert_array_equal(filled, zarr.open_array(folder)[:])


@pytest.mark.parametrize("fill_value", [0, 7, np.nan])
@pytest.mark.parametrize("layout", ["zstd", "sharded-raw", "nested-shards", "v2-fortran"])
@pytest.mark.parametrize("is_written", [True, False])
def test_a_chunk_of_fill_values_is_missing_only_if_omitted(folder, layout, fill_value, is_written):
    values = X.copy()
    values[8 : 12 if layout == "nested-shards" else 16] = fill_value
    array = zarr.create_array(
        folder,
        shape=X.shape,
        dtype=X.dtype,
        chunks=(8, 6),
        fill_value=fill_value,
        config={"write_empty_chunks": is_written},
        **LAYOUTS[layout],
    )
    array[:] = values
    if not is_written:
        with pytest.raises(ValueError, match=r"rows 8 to 15\) is missing"):
            read(open_zarr(folder))
    source = open_zarr(folder, missing_chunks="error" if is_written else "fill")
    assert_array_equal(read(source), values)


@pytest.mark.parametrize("layout", DIRECT)
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_truncated_file_is_named(tmp_path, layout, kept):
    key = store(tmp_path, layout)
    contents = (tmp_path / key).read_bytes()
    (tmp_path / key).write_bytes(contents[: int(len(contents) * kept)])
    with pytest.raises(ValueError, match=f"{tmp_path}/{key} .*corrupt or truncated"):
        read(open_zarr(tmp_path, missing_chunks="fill"))


@pytest.mark.parametrize("layout", ["raw", "zstd", "gzip", "sharded-zstd", "v2-zlib", "v2-lzma"])
def test_a_corrupt_file_is_named(folder, layout):
    key = store(folder, layout)
    overwrite(f"{folder}/{key}", b"not a chunk" * 9)
    with pytest.raises(ValueError, match=f"{key} .*corrupt or truncated"):
        read(open_zarr(folder))


@pytest.mark.parametrize("layout", ["checksum", "zstd-checksum"])
def test_checksums_are_checked(tmp_path, layout):
    key = store(tmp_path, layout)
    contents = bytearray((tmp_path / key).read_bytes())
    contents[50] ^= 1
    (tmp_path / key).write_bytes(contents)
    with pytest.raises(ValueError, match="corrupt"):
        read(open_zarr(tmp_path))


@pytest.mark.parametrize("layout", ["raw", "zstd", "gzip", "blosc", "v2-lz4"])
@pytest.mark.parametrize("other_type", ["f2", "f8"])
def test_a_sound_chunk_of_another_size_is_refused(tmp_path, layout, other_type):
    key = store(tmp_path / "a", layout)
    store(tmp_path / "b", layout, X.astype(other_type))
    (tmp_path / "b" / key).replace(tmp_path / "a" / key)
    with pytest.raises(ValueError, match="bytes instead of 192"):
        read(open_zarr(tmp_path / "a"))


def test_zstd_chunks_of_several_frames(tmp_path):
    key = store(tmp_path, "zstd")
    frames = [numcodecs.Zstd().encode(half) for half in (X[16:20], X[20:24])]
    (tmp_path / key).write_bytes(b"".join(frames))
    assert_array_equal(read(open_zarr(tmp_path)), X)


def test_local_paths_work_from_another_folder(tmp_path, monkeypatch):
    store(tmp_path / "x [1].zarr", "zstd")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    paths = ["x [1].zarr", "~/x [1].zarr", f"file://{tmp_path}/x [1].zarr"]
    sources = [open_zarr(path) for path in [*paths, zarr.open_array("x [1].zarr")]]
    monkeypatch.chdir("/")
    for source in sources:
        assert_array_equal(read(source), X)


def test_groups_list_their_arrays(folder):
    group = zarr.create_group(folder)
    labels = group.create_array("clusters/labels", data=np.arange(1, 9))
    group.create_array("vectors", data=X)
    for source in [f"{folder}/clusters/labels", labels]:
        assert_array_equal(read(open_zarr(source)), np.arange(1, 9))
    with pytest.raises(ValueError, match=r"group.*clusters/labels, vectors"):
        open_array(Location.of(folder))


def test_paths_that_hold_no_array(folder):
    with pytest.raises(FileNotFoundError, match="absent"):
        open_zarr(f"{folder}/absent")
    overwrite(f"{folder}/notes/a.txt", b"text")
    for path in ["notes", "notes/a.txt"]:
        with pytest.raises(ValueError, match="not a Zarr array"):
            open_array(Location.of(folder) / path)
    for metadata in [b"{", b"[]", b'{"zarr_format": 3, "node_type": "array"}']:
        overwrite(f"{folder}/broken/zarr.json", metadata)
        with pytest.raises(ValueError, match="broken is damaged"):
            open_zarr(f"{folder}/broken")
    assert set(files(folder)) == {"notes/a.txt", "broken/zarr.json"}


@pytest.mark.parametrize(
    "array",
    [
        {"shape": (), "dtype": "f4"},
        {"shape": (2, 2, 2), "dtype": "f4"},
        {"shape": (2,), "dtype": str},
        {"shape": (2,), "dtype": "c8"},
    ],
)
def test_arrays_that_are_not_rows_of_numbers(tmp_path, array):
    zarr.create_array(tmp_path, **array)
    with pytest.raises(ValueError, match=str(tmp_path)):
        open_zarr(tmp_path)


@pytest.mark.filterwarnings("ignore:The Pickle codec")
def test_pickled_chunks_are_refused(tmp_path):
    zarr.create_array(tmp_path, shape=(2,), dtype="f4", zarr_format=2)
    metadata = json.loads((tmp_path / ".zarray").read_text()) | {"compressor": {"id": "pickle"}}
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="pickle"):
        open_zarr(tmp_path)


def test_bad_arguments(tmp_path):
    store(tmp_path, "raw")
    with pytest.raises(ValueError, match="missing_chunks"):
        open_zarr(tmp_path, missing_chunks="skip")
    with pytest.raises(ValueError, match="outside"):
        read(open_zarr(tmp_path), 30, 40)
    for out in [np.empty((5, 6), "f8"), np.empty((4, 6), "f4"), np.empty((5, 6), "f4", order="F")]:
        with pytest.raises(ValueError, match="C-contiguous float32"):
            open_zarr(tmp_path).read(0, 5, out)


def test_the_protocol_does_not_import_zarr():
    code = "import sys, distgpu.formats.source; assert 'zarr' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
