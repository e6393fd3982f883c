"""A matrix that is saved with `out=`, as the Zarr array at that path."""

import itertools
import json
from contextlib import suppress

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr
from botocore.auth import SigV4Auth
from dask.callbacks import Callback
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal
from scipy import sparse

import distgpu
from distgpu import pairwise_distances, pairwise_kernels
from distgpu.formats.manifest import ROOT
from distgpu.formats.saved import read_result, remove_result, write_result
from distgpu.runtime.saving import write_array
from tests.formats.helpers import assert_holds_only, files, overwrite, rows, save
from tests.peaks import measuring

X, Y = rows((50, 3)), rows((7, 3), seed=1)


@pytest.fixture
def small_chunks(monkeypatch):
    """16 rows of the distances from X to Y."""
    monkeypatch.setattr("distgpu.formats.saved.CHUNK_BYTES", 16 * len(Y) * 4)


@pytest.mark.parametrize("place", ["tmp_path", "bucket"])
def test_the_path_is_a_zarr_array(request, place, small_chunks):
    path = f"{request.getfixturevalue(place)}/matrix.zarr"
    for function, others in [(pairwise_distances, X[:20]), (pairwise_kernels, Y)]:
        returned, expected = function(X, others, out=path), function(X, others)
        assert isinstance(returned, da.Array)
        for opened in returned, zarr.open_array(path), da.from_zarr(path), distgpu.open(path):
            assert_array_equal(np.asarray(opened), expected, strict=True)
    assert zarr.open_array(path).attrs["distgpu"]["format_version"] == 1
    in_place = {name for name in files(path) if not name.startswith(".")}
    assert in_place == {"zarr.json", "c.0.0", "c.1.0", "c.2.0", "c.3.0"}
    with pytest.raises(ValueError, match=r"not a model\. Open it with distgpu\.open"):
        distgpu.load(path)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("function", [pairwise_distances, pairwise_kernels])
def test_storage_options_reach_the_store(bucket, monkeypatch, small_chunks, function, form):
    signers, path = set(), f"{bucket}/matrix.zarr"
    add_auth = SigV4Auth.add_auth

    def signing(auth, request):
        signers.add(auth.credentials.access_key)
        add_auth(auth, request)

    monkeypatch.setattr(SigV4Auth, "add_auth", signing)
    options = {"key": "dummy-option-key", "secret": "dummy-option-secret"}
    returned = function(form(X), Y, out=path, storage_options=options)
    assert_array_equal(returned, function(form(X), Y))
    assert signers == {"dummy-option-key"}
    assert not any(b"dummy-option" in content for content in files(path).values())


