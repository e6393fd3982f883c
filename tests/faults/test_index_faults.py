"""An index's build that loses a worker or its run ends in the same index, with each row once."""

import dask.config
import pytest

import distgpu
from distgpu.runtime import progress
from tests.faults.fleet import PATIENCE, end, spawn
from tests.faults.jobs import SETTINGS
from tests.faults.traps import ROUND, before, die
from tests.index.helpers import assert_same_index
from tests.index.test_ivf import QUERIES, X, small_pq
from tests.oracles import assert_same_arrays, store

ENCODE, PUT = "distgpu.index.ivf.quantizer.Coder.encode", "distgpu.runtime.shelves.Shelves.put"
SCAN = "distgpu.index.ivf.scanning.Piece.hits"


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "x", X, compressors=None)


@pytest.mark.parametrize("workers", [4])
@pytest.mark.parametrize("target", [ROUND, PUT, SCAN])
def test_one_of_four_workers_is_killed(client, set_trap, events, path, tmp_path, target):
    set_trap(target, die, rank=2)
    index = small_pq().fit(path, out=tmp_path / "index")
    found = index.search(QUERIES, 10)
    assert {4, 3} == set(events.worker_counts)
    assert_same_index(index, expected := small_pq().fit(X))
    assert_same_arrays(found, expected.search(QUERIES, 10))


def build_until_killed(trap, path, options):
    trap.set()
    with dask.config.set(SETTINGS):
        small_pq(checkpoint=options["checkpoint"]).fit(path, out=options["out"])


def test_a_killed_run_leaves_no_index_and_goes_on_from_its_checkpoint(
    new_trap, events, path, tmp_path
):
    options, repeated = {"checkpoint": tmp_path / "kept", "out": tmp_path / "index"}, []
    process = spawn(build_until_killed, trap := new_trap(PUT, die), path, options)
    process.join(PATIENCE)
    end(process)
    assert trap.victims
    with pytest.raises(FileNotFoundError):
        distgpu.load(options["out"])

    expected = small_pq().fit(X)
    for target in ROUND, ENCODE:
        before(target, lambda *_: repeated.append(1))
    small_pq(checkpoint=options["checkpoint"]).fit(path, out=options["out"])
    assert progress.RESUMING in events and not repeated
    assert_same_index(distgpu.load(options["out"]), expected)
