import os
import pickle
import re
import struct
import subprocess
import sys
import time
import uuid

import anndata
import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import distgpu
from tests.formats import writers
from tests.formats.writers import WITH_IDS, WRITERS, upload, write

pytestmark = pytest.mark.usefixtures("small_pieces")

X = np.random.default_rng(0).standard_normal((400, 9)).astype(np.float32)
X[:4, 0] = 1e-42, 3e38, -0.0, 1 / 3
NAMES = np.array([f'döc, "{row}"\n.' if row % 7 else f"00{row}" for row in range(400)], object)
NUMBERS = 2**63 - 1 - 3 * np.arange(400)


def opened(path, **options):
    """Text has no type of its own."""
    dtype = "float32" if str(path).endswith("sv") else None
    return pickle.loads(pickle.dumps(distgpu.open(path, dtype=dtype, **options)))


@pytest.fixture
def store():
    yield f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").store.clear()


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_bits(tmp_path, store, name):
    path = write(tmp_path, name, X)
    for rows in opened(path), opened(upload(path, store)):
        assert (rows.shape, rows.dtype, rows.ids) == (X.shape, X.dtype, None)
        assert np.asarray(rows).tobytes() == X.tobytes()
        assert len(rows.pieces()) > 1 or name in ("gzip.h5", "lzf.h5")
        for own in slice(0, 1), slice(69, 211), slice(141, 142), slice(399, 400), slice(9, 9):
            assert_array_equal(rows[own].read_here(), X[own])
        assert_array_equal(rows[[399, 3, 3, 75]], X[[399, 3, 3, 75]])


def test_every_format_gives_the_same_model(tmp_path):
    rows = X[4:]
    expected = distgpu.KMeans(5, max_iter=3).fit(rows)
    for name in ["list.parquet", "wide.arrow", "rows.fvecs", "chunked.hdf5", "wide.csv"]:
        path = write(tmp_path, name, rows)
        model = distgpu.KMeans(5, max_iter=3).fit(opened(path) if "csv" in name else path)
        assert model.cluster_centers_.tobytes() == expected.cluster_centers_.tobytes()
        assert_array_equal(model.labels_, expected.labels_)


@pytest.mark.parametrize("ids", [NAMES, NUMBERS], ids=["strings", "integers"])
@pytest.mark.parametrize("name", WITH_IDS)
def test_ids_travel_with_their_rows(tmp_path, name, ids):
    rows = opened(write(tmp_path, name, X, ids), id_column="id")
    assert rows.ids.dtype == ids.dtype
    assert_array_equal(rows.ids, ids)
    kept = X[:, 1] > 0
    assert_array_equal(rows[kept][5:].ids, ids[kept][5:])
    assert_array_equal(rows[kept][5:], X[kept][5:])


@pytest.mark.parametrize(
    ("name", "writer", "dtype"),
    [
        ("x.u8bin", writers.big_ann, "u1"),
        ("x.i8bin", writers.big_ann, "i1"),
        ("x.bvecs", writers.texmex, "u1"),
        ("x.ivecs", writers.texmex, "i4"),
        ("x.npy", writers.npy, "f2"),
        ("x.parquet", writers.parquet, "f2"),
        ("x.parquet", WRITERS["wide.parquet"], "f2"),
        ("x.parquet", WRITERS["list.parquet"], "i1"),
        ("x.arrow", WRITERS["wide.arrow"], "u1"),
        ("x.arrow", writers.stream, "f8"),
        ("x.h5", writers.hdf5, ">f8"),
        ("x.h5", WRITERS["chunked.hdf5"], ">f4"),
    ],
)
def test_rows_keep_their_type_unless_told(tmp_path, name, writer, dtype):
    values = np.random.default_rng(0).integers(-128, 128, X.shape).astype(dtype)
    writer(tmp_path / name, values)
    assert_array_equal(distgpu.open(tmp_path / name), values.astype(dtype[-2:]), strict=True)
    assert_array_equal(distgpu.open(tmp_path / name, dtype="f4"), values.astype("f4"), strict=True)


