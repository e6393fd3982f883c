"""Workers, memory limits and faults change neither a graph index nor what it finds."""

import os
from functools import cache

import dask.array as da
import dask.config
import numpy as np
import pytest
from distributed import Client

import distgpu
from distgpu import GraphIndex
from distgpu.index.graph.jobs import searching_job
from distgpu.runtime import progress
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Tier
from distgpu.runtime.jobs import preview
from tests.faults import traps
from tests.faults.fleet import Fleet
from tests.faults.jobs import SETTINGS, Events
from tests.index.test_graph_index import arrays_of
from tests.neighbors.helpers import structured
from tests.oracles import assert_same_arrays, store
from tests.peaks import measuring
from tests.shelved_jobs import embedded, limited

X, QUERIES = structured(2600), structured(2620)[2600:]
X[1000:2000] = X[np.arange(1000) % 30]  # a worker has nothing but copies
FIRST, IDS = 2300, 3 * np.arange(len(X))[::-1] + 2**60
EXACT_TERMS = "distgpu.index.graph.candidates.EXACT_TERMS"
slow = pytest.mark.skipif(not os.getenv("DISTGPU_SLOW_TESTS"), reason="starts a cluster of its own")


def grown(rows=X, metric="euclidean", **options):
    index = GraphIndex(8, metric).fit(rows[:FIRST], IDS[:FIRST])
    return index.add(rows[FIRST:], IDS[FIRST:], **options)


def outcome(index):
    searches = (index.search(QUERIES, 5, 8, allow=allow) for allow in (None, IDS[::2], IDS[::200]))
    return *arrays_of(index), *(array for found in searches for array in found)


@cache
def undisturbed(metric="euclidean"):
    with dask.config.set({"distgpu.min-task-time": "1d"}):
        return outcome(grown(X, metric))


def plans(rows, index):
    return [plan for _, plan in preview(index.jobs_for_fit(rows)[0]).values()]


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_the_least_limit_gives_the_same(backend, monkeypatch, metric):
    expected = undisturbed(metric)
    monkeypatch.setattr("distgpu.index.graph.contents.may_stay", lambda *_: False)
    with limited(plans(X, GraphIndex(8))[0].least_bytes + 300_000):
        assert plans(X, GraphIndex(8))[0].tier is not Tier.DEVICE
        index = grown(X, metric)
    # A search has a least limit of its own, which may be the larger.
    network, options = index._contents, index.search_options(5, 8)._replace(allow=IDS)
    job = searching_job(as_input(X, "X"), network._spec(), [], len(QUERIES), options)
    with limited(max(plan.least_bytes for _, plan in preview(job).values()) + 100_000):
        assert all(plan.tier is not Tier.DEVICE for _, plan in preview(job).values())
        assert_same_arrays(outcome(index), expected)


def test_three_workers_give_the_same_and_search_it_where_it_is_saved(client, tmp_path):
    expected, events = undisturbed(), Events()
    with progress.listening(events.append):
        grown(da.from_array(X, (1300, -1)), out=tmp_path / "index")
        assert_same_arrays(outcome(distgpu.load(tmp_path / "index")), expected)
    assert events.worker_counts == [3] * 5


def test_a_failed_build_resumes_from_its_checkpoint(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(EXACT_TERMS, 1e7)
    expected, events = arrays_of(GraphIndex(8).fit(X)), Events()
    index = GraphIndex(8, checkpoint=tmp_path)
    with monkeypatch.context() as patch, dask.config.set({"distgpu.snapshot-share": 1e12}):
        patch.setattr("distgpu.index.graph.build.Linker", None)
        with pytest.raises(TypeError):
            index.fit(X)
    monkeypatch.setattr("distgpu.neighbors.build.descend", None)
    with progress.listening(events.append):
        assert_same_arrays(arrays_of(index.fit(X)), expected)
    assert progress.RESUMING in events


def _descending():
    traps.patch(EXACT_TERMS, 1e5)


@slow
@pytest.mark.parametrize(
    "target", ["distgpu.neighbors.descent._join", "distgpu.index.graph.build.promote"]
)
def test_four_workers_at_their_least_limit_and_one_killed_give_the_same(
    monkeypatch, tmp_path, target
):
    monkeypatch.setattr(EXACT_TERMS, 1e5)
    rows = np.concatenate([X, structured(20_000, seed=5)])
    expected, events = outcome(GraphIndex(8).fit(rows)), Events()
    path = store(tmp_path / "rows", rows)
    with Fleet() as fleet, dask.config.set(SETTINGS):
        fleet.resize(4)
        fleet.client.run(_descending)
        fleet.client.run(traps.Trap(tmp_path, target, traps.die, rank=2).set)
        with Client(fleet.address), limited(plans(path, GraphIndex(8))[0].least_bytes + 300_000):
            assert all(plan.tier is not Tier.DEVICE for plan in plans(path, GraphIndex(8)))
            with progress.listening(events.append):
                index = GraphIndex(8).fit(path, out=tmp_path / "index")
            assert_same_arrays(outcome(index), expected)
    assert events.worker_counts == [4, 3]


@slow
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_an_index_of_thrice_the_limit_stays_within_it(tmp_path, metric):
    rows, limit = embedded(60_000, 192).astype(np.float32), 16_000_000
    rows[::3] = rows[:20_000]
    first, second = (
        store(tmp_path / n, part, 1000) for n, part in (("a", rows[500:]), ("b", rows[:500]))
    )

    def calls(name, rows):
        index = GraphIndex(16, metric).fit(rows, out=tmp_path / f"{name}-1")
        index.add(second, out=tmp_path / f"{name}-2")
        for allow in None, np.arange(0, 60_000, 2), np.arange(0, 60_000, 50):
            index.search(queries, 10, allow=allow)

    queries = rows[:100]
    with limited(limit), dask.config.set({"distgpu.backend": "cpu"}):
        calls("warm", second)
        with measuring() as peak:
            calls("whole", first)
        assert peak[0] <= limit
