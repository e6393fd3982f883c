"""A search that loses a worker or its run repeats little, and finds the same neighbours."""

import shutil

import dask.array as da
import dask.config
import pytest
import zarr
from numpy.testing import assert_array_equal

import distgpu
from distgpu.runtime import progress
from tests.faults import traps
from tests.faults.fleet import PATIENCE, end, spawn
from tests.faults.jobs import SETTINGS, assert_workers_are_freed
from tests.faults.traps import die, run_out_of_memory
from tests.knn_jobs import BATCH, BATCH_BYTES, DATA, MODEL_BYTES, QUERIES, K, true_neighbours
from tests.oracles import assert_same_arrays, store
from tests.workflow.helpers import contents, write_workflow

SEARCH = "distgpu.distances.neighbours.Search.best"
PIECE_FLOPS = "distgpu.distances.scan.CPU_PIECE_FLOPS"
PIECE = 100
PIECES = len(DATA) // PIECE


def knn(queries, data, **options):
    return distgpu.knn(queries, data, K, "manhattan", **options)


def _cut_small():
    traps.patch(MODEL_BYTES, BATCH_BYTES)
    traps.patch(PIECE_FLOPS, 2 * DATA.shape[1] * BATCH * PIECE)


@pytest.fixture(autouse=True)
def small_pieces():
    _cut_small()
    with dask.config.set({"distgpu.backend": "cpu"}):
        yield


@pytest.fixture
def paths(tmp_path):
    return store(tmp_path / "q", QUERIES), store(tmp_path / "x", DATA)


@pytest.fixture
def searched():
    """The pairs that each search in this process compares."""
    pairs = []
    traps.before(SEARCH, lambda _, __, queries, rows, *rest: pairs.append(len(queries) * len(rows)))
    return pairs


def answered(events):
    return [event.done for event in events if getattr(event, "stage", "") == "queries"]


def interrupted(*sides, after, **options):
    def interrupt(event):
        if answered([event]) > [after]:
            raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        knn(*sides, **options)


@pytest.mark.parametrize(("count", "call"), [(BATCH, 4), (len(QUERIES), 18)])
def test_a_lost_worker_costs_one_leg(fleet, client, set_trap, events, paths, count, call):
    client.run(_cut_small)
    set_trap(SEARCH, die, call, rank=1)
    found = knn(distgpu.open(paths[0])[:count], paths[1])
    assert_same_arrays(found, true_neighbours(QUERIES[:count]))
    assert events.worker_counts == [3, 2]
    assert answered(events) == sorted(answered(events))
    del found
    assert_workers_are_freed(client)


def test_streamed_rows_that_were_met_are_not_read_again(new_trap, monkeypatch, paths):
    monkeypatch.setattr("distgpu.runtime.memory.STREAMED_BYTES", 256 * DATA[0].nbytes)
    loaded = []
    traps.before(traps.LOAD, lambda _, span, *rest: loaded.append(span.start))
    new_trap(SEARCH, run_out_of_memory, call=8).set()  # in the third block
    assert_same_arrays(knn(QUERIES[:BATCH], paths[1]), true_neighbours(QUERIES[:BATCH]))
    assert loaded == [0, 256, 512, 512, 768, 1024, 1280]


def test_a_worker_may_be_lost_as_dask_takes_its_batch(fleet, client, set_trap, events, paths):
    set_trap("distgpu.runtime.handover._results", die, call=2)
    assert_same_arrays(knn(*paths), true_neighbours())
    assert events.worker_counts == [3, 2]


def test_results_outlive_their_workers(fleet, client):
    found = knn(*(da.from_array(rows, chunks=(90, -1)).persist() for rows in (QUERIES, DATA)))
    fleet.kill(*list(fleet.workers)[:2])
    assert_same_arrays(found, true_neighbours())


def test_lost_results_are_not_rebuilt_from_changed_rows(fleet, client, paths):
    _, indices = knn(*paths)
    zarr.open_array(paths[1])[7] = 9
    fleet.kill(next(iter(fleet.workers)))
    with pytest.raises(ValueError, match="queries or data changed"):
        indices.compute()


def _run_and_die(trap, file):
    _cut_small()
    trap.set()
    with dask.config.set(SETTINGS | {"distgpu.backend": "cpu"}):
        distgpu.run(file)


def test_a_killed_workflow_resumes_within_a_batch(new_trap, searched, paths, tmp_path):
    step = {"name": "near", "run": "knn", "queries": "q", "data": "x", "k": K, "metric": "l1"}
    file, finished = write_workflow(tmp_path, step), PIECES + 6
    process = spawn(_run_and_die, new_trap(SEARCH, die, finished + 1), file)
    process.join(PATIENCE)
    end(process)
    assert_same_arrays(distgpu.run(file)["near"], true_neighbours())
    assert sum(searched) == len(QUERIES) * len(DATA) - finished * BATCH * PIECE
    assert contents(tmp_path / "out") == ["near"]


def test_a_run_resumes_on_a_cluster_with_other_batches(fleet, events, paths, tmp_path):
    interrupted(*paths, after=25, checkpoint=tmp_path / "kept")
    traps.patch(MODEL_BYTES, BATCH_BYTES * 2 // 3)
    with fleet.client.as_current():
        assert_same_arrays(knn(QUERIES, paths[1], checkpoint=tmp_path / "kept"), true_neighbours())
    assert min(answered(events)) > BATCH


@pytest.mark.parametrize("after", [10, 50])
@pytest.mark.parametrize(("side", "row"), [(0, 3), (0, 45), (1, 3), (1, -1)])
def test_a_checkpoint_never_answers_for_other_rows(tmp_path, after, side, row):
    sides = [QUERIES[:60].copy(), DATA[:200].copy()]
    interrupted(*sides, after=after, checkpoint=tmp_path / "kept")
    sides[side][row] = QUERIES[0]
    assert_same_arrays(knn(*sides, checkpoint=tmp_path / "kept"), true_neighbours(*sides))


def test_results_outlive_their_checkpoint(paths, tmp_path):
    _, indices = knn(paths[0], DATA[:PIECE], checkpoint=tmp_path / "kept")
    shutil.rmtree(tmp_path / "kept")
    assert_array_equal(indices, true_neighbours(data=DATA[:PIECE])[1])


def test_short_data_keeps_each_block_of_queries(searched, tmp_path):
    for data, searches in (QUERIES, 1), (QUERIES, 1), (QUERIES[::-1], 2):
        found = knn(DATA, data, checkpoint=tmp_path / "kept")
        assert_same_arrays(found, true_neighbours(DATA, data))
        assert len(searched) == searches