@pytest.mark.parametrize("name", ["list.parquet", "stream.arrow", "c.npy", "plain.h5", "wide.csv"])
def test_nan_is_named_by_file_and_row(tmp_path, name):
    rows = X.copy()
    rows[301, 4] = np.inf
    for number, part in enumerate([rows[:250], rows[250:]]):
        WRITERS[name](tmp_path / f"{number}-{name}", part)
    with pytest.raises(ValueError, match=re.escape(f"row 301 ({tmp_path}/1-{name}, row 51)")):
        distgpu.KMeans(2).fit(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("row", [0, 250])
@pytest.mark.parametrize(
    ("value", "fault"),
    [(None, "a null"), ([1, None, 3], "a null"), ([1, 2], "2 values"), ([], "0 values")],
)
def test_a_null_or_ragged_row_is_named_and_can_be_left_out(tmp_path, suffix, row, value, fault):
    lists = X[:, :3].tolist()
    lists[row], path = value, tmp_path / f"x.{suffix}"
    table = pa.table({"v": pa.array(lists, pa.list_(pa.float32()))})
    pq.write_table(table, path, 70) if suffix == "parquet" else pa.feather.write_feather(
        table, path
    )
    with pytest.raises(ValueError, match=f"Row {row} of {path} has {fault}"):
        np.asarray(distgpu.open(path))
    others = np.arange(400) != row
    assert_array_equal(distgpu.open(path)[others], X[others, :3])


def test_null_dimensions_and_ids_are_named(tmp_path):
    columns = {"x0": [1.0, 2, 3], "x1": [1.0, 2, None], "id": ["a", None, "c"]}
    pq.write_table(pa.table(columns), tmp_path / "x.parquet")
    with pytest.warns(UserWarning, match=r"1 id\(s\) are null, the first in .*x.parquet"):
        rows = distgpu.open(tmp_path / "x.parquet", id_column="id")
    with pytest.raises(ValueError, match=r"Row 2 of .*x.parquet has a null .* 'x1'"):
        np.asarray(rows)
    with pytest.raises(ValueError, match=r"Row 1 of .*x.parquet has a null .* 'id'"):
        np.asarray(rows.ids)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("c.npy", "row 397"),
        ("fortran.npy", "row 375"),
        ("rows.fbin", "row 397"),
        ("rows.fvecs", "row 397"),
        ("stream.arrow", "row 350"),
        ("list.parquet", ""),
        ("fixed.feather", ""),
        ("plain.h5", ""),
    ],
)
def test_a_truncated_file_is_named(tmp_path, store, name, place):
    path = write(tmp_path, name, X)
    rows = distgpu.open(path)
    path.write_bytes(path.read_bytes()[:-100])
    for own in path, upload(path, store):
        with pytest.raises(ValueError, match=f"{name} is corrupt or truncated.*{place}"):
            distgpu.open(own)
    with pytest.raises(ValueError, match=f"{name} has changed"):
        np.asarray(rows)


@pytest.mark.parametrize("name", ["list.parquet", "list.arrow", "lzf.h5", "wide.csv", "c.npy"])
def test_a_file_that_is_written_again_at_the_same_size_is_named(tmp_path, store, name):
    path = write(tmp_path, name, X)
    os.utime(path, (0, 0))
    opened = [distgpu.open(own) for own in (path, upload(path, store))]
    path.write_bytes(path.read_bytes())
    for rows, own in zip(opened, (path, upload(path, store)), strict=True):
        with pytest.raises(ValueError, match=f"{name} has changed"):
            np.asarray(rows)
        assert_array_equal(distgpu.open(own, dtype="float32"), X)


@pytest.mark.parametrize("layout", ["earliest", "latest"])
@pytest.mark.parametrize(("dtype", "block"), [("<f4", None), (">f4", None), ("<f4", 512)])
def test_hdf5_chunks_are_found_wherever_they_lie(tmp_path, store, layout, dtype, block):
    with h5py.File(path := tmp_path / "x.h5", "w", libver=layout, userblock_size=block) as file:
        array = file.create_dataset("x", X.shape, dtype, chunks=(70, 9), maxshape=(None, 9))
        for start in range(350, -1, -70):
            array[start : start + 70] = X[start : start + 70]
            file.flush()
    for own in path, upload(path, store):
        assert_array_equal(opened(own)[33:], X[33:])