@pytest.mark.parametrize("function", [pairwise_distances, pairwise_kernels])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": 5}, "out must be the path or URL .* not int"),
        ({"out": np.empty((50, 7))}, "out must be .* not ndarray"),
        ({"out": b"matrix"}, "out must be .* not bytes"),
        ({"out": ""}, "out must be .* not an empty string"),
        ({"out": "memory:///matrix", "storage_options": "anon"}, "storage_options must be a dict"),
        ({"storage_options": {"anon": True}}, "storage_options are for out"),
    ],
)
def test_a_bad_output_is_named(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(X, Y, **options)


def test_a_matrix_and_a_group_replace_each_other(folder):
    path = f"{folder}/result"
    save(path, 1, ["c", "matrix"])
    matrix = pairwise_distances(X, Y, out=path)
    assert not any("/" in name for name in files(path) if not name.startswith("."))
    save(path, 2)
    assert_holds_only(folder, path, 2)
    with pytest.raises(ValueError, match="was replaced"):
        matrix.compute()
    pairwise_distances(X, Y, out=path)
    remove_result(path)
    assert files(folder) == {}


def test_a_result_that_is_an_array_holds_no_other(folder):
    with pytest.raises(ValueError, match="no other"), write_result(folder, "m", {}, {}) as writer:
        writer.put(ROOT, X)
        writer.put("more", X)


def test_what_distgpu_did_not_write_is_refused_before_any_row_is_read(folder):
    unreadable = da.from_array(X).map_blocks(lambda block: 1 / 0, meta=X[:0])
    zarr.create_array(f"{folder}/theirs", data=X)
    overwrite(f"{folder}/file", b"theirs")
    overwrite(f"{folder}/chunk/c.0.0", b"theirs")
    save(f"{folder}/group", 1)
    overwrite(f"{folder}/group/c.0.0", b"theirs")
    for name in "annotated", "newer":
        pairwise_distances(X, Y, out=f"{folder}/{name}")
    overwrite(f"{folder}/annotated/notes.txt", b"theirs")
    metadata = json.loads(files(f"{folder}/newer")["zarr.json"])
    metadata["attributes"]["distgpu"]["format_version"] = 2
    overwrite(f"{folder}/newer/zarr.json", json.dumps(metadata).encode())
    before = files(folder)
    for name in "theirs", "file", "chunk", "group", "group/labels", "annotated", "newer":
        with pytest.raises(ValueError, match=r"did not write|is a file|Upgrade"):
            pairwise_distances(unreadable, Y, out=f"{folder}/{name}")
    assert files(folder) == before


def test_a_failure_leaves_the_earlier_matrix(folder):
    earlier = pairwise_distances(X, Y, out=f"{folder}/matrix")
    before = files(folder)
    with pytest.raises(ValueError, match="NaN or infinity in row 50"):
        pairwise_distances(np.vstack([X, X[:1] * np.nan]), Y, out=f"{folder}/matrix")
    assert files(folder) == before
    assert_array_equal(earlier, pairwise_distances(X, Y))


def test_an_output_at_or_in_an_input(folder, small_chunks):
    theirs, ours = f"{folder}/theirs", f"{folder}/ours"
    zarr.create_array(theirs, data=X, chunks=(10, 3))
    with pytest.raises(ValueError, match="did not write"):
        pairwise_distances(theirs, Y, out=theirs)
    assert_array_equal(pairwise_distances(theirs, out=f"{theirs}/d"), pairwise_distances(X))
    expected = pairwise_distances(pairwise_distances(X, Y))
    for read in str, da.from_zarr, lambda path: pairwise_distances(X, Y, out=path):
        pairwise_distances(X, Y, out=ours)
        assert_array_equal(pairwise_distances(read(ours), out=ours), expected)


@pytest.mark.parametrize("folder", ["url"], indirect=True)
def test_an_object_store_has_a_whole_matrix_or_none_before_each_write(
    folder, monkeypatch, small_chunks
):
    path, seen = f"{folder}/matrix", {"distgpu": [], "zarr": []}
    matrices = [rows((50, 7), seed=1), rows((40, 7), seed=2)]

    def look(reader, read):
        found = None
        with suppress(FileNotFoundError, zarr.errors.NodeTypeValidationError):
            values = read()
            (found,) = (n for n, matrix in enumerate(matrices) if np.array_equal(matrix, values))
        seen[reader].append(found)

    def watched(method):
        def write(*args, **kwargs):
            look("distgpu", lambda: read_result(path).array(ROOT))
            look("zarr", lambda: zarr.open_array(path, mode="r")[:])
            return method(*args, **kwargs)

        return write

    write_array(path, da.from_array(matrices[0]))
    monkeypatch.setattr("distgpu.formats.stage_remote._PARALLEL_REQUESTS", 1)
    for name in "cp_file", "rm_file":
        monkeypatch.setattr(MemoryFileSystem, name, watched(getattr(MemoryFileSystem, name)))
    write_array(path, da.from_array(matrices[1]))
    remove_result(path)
    changes = {key: [n for n, _ in itertools.groupby(found)] for key, found in seen.items()}
    assert changes == {"distgpu": [0, 1, None], "zarr": [0, None, 1, None]}


@pytest.mark.parametrize("chunks", [(3, 2), ((1, 0, 290, 9), 7), (300, 7)])
def test_workers_write_every_row_however_the_blocks_are_cut(tmp_path, client, small_chunks, chunks):
    values = rows((300, 7))
    write_array(tmp_path / "matrix", da.from_array(values, chunks))
    assert_array_equal(zarr.open_array(tmp_path / "matrix")[:], values)


def test_a_million_columns_are_written_block_by_block(tmp_path):
    matrix = da.ones((48, 1_000_000), chunks=(1, -1), dtype="f4").map_blocks(np.copy)
    tasks = []
    counting = Callback(pretask=lambda key, *_: tasks.append(key))
    with dask.config.set(num_workers=2), counting, measuring() as peak:
        saved = write_array(tmp_path / "matrix", matrix)
    assert peak[0] < matrix.nbytes / 6
    assert len(tasks) < 2 * matrix.npartitions
    assert saved.min().compute() == 1
