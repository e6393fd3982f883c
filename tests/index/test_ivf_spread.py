"""Workers, chunks and memory limits change nothing in an IVF index or its answers."""

import dask.array as da
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

import distgpu
from distgpu import IVFFlat
from distgpu.index.ivf import estimators, search
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Tier
from distgpu.runtime.jobs import preview
from distgpu.runtime.local_cluster import LOOPBACK
from distgpu.runtime.progress import listening
from distgpu.runtime.sampling import Sample, sampled
from tests.faults.jobs import Events
from tests.index.helpers import assert_same_index
from tests.index.test_ivf import QUERIES, X, small_pq
from tests.oracles import assert_same_arrays, gaussian, store
from tests.peaks import measuring
from tests.shelved_jobs import limited

IDS = 2**62 - np.arange(len(X))
MAKERS = {
    "codes": lambda: small_pq(train_fraction=0.5),
    "rotated": lambda: small_pq(metric="cosine", opq=True, pq_dim=7, pq_bits=5),
    "rows": lambda: IVFFlat(12, "inner_product", max_iter=4, train_fraction=0.4),
}


def plans(index, rows):
    return [plan for job in index.jobs_for_fit(rows) for _, plan in preview(job).values()]


@pytest.mark.parametrize("size", [1, 2, 333, 2999])
def test_a_sample_is_the_same_from_any_input(size, tmp_path):
    sample = Sample(len(X), size, seed=size)
    numbers = sample.numbers(range(size))
    assert (np.diff(numbers) > 0).all() and (
        abs(numbers / len(X) - np.arange(size) / size) <= 1 / size
    ).all()
    assert (
        list(map(sample.before, range(0, 3001, 8)))
        == numbers.searchsorted(range(0, 3001, 8)).tolist()
    )
    for rows in X, store(tmp_path / "x", X, 70), da.from_array(X, ((0, 5, 2995), (20, 4))):
        with limited(10_000):
            given = sampled(as_input(rows, "X"), sample)
        assert_same_arrays(
            [given.part(range(size // 2, size)).in_memory()], [X[numbers[size // 2 :]]]
        )


@pytest.mark.parametrize("kind", MAKERS)
def test_a_cluster_builds_and_searches_the_same_index(client, kind, tmp_path):
    alone = MAKERS[kind]().fit(X, IDS)
    rows = da.from_array(X, (1700, 10)) if kind == "rows" else store(tmp_path / "x", X)
    out = tmp_path / "index" if kind == "codes" else None
    with listening((events := Events()).append):
        spread = MAKERS[kind]().fit(rows, store(tmp_path / "ids", IDS), out=out)
        options = {"k": 30, "n_probes": 5, "refine": 2, "allow": IDS[::2]}
        found = spread.search(QUERIES, **options)
    assert set(events.worker_counts) == {3} and len(events.worker_counts) == 3 + (kind != "rows")
    assert_same_index(spread, alone)
    assert_same_arrays(found, alone.search(QUERIES, **options))
    assert spread.add(X[:50]).evaluate(n_probes=2) == alone.add(X[:50]).evaluate(n_probes=2)


def test_a_task_is_given_an_index_without_a_deadlock(monkeypatch, tmp_path):
    """Dask holds its locks while it pickles a task, so that must compute nothing."""
    path = store(tmp_path / "x", X[:300])
    ports = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], f"{LOOPBACK}:0")
    with Client(n_workers=1, processes=False, **ports) as client:
        held, model = IVFFlat(2, max_iter=1).fit(path), distgpu.KMeans(2, max_iter=1).fit(path)
        held.save(tmp_path / "index")
        expected, loaded = held.search(QUERIES, 3), distgpu.load(tmp_path / "index")
        monkeypatch.setattr(client, "get", lambda *_, **__: pytest.fail("It would hang."))
        assert_same_arrays(client.submit(loaded.search, QUERIES, 3).result(), expected)
        assert_array_equal(client.submit(model.predict, QUERIES).result(), model.predict(QUERIES))
        with pytest.raises(ValueError, match="held by a cluster"):
            client.submit(held.search, QUERIES, 3).result()


def test_workers_take_whole_groups_of_lists(client, monkeypatch, tmp_path):
    monkeypatch.setattr(estimators, "MOST_UNGROUPED", 0)
    monkeypatch.setattr(estimators, "LISTS_A_GROUP", 8)
    make = lambda: small_pq(n_lists=40, metric="cosine")  # noqa: E731
    assert_same_index(make().train(store(tmp_path / "x", X)), make().train(X))


@pytest.mark.parametrize("kind", ["codes", "rows"])
def test_the_least_limit_is_kept_and_changes_nothing(backend, kind, tmp_path, monkeypatch):
    rows = gaussian(250_000 if backend == "gpu" else {"codes": 180_000, "rows": 130_000}[kind], 32)
    make = lambda: MAKERS[kind]().set_params(train_fraction=0.05)  # noqa: E731
    path, queries = store(tmp_path / "x", rows, 2048, compressors=None), rows[:40] + 1
    expected = make().fit(path, out=tmp_path / "roomy")
    limit = max(plan.least_bytes for plan in plans(make(), path))
    assert limit < rows.nbytes
    with limited(limit):
        assert kind == "codes" or plans(make(), path)[-1].tier is not Tier.DEVICE
        with measuring(backend) as training:
            tight = make().train(path)
        with measuring(backend) as adding:
            tight.add(path, out=tmp_path / "tight")
    assert max(*training, *adding) <= limit
    assert_same_index(tight, expected)

    monkeypatch.setattr(search, "BRIDGED_BYTES", 0)
    answers = expected.search(queries, 10, 2)
    with limited(8_000_000), measuring(backend) as peak:
        found = tight.search(queries, 10, 2)
    assert peak[0] <= 8_000_000
    assert_same_arrays(found, answers)

    if kind == "rows" and backend == "cpu":  # a copy holds a few stored chunks at the least
        with limited(28_000_000), measuring(backend) as peak:
            tight.add(rows[:9], out=tmp_path / "more")
        with limited(limit), measuring(backend) as exporting:
            tight.to_faiss(tmp_path / "index.faiss", on_disk=True)
        assert peak[0] <= 28_000_000 and exporting[0] <= limit


def test_runs_that_are_streamed_give_the_same_answers(backend, tmp_path, monkeypatch):
    rows = X.round()  # so that many tie
    rows[::100] = 0
    index = IVFFlat(12, "cosine").fit(rows[:2500], IDS[:2500]).add(rows[2500:])
    index.save(tmp_path / "index")
    monkeypatch.setattr("distgpu.index.ivf.lists.may_stay", lambda *_: False)
    streamed = distgpu.load(tmp_path / "index").search(-rows[:50], 2000, 7)
    monkeypatch.undo()
    assert_same_arrays(streamed, distgpu.load(tmp_path / "index").search(-rows[:50], 2000, 7))
