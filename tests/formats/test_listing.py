import ast
import io
import pickle
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal

import distgpu
from tests.formats import writers
from tests.formats.helpers import overwrite, rows
from tests.formats.writers import WRITERS, upload, write

X = rows((90, 3))


def put(url, values):
    np.save(buffer := io.BytesIO(), values)
    overwrite(url, buffer.getvalue())


def put_parts(folder):
    """part_1.npy to part_10.npy, of which the fourth has no rows."""
    parts = [*np.split(X[:30], 3), np.array([]), *np.split(X[30:], 6)]
    for number, part in enumerate(parts, 1):
        put(f"{folder}/part_{number}.npy", part)


def test_files_come_in_the_order_of_their_numbers(folder):
    put_parts(folder)
    for name in ["_SUCCESS", ".part_1.npy.crc", "README.md", "_temporary/0/part_1.npy", "~$a.csv"]:
        overwrite(f"{folder}/{name}", b"no rows")
    for path in [folder, f"{folder}/", f"{folder}/*", f"{folder}/part_*.npy", f"{folder}/**/*.npy"]:
        assert_array_equal(distgpu.open(path), X)
    assert_array_equal(distgpu.open(f"{folder}/part_[23].npy"), X[10:30])
    assert_array_equal(distgpu.open(f"{folder}/part_?.npy"), X[:80])
    assert distgpu.open(folder).locate(85).endswith("/part_10.npy, row 5")


def test_a_list_keeps_its_order_and_may_mix_formats(tmp_path):
    paths = [write(tmp_path, "rows.fvecs", X[:20]), write(tmp_path, "list.parquet", X[20:])]
    assert_array_equal(distgpu.open(paths), X)
    assert_array_equal(distgpu.nearest(paths, X)[1], np.arange(90))
    with pytest.raises(ValueError, match=r"several formats, such as list.parquet and rows.fvecs"):
        distgpu.open(tmp_path)


@pytest.mark.parametrize("name", ["list.parquet", "stream.arrow", "wide.csv", "three.zarr"])
def test_partitioned_folders(tmp_path, folder, name):
    names = np.array([f"doc{row}" for row in range(90)], object)
    for day, own in {9: slice(40), 10: slice(0), 11: slice(40, 90)}.items():
        (tmp_path / f"table/day={day}").mkdir(parents=True)
        write(tmp_path / f"table/day={day}", name, X[own], names[own])
    url = upload(tmp_path / "table", f"{folder}/copy")
    for path in url, f"{url}/day=*", f"{url}/*/{name}":
        found = distgpu.open(path, id_column="id", dtype="float32")
        assert_array_equal(found, X)
        assert_array_equal(found.ids, names)


def test_links_odd_names_and_no_suffix(tmp_path):
    (folder := tmp_path / "x [1]").mkdir()
    writers.big_ann(tmp_path / "blob", X)
    (folder / "a.fbin").symlink_to(tmp_path / "blob")
    for path in folder, folder / "a.fbin", folder / "*.fbin":
        assert_array_equal(distgpu.open(path), X)
    (tmp_path / "hive").mkdir()
    writers.parquet(tmp_path / "hive/000000_0", X)
    assert_array_equal(distgpu.open(tmp_path / "hive"), X)


@pytest.mark.parametrize(("link", "target"), [("latest", "day"), ("latest.fbin", "day/a.fbin")])
def test_a_link_to_a_listed_file_does_not_double_its_rows(tmp_path, link, target):
    (tmp_path / "day").mkdir()
    writers.big_ann(tmp_path / "day/a.fbin", X)
    (tmp_path / link).symlink_to(target)
    assert_array_equal(distgpu.open(tmp_path / link), X)
    with pytest.raises(ValueError, match=r"latest.* is .*day/a\.fbin again"):
        distgpu.open(tmp_path)