def test_a_workers_own_earlier_copy_of_a_file_is_read(tmp_path, monkeypatch):
    path, later = write(tmp_path, "c.npy", X), time.time() + 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        rows = distgpu.open(path)
    os.utime(path, (0, 0))
    assert_array_equal(rows, X)


@pytest.mark.parametrize("name", ["list.parquet", "fixed.feather", "chunked.hdf5"])
def test_damage_inside_a_file_is_named_at_once(tmp_path, name):
    path = write(tmp_path, name, X)
    contents = bytearray(path.read_bytes())
    contents[6000:12000] = b"\x7f" * 6000
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"{name} is corrupt"):
        np.asarray(distgpu.open(path))


@pytest.mark.parametrize("width", [8, 19])
def test_a_ragged_texmex_row_is_named(tmp_path, width):
    writers.texmex(tmp_path / "x.fvecs", [*X[:300], np.ones(width, "f4"), *X[300:]])
    with pytest.raises(ValueError, match=f"Row 300 of .*x.fvecs has {width} values"):
        np.asarray(distgpu.open(tmp_path / "x.fvecs"))


def test_files_that_hold_no_rows_of_numbers(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.save(tmp_path / "objects.npy", np.array([Trap()]))
    (tmp_path / "rows.pkl").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "cube.npy", np.ones((2, 2, 2)))
    np.savez(tmp_path / "rows.npz", X)
    writers.big_ann(tmp_path / "floats.u8bin", X)
    (tmp_path / "huge.fbin").write_bytes(struct.pack("<II", 2**32 - 1, 2**32 - 1))
    for name, cause in {
        "objects.npy": "holds pickles",
        "rows.pkl": "no format that distgpu reads",
        "cube.npy": "has shape",
        "rows.npz": "Unpack it",
        "floats.u8bin": "bytes too many",
        "huge.fbin": "truncated",
    }.items():
        with pytest.raises(ValueError, match=f"{name}.* {cause}"):
            distgpu.open(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"a": [[1.0, 2]], "n": [5], "tags": [["x"]]}, {}, [[1, 2]]),
        ({"a": [[1.0]], "b": [[2.0]]}, {}, "several columns of vectors: 'a', 'b'"),
        ({"a": [[1.0]], "a.b": [[2.0, 3]]}, {"column": "a.b"}, [[2, 3]]),
        ({"a": [[1.0]]}, {"column": "b"}, "no column 'b'. It has 'a'"),
        ({"a": [[1.0]], "b": [[2.0]]}, {"column": "B"}, [[2]]),
        ({"lat": [1.0], "lon": [2.0], "city": ["x"], "seen": [True]}, {}, [[1, 2]]),
        ({"lat": [1.0], "lon": [2.0], "year": [3]}, {}, "'year' may not belong"),
        ({"lat": [1.0], "lon": [2.0], "year": [3]}, {"column": "*"}, [[1, 2, 3]]),
        ({"label": [1], "p1": [2], "p2": [3]}, {}, "'label' may not belong with 'p1', 'p2'"),
        ({"label": [1], "p1": [2], "p2": [3]}, {"id_column": "label"}, [[2, 3]]),
        ({"label": [1], "p1": [2], "p2": [3]}, {"column": "p*"}, [[2, 3]]),
        ({"label": [1], "p1": [2], "p2": [3]}, {"column": ["p2", "label"]}, [[3, 1]]),
        ({"userId": [1], "age": [2], "height": [3]}, {}, "'userId' may not belong"),
        ({"x0": [1.0], "x1": ["2"], "x2": [3.0]}, {}, "Column 'x1' .* holds string"),
        ({"weight": [2.0], "name": ["x"]}, {}, [2]),
        ({"name": ["x"]}, {}, "no column of numbers. It has 'name: string'"),
        ({"a": [[1.0]], "id": [1.5]}, {"id_column": "id"}, "ids must be integers or strings"),
    ],
)
def test_a_column_is_taken_only_if_there_is_no_doubt(tmp_path, columns, options, expected):
    pq.write_table(pa.table(columns), path := tmp_path / "x.parquet")
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            distgpu.open(path, **options)
    else:
        assert np.asarray(distgpu.open(path, **options)).tolist() == expected


