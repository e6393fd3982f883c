"""Queries and data in every form, in batches, and where their results go."""

from collections import Counter
from functools import partial
from unittest.mock import Mock

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr

import distgpu
from distgpu.backend.arrays import on_gpu, to_gpu
from distgpu.runtime.memory import NoRoomError
from tests.conftest import needs_gpu
from tests.knn_jobs import BATCH, BATCH_BYTES, BATCHES, DATA, MODEL_BYTES, QUERIES, K
from tests.knn_jobs import true_neighbours as truth
from tests.oracles import assert_same_arrays, gaussian, store
from tests.peaks import measuring


def knn(queries, data, k=K, **options):
    return distgpu.knn(queries, data, k, "manhattan", **options)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(MODEL_BYTES, BATCH_BYTES)


@pytest.fixture(params=["alone", "client"])
def anywhere(request):
    return request.getfixturevalue("client") if request.param == "client" else None


def in_form(form, rows, path):
    if form == "zarr":
        return store(path, rows, 70)
    array = rows if form == "numpy" else da.from_array(rows, chunks=(len(rows) // 3 + 1, 4))
    return array.persist() if form == "persisted" else array


@pytest.mark.parametrize(
    "forms",
    [("zarr", "zarr"), ("numpy", "dask"), ("dask", "numpy"), ("persisted", "persisted")],
    ids="-".join,
)
def test_either_side_may_take_any_form(anywhere, tmp_path, forms):
    queries, data = map(in_form, forms, (QUERIES, DATA), (tmp_path / "q", tmp_path / "x"))
    found = knn(queries, data)
    assert_same_arrays(found, truth())
    if forms[0] == "numpy":
        assert isinstance(found[0], np.ndarray)
    elif anywhere:
        assert found[1].chunks == ((BATCH,) * BATCHES, (K,))
        held = anywhere.who_has()
        assert len({workers[0] for key, workers in held.items() if "batch-" in str(key)}) == 3


def test_the_client_never_holds_the_results(client, tmp_path, monkeypatch):
    monkeypatch.setattr(MODEL_BYTES, 50_000_000)
    path = store(tmp_path / "x", DATA)
    knn(path, path, 1)  # imports
    with measuring() as peak:
        found = knn(path, path, 1000)
    assert peak[0] < sum(array.nbytes for array in found) / 4


def test_short_data_goes_to_the_queries(client, tmp_path):
    found = knn(store(tmp_path / "q", DATA), QUERIES)
    assert_same_arrays(found, truth(DATA, QUERIES))


def test_k_may_exceed_a_workers_rows_and_a_leg(client, tmp_path):
    with dask.config.set({"distgpu.snapshot-share": 1e12}):
        found = knn(QUERIES[:2], store(tmp_path / "x", DATA), len(DATA))
    assert_same_arrays(found, truth(QUERIES[:2], DATA, len(DATA)))
    assert found[0].flags.writeable


@pytest.mark.parametrize("batches", [1, BATCHES])
def test_data_that_fits_is_read_once(tmp_path, monkeypatch, batches):
    reads, read = Counter(), distgpu.Dataset._read

    def counted(dataset, start, stop, out):
        reads.update(range(start, stop))
        read(dataset, start, stop, out)

    monkeypatch.setattr(distgpu.Dataset, "_read", counted)
    knn(QUERIES[: batches * BATCH], store(tmp_path / "x", DATA), checkpoint=tmp_path / "kept")
    assert reads == Counter(range(len(DATA)))


@pytest.mark.parametrize("sides", [(QUERIES, DATA), (DATA, QUERIES)], ids=["long", "short"])
def test_out_is_a_saved_result(anywhere, tmp_path, sides):
    found = knn(*sides, out=tmp_path / "found")
    assert isinstance(found[0], da.Array)
    assert_same_arrays(found, truth(*sides))
    group = zarr.open_group(tmp_path / "found", mode="r")
    assert_same_arrays((group["distances"][:], group["indices"][:]), truth(*sides))
    assert [path.name for path in tmp_path.iterdir()] == ["found"]


@pytest.mark.parametrize("side", ["queries", "data"])
def test_a_bad_row_is_named_and_nothing_is_left(anywhere, tmp_path, side):
    sides = {"queries": QUERIES.copy(), "data": DATA.copy()}
    sides[side][93] = np.inf
    paths = {name: store(tmp_path / name, rows, 10) for name, rows in sides.items()}
    with pytest.raises(ValueError, match=rf"{side} has NaN or infinity in row 93 \(.*{side}/c/9/0"):
        knn(**paths, out=tmp_path / "found")
    assert {path.name for path in tmp_path.iterdir()} == set(sides)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ValueError])
def test_finished_batches_outlive_a_failed_save(tmp_path, monkeypatch, fault):
    with monkeypatch.context() as patch, pytest.raises(fault):
        patch.setattr("distgpu.distances.knn.save_arrays", Mock(side_effect=fault))
        knn(QUERIES, DATA, out=tmp_path / "found")
    assert len(list((tmp_path / "found.batches").iterdir())) >= BATCHES
    assert_same_arrays(knn(QUERIES, DATA, out=tmp_path / "found"), truth())
    assert [path.name for path in tmp_path.iterdir()] == ["found"]


@pytest.mark.parametrize("inside", ["", "/kept"])
@pytest.mark.parametrize(
    "call", [partial(knn, QUERIES), partial(distgpu.knn_graph, k=2), distgpu.find_duplicates]
)
def test_a_checkpoint_inside_out_is_refused(tmp_path, call, inside):
    for out in tmp_path / "found", "memory://runs/found":
        with pytest.raises(ValueError, match="checkpoint must be outside out"):
            call(DATA, out=out, checkpoint=f"{out}{inside}")
    assert not list(tmp_path.iterdir())


def test_results_that_cannot_fit_are_refused_with_their_size(anywhere, tmp_path):
    queries = zarr.create_array(tmp_path / "q", shape=(10**9, 6), chunks=(10**6, 6), dtype="f4")
    with pytest.raises(NoRoomError, match=r"results take 11\.02 TiB.*Pass out=PATH"):
        knn(queries, store(tmp_path / "x", DATA), 1000)


def test_both_sides_may_exceed_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(MODEL_BYTES, 1 << 30)
    data, order = gaussian(2200, 600, np.float64), np.random.default_rng(0).permutation(2200)
    sides = {"q": data[order], "x": data}
    paths = [store(tmp_path / name, rows, 64, compressors=None) for name, rows in sides.items()]
    with dask.config.set({"distgpu.memory-limit": "10MB", "distgpu.backend": "cpu"}):
        distgpu.knn(data[:9], data[:99], 1, out=tmp_path / "warm")
        with measuring() as peak:
            _, indices = distgpu.knn(*paths, 1, out=tmp_path / "found")
    assert peak[0] < 10e6 < data.nbytes
    assert_same_arrays([indices], [order[:, None]])


@needs_gpu
@pytest.mark.parametrize("count", [BATCH, len(QUERIES)])
def test_device_queries_give_device_results(anywhere, tmp_path, count):
    queries = to_gpu(QUERIES[:count])
    for data in to_gpu(DATA), DATA, store(tmp_path / "x", DATA):
        for checkpoint in None, tmp_path / "kept":
            found = knn(queries, data, checkpoint=checkpoint)
            assert all(map(on_gpu, found))
            assert_same_arrays(found, truth(QUERIES[:count]))