def test_what_cannot_be_joined_is_named(folder):
    for path in ["absent", "absent.npy", "*.npy"]:
        with pytest.raises(FileNotFoundError, match="Check the path"):
            distgpu.open(f"{folder}/{path}")
    put(f"{folder}/a.npy", X)
    put(f"{folder}/b.npy", X[:, :2])
    with pytest.raises(ValueError, match=r"a.npy.*b.npy.* different widths"):
        distgpu.open(folder)
    put(f"{folder}/b.npy", X.astype(float))
    with pytest.raises(ValueError, match=r"a.npy.*b.npy.* different types"):
        distgpu.open(folder)
    assert_array_equal(distgpu.open(folder, dtype=np.float32), np.tile(X, (2, 1)), strict=True)
    overwrite(f"{folder}/c.npy.gz", b"packed")
    with pytest.raises(ValueError, match=r"c\.npy\.gz"):
        distgpu.open(folder)
    overwrite(f"{folder}/metadata/v1.metadata.json", b"{}")
    with pytest.raises(ValueError, match="Iceberg table"):
        distgpu.open(folder)
    overwrite(f"{folder}/_delta_log/0.json", b"{}")
    with pytest.raises(ValueError, match="Delta table"):
        distgpu.open(f"{folder}/*.npy")


def test_parquet_named_after_its_codec_is_not_passed_over(tmp_path):
    for name in "1.parquet", "2.parquet.gzip":
        writers.parquet(tmp_path / name, X)
    assert len(distgpu.open(tmp_path)) == 2 * len(X)


def test_columns_and_ids_must_agree_across_files(tmp_path):
    (tmp_path / "1.csv").write_text("id,a,b\n7,1.5,2.5\n")
    (tmp_path / "2.csv").write_text("id,b,a\n007,4.5,3.5\n")
    with pytest.raises(ValueError, match="different columns, or another order"):
        distgpu.open(tmp_path, id_column="id")
    found = distgpu.open(tmp_path, ["a", "b"], "id")
    assert np.asarray(found).tolist() == [[1.5, 2.5], [3.5, 4.5]]
    assert np.asarray(found.ids).tolist() == ["7", "007"]


def test_a_slice_carries_only_its_own_files(tmp_path):
    for number in range(200):
        np.save(tmp_path / f"{number}.npy", X)
    for whole in distgpu.open(tmp_path), distgpu.open(sorted(tmp_path.iterdir())):
        for own in whole, whole[np.arange(len(whole)) % 3 > 0]:
            assert len(pickle.dumps(own[1000:1100])) < 3000


class Counting(MemoryFileSystem):
    """The first reads end only if four are made at once."""

    protocol = "counting"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("counting://"))

    def cat_file(self, path, start=None, end=None):
        if path not in self.fetched:
            self.fetched[path] = 0
            self.together.wait(20)
        self.fetched[path] += len(contents := super().cat_file(path, start, end))
        return contents


@pytest.mark.parametrize(
    "name", ["list.parquet", "list.arrow", "stream.arrow", "c.npy", "plain.h5"]
)
def test_opening_is_parallel_and_leaves_the_rows(tmp_path, name):
    fsspec.register_implementation("counting", Counting, clobber=True)
    Counting.fetched, Counting.together = {}, threading.Barrier(4)
    group = {} if name[-3:] in ("npy", ".h5") else {"group": 2000}
    WRITERS[name](tmp_path / name, rows((4000, 128)), **group)
    for number in range(4):
        overwrite(f"memory://many/{number}-{name}", (tmp_path / name).read_bytes())
    try:
        assert distgpu.open("counting://many").shape == (16_000, 128)
    finally:
        MemoryFileSystem.store.clear()
    assert max(Counting.fetched.values()) < 100_000


def test_files_on_s3(tmp_path, bucket):
    put_parts(f"{bucket}/parts")
    for path in f"{bucket}/parts", f"{bucket}/parts/*.npy":
        assert_array_equal(distgpu.open(path), X)
    for name in ["wide.parquet", "list.parquet", "fixed.feather", "chunked.hdf5", "rows.fvecs"]:
        found = distgpu.open(
            upload(write(tmp_path, name, X), bucket), storage_options={"anon": False}
        )
        assert_array_equal(found[7:], X[7:])


def test_npy_headers_are_parsed_one_at_a_time(tmp_path, monkeypatch):
    def parse(header):
        inside.append(header)
        time.sleep(0.001)  # as when the garbage collector lets another thread run
        assert len(inside) == 1
        return original(inside.pop())

    for part in range(16):
        np.save(tmp_path / f"{part}.npy", np.ones((2, 3)))
    inside, original = [], ast.literal_eval
    monkeypatch.setattr(ast, "literal_eval", parse)
    assert distgpu.open(tmp_path).shape == (32, 3)
