"""Several workers give the graph that one does, from any input and to any output."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr

from distgpu.runtime.disk import scratch_folder
from distgpu.runtime.memory import NoRoomError
from distgpu.runtime.progress import Placed, listening
from distgpu.runtime.threads import current_worker
from tests.oracles import assert_same_arrays, store
from tests.shelved_jobs import X, build, limited, rounds, undisturbed


def on_three_workers(*args, **options):
    with listening((events := []).append):
        found = build(*args, **options)
    assert [event.devices[0] for event in events if isinstance(event, Placed)] == ["3"]
    return found, events


def test_three_workers_and_two_chunks(client):
    found, events = on_three_workers(da.from_array(X, chunks=(1000, -1)))
    assert rounds(events)
    assert all(isinstance(array, da.Array) for array in found)
    assert_same_arrays(found, undisturbed())


def test_an_array_that_travels_gives_arrays(client, monkeypatch):
    expected = undisturbed("duplicates")
    monkeypatch.setattr("distgpu.runtime.placement._seconds_here", lambda job: np.inf)
    found, _ = on_three_workers(X, "duplicates")
    assert all(isinstance(array, np.ndarray) for array in found)
    assert_same_arrays(found, expected)


def test_chunks_of_0_5_and_5_rows(client):
    rows = da.from_array(X[:10], chunks=((0, 5, 5), -1))
    assert_same_arrays(build(rows, k=3), build(X[:10], k=3))


@pytest.mark.parametrize(("limit", "chunk_rows"), [(None, 2000), ("1.5MB", 512)])
def test_workers_whose_rows_do_not_match_the_chunks_write_all(client, limit, chunk_rows, tmp_path):
    path = store(tmp_path / "x", X, compressors=None)
    with limited(limit):
        found, _ = on_three_workers(path, "exact", out=tmp_path / "out")
    assert zarr.open_array(tmp_path / "out" / "indices").chunks[0] == chunk_rows
    assert_same_arrays(found, undisturbed("exact"))


def test_shelves_on_disk_are_in_the_workers_own_directory(client):
    for worker, folder in client.run(lambda dask_worker: dask_worker.local_directory).items():
        found = client.submit(lambda: scratch_folder(current_worker()), workers=worker, pure=False)
        assert found.result() == Path(folder)


def test_a_nan_is_named_with_its_file_and_nothing_is_written(client, tmp_path):
    rows = X.copy()
    rows[[1501, 1900], 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN or infinity in row 1,501 \(.*x/c/5/0\)"):
        build(store(tmp_path / "x", rows), out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["x"]


def test_results_that_outgrow_the_workers_are_refused(client, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.gathering.RESULTS_SHARE", 1e-9)
    with pytest.raises(NoRoomError, match=r"results take 189.* on the job's workers.*out=PATH"):
        build(da.from_array(X))
