"""Failed reads, exhausted memory, and input that is lost or changes."""

from unittest.mock import patch

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import futures_of, secede, wait

import distgpu
from distgpu.backend.select import resolve_backend
from distgpu.formats.saved import write_result
from distgpu.runtime.dataset import RETRY_SECONDS
from distgpu.runtime.keeper import MOST_SETBACKS
from distgpu.runtime.saving import write_arrays
from distgpu.runtime.settings import backend_setting
from tests.faults import traps
from tests.faults.fleet import eventually
from tests.faults.jobs import X, assert_workers_are_freed, fit, in_background, undisturbed
from tests.faults.traps import die, fail_to_read, run_out_of_memory, work_on
from tests.formats.helpers import assert_holds_only, saved_version
from tests.oracles import assert_same_arrays, assert_same_fit, store

ACCUMULATE = f"distgpu.backend.{resolve_backend(backend_setting())}:accumulate"
NO_PAUSES = "distgpu.runtime.dataset.RETRY_SECONDS", (0,) * len(RETRY_SECONDS)


@pytest.fixture(params=["alone", "on a cluster"])
def everywhere(request):
    """Calls a function in each process that works on rows."""
    if request.param == "alone":
        return lambda function, *args: {"here": function(*args)}
    return request.getfixturevalue("client").run


def test_a_failed_read_is_retried(everywhere, new_trap, events, path):
    trap = new_trap(traps.READ, fail_to_read, times=len(RETRY_SECONDS))
    everywhere(traps.patch, *NO_PAUSES)
    everywhere(trap.set)
    assert_same_fit(fit(path), undisturbed())
    assert len(trap.victims) == len(RETRY_SECONDS)
    assert not events.setbacks


def test_a_read_that_always_fails_ends_the_job(everywhere, new_trap, path):
    everywhere(traps.patch, *NO_PAUSES)
    everywhere(new_trap(traps.READ, fail_to_read, times=1000).set)
    with pytest.raises(OSError, match=r"Reading rows .* failed 5 times: the disk is unwell"):
        fit(path)


def _run_out_above(most_rows):
    def allocate(sums, sizes, rows, *rest):
        if len(rows.values) > most_rows:
            raise MemoryError

    traps.before(ACCUMULATE, allocate)


def test_blocks_shrink_until_they_fit(everywhere, events, path):
    expected = undisturbed()
    everywhere(_run_out_above, 600)
    assert_same_fit(fit(path), expected)
    assert set(events.setbacks) == {"a device ran out of memory"}


def test_running_out_of_memory_loses_no_rounds(everywhere, new_trap, events, path):
    everywhere(new_trap(traps.ROUND, run_out_of_memory, 5, 0).set)
    assert_same_fit(fit(path), undisturbed())
    assert events.last_rounds == [5, 6, 7, 8]


def test_each_of_many_workers_may_run_out_of_memory(client, events, path, monkeypatch):
    monkeypatch.setattr("distgpu.runtime.keeper.MOST_SETBACKS", 2)
    client.run(_run_out_above, 600)
    assert_same_arrays([fit(path).cluster_centers_], [undisturbed().cluster_centers_])
    assert len(events.setbacks) >= 3


def test_memory_that_never_suffices_ends_the_job(everywhere, path):
    everywhere(_run_out_above, 0)
    with pytest.raises(RuntimeError, match=f"{MOST_SETBACKS} times .* ran out of memory"):
        fit(path)


def test_rows_that_change_between_attempts_are_refused(everywhere, new_trap, tmp_path):
    path = store(tmp_path / "x", X)

    def change_and_fail(trap):
        zarr.open_array(path)[1234, 1] = 7
        raise MemoryError

    everywhere(new_trap(traps.ROUND, change_and_fail, 5, 0).set)
    with pytest.raises(ValueError, match="changed while the job was reading"):
        fit(path)


def test_chunks_that_differ_each_time_are_refused(client, set_trap):
    def noisy(chunk):
        return np.random.default_rng().permutation(chunk)

    set_trap(traps.ROUND, die, 5, 0)
    with pytest.raises(ValueError, match="changed while the job was reading"):
        fit(da.from_array(X, chunks=500).map_blocks(noisy, meta=X[:0]))


def scattered(client):
    parts = np.split(X, 3)
    futures = [
        client.scatter(part, workers=[worker], hash=False)
        for part, worker in zip(parts, client.nthreads(), strict=True)
    ]
    return da.concatenate([da.from_delayed(f, parts[0].shape, X.dtype) for f in futures])


@pytest.mark.parametrize("moment", ["before", "during"])
def test_lost_scattered_chunks_end_the_job(fleet, client, set_trap, moment):
    rows = scattered(client)
    if moment == "before":
        fleet.kill(min(fleet.workers))
    else:
        # The job's own copy of a chunk may lie on any worker, so every one is lost.
        trap = set_trap(traps.ROUND, work_on, 3)
    outcome = in_background(fit, rows)
    if moment == "during":
        fleet.victim_of(trap)
        fleet.kill(*fleet.workers)
        fleet.add()
    with pytest.raises(ValueError, match="A chunk of X is gone, and nothing can rebuild it"):
        outcome()


@pytest.mark.parametrize("moment", [traps.LOAD, traps.ROUND, traps.PICK_UP])
def test_persisted_chunks_are_rebuilt(client, set_trap, events, moment):
    wait(rows := (da.from_array(X, chunks=250) + 0).persist())
    set_trap(moment, die)
    assert_same_fit(fit(rows), undisturbed())
    assert events.setbacks
    del rows
    assert_workers_are_freed(client)


@pytest.mark.parametrize("form", ["zarr", "dask", "persisted"])
def test_returned_arrays_survive_the_loss_of_every_worker(fleet, client, path, form):
    rows = path if form == "zarr" else da.from_array(X, chunks=400) + 0
    rows = rows.persist() if form == "persisted" else rows
    model, found = fit(rows), distgpu.nearest(rows, X[:9])
    assert futures_of(model.labels_)
    del rows
    fleet.kill(*fleet.workers)
    fleet.add()
    assert_same_fit(model, undisturbed())
    assert_same_arrays(found, distgpu.nearest(X, X[:9]))


def _fail_first_or_wait(chunk, trap):
    """The first chunk fails once another is being made, and the others wait for the test."""
    secede()  # Dask may give both to one worker
    if chunk[0] == 0:
        eventually(lambda: (trap.folder / "begun").exists())
        raise RuntimeError("the first chunk")
    (trap.folder / "begun").touch()
    traps.hang(trap)
    return chunk


def test_a_failed_save_stops_its_tasks_and_late_writes_spoil_nothing(client, new_trap, tmp_path):
    def save(array):
        with write_result(path, "kmeans", {}, {"version": 2}) as writer:
            write_arrays(writer, {"labels": array})

    path, trap = tmp_path / "runs/result", new_trap(None, None)
    save(np.full(5, 2))
    with patch("distgpu.formats.saved.CHUNK_BYTES", 8), pytest.raises(RuntimeError) as kept:
        save(da.arange(2, chunks=1).map_blocks(_fail_first_or_wait, trap, meta=np.arange(0)))
    assert "the first chunk" in str(kept.value)
    eventually(lambda: not client.futures)
    trap.release()
    assert_workers_are_freed(client)
    assert saved_version(path) == 2
    save(np.full(5, 2))
    assert_holds_only(str(path.parent), str(path), 2)