def test_a_frames_index_and_a_tensor_column(tmp_path):
    pd.DataFrame(X, index=NUMBERS[::-1] // 5).rename(columns=str).to_parquet(tmp_path / "x.parquet")
    assert_array_equal(distgpu.open(tmp_path / "x.parquet"), X)
    tensors = pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(X)})
    pq.write_table(tensors, tmp_path / "t.parquet")
    assert_array_equal(distgpu.open(tmp_path / "t.parquet"), X)


def test_ann_benchmarks_files_list_their_arrays(tmp_path):
    with h5py.File(path := tmp_path / "sift.hdf5", "w") as file:
        file["train"], file["test"] = X, X[:5]
        file.create_dataset("half", X.shape, "f4", chunks=(50, 9))[:120] = X[:120]
    with pytest.raises(ValueError, match="from: 'half', 'test', 'train'"):
        distgpu.open(path)
    with pytest.raises(ValueError, match=r"no array 'base'. It has: 'half'"):
        distgpu.open(path, "base")
    assert_array_equal(distgpu.open(path, "test"), X[:5])
    with pytest.raises(ValueError, match=r"Row 150 of half .* never written"):
        distgpu.open(path, "half")
    assert not np.asarray(distgpu.open(path, "half", missing_chunks="fill")[120:]).any()


def test_a_link_to_another_hdf5_file_is_followed(tmp_path):
    with h5py.File(path := tmp_path / "link.h5", "w") as file:
        file["rows"] = h5py.ExternalLink(str(write(tmp_path, "plain.h5", X)), "data/vector")
        file["padding"] = np.ones(9000)
    assert_array_equal(distgpu.open(path, "rows"), X)


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_anndata_gives_its_row_names_as_ids(tmp_path, name):
    obs = pd.DataFrame({"number": NUMBERS}, index=NAMES)
    cells = anndata.AnnData(scipy.sparse.csr_matrix(X), obs, obsm={"X_pca": X[:, :4]})
    (cells.write_h5ad if name.endswith("h5ad") else cells.write_zarr)(path := tmp_path / name)
    rows = distgpu.open(path, column="obsm/X_pca")
    assert_array_equal(rows, X[:, :4])
    assert_array_equal(rows.ids, NAMES)
    assert_array_equal(distgpu.open(path, "obsm/X_pca", "number").ids, NUMBERS)
    with pytest.raises(ValueError, match="from: 'X', 'obsm/X_pca'"):
        distgpu.open(path)
    with pytest.raises(ValueError, match=r"X in .* is sparse"):
        distgpu.open(path, "X")


def test_xarrays_groups(tmp_path):
    group = zarr.create_group(tmp_path)
    group.create_array("embedding", data=X, dimension_names=["doc", "dim"])
    group.create_array("doc", shape=(400,), dtype=str, chunks=(100,), dimension_names=["doc"])
    group["doc"][:300] = NAMES[:300]
    rows = distgpu.open(tmp_path, id_column="doc")
    assert_array_equal(rows, X)
    assert_array_equal(rows[:300].ids, NAMES[:300])
    with pytest.raises(ValueError, match=r"doc/c/3 .* is missing"):
        np.asarray(rows.ids)
    group["embedding"].attrs["scale_factor"] = 0.01
    with pytest.raises(ValueError, match="packed with a scale_factor"):
        distgpu.open(tmp_path)


def test_hdf5_without_h5py_names_the_extra(tmp_path):
    code = "import sys, distgpu; sys.modules['h5py'] = None; distgpu.open(sys.argv[1])"
    command = [sys.executable, "-c", code, write(tmp_path, "plain.h5", X)]
    assert "distgpu[hdf5]" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    "options", [{"column": 3}, {"column": []}, {"id_column": ["a"]}, {"dtype": "int8"}]
)
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        distgpu.open(write(tmp_path, "c.npy", X), **options)
