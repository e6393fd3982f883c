"""Workers, memory limits and faults change no bit of a spectral result."""

import dask.array as da
import dask.config
import numpy as np
import pytest
from distributed import Client
from scipy import sparse

from benchmarks.benchdata import embeddings, thin_shape
from distgpu import SpectralClustering, SpectralEmbedding
from distgpu.runtime import progress
from distgpu.runtime.jobs import preview
from tests.faults import traps
from tests.faults.fleet import Fleet
from tests.faults.jobs import SETTINGS, Events
from tests.oracles import assert_same_arrays, gaussian
from tests.peaks import measuring
from tests.shelved_jobs import limited
from tests.spectral.helpers import cycle, graph_of

pytestmark = pytest.mark.filterwarnings("ignore:The graph has")

SMALL = {
    "distgpu.spectral.jobs.TILE_ROWS": (256, 256),
    "distgpu.spectral.multilevel.MOST_FACTORISED": 100,
    "distgpu.spectral.affinity.SparseLaplacian.easy_cut": 0.2,
    "distgpu.spectral.dense.KEPT_ENTRIES": 0,
    "distgpu.kmeans.seeding.MIN_SAMPLE": 200,
}
LINE = np.random.default_rng(0).uniform(0, [30, 1], (600, 2))
LINE[[0, 1, 599], 1] = 6, 11, -9  # barely linked, and none on the second worker
CASES = {
    "thin": ({"eigen_tol": 0.1}, thin_shape("rings", 1000)[0]),
    "rbf": ({"affinity": "rbf", "assign_labels": "cluster_qr", "eigen_tol": 0.1}, LINE),
    "square": ({"affinity": "precomputed"}, np.triu(abs(gaussian(600, 600)) ** 8)),
    "sparse": (
        {"affinity": "precomputed"},
        # Each of the last 300 rows joins an earlier one, so a worker has no coarse rows.
        sparse.block_diag(
            [cycle(3), cycle(9), sparse.kronsum(sparse.kronsum(cycle(15), cycle(20)), 3 * cycle(2))]
        ),
    ),
}


def outcome(model):
    return [np.asarray(a) for a in (model.labels_, model.embedding_, model.eigenvalues_)]


def lazy(graph):
    graph.indices, graph.distances = da.from_array(graph.indices), da.from_array(graph.distances)
    return graph


def _shrink():
    for target, value in SMALL.items():
        traps.patch(target, value)


@pytest.fixture(scope="module")
def fleet():
    with Fleet() as fleet:
        fleet.resize(4)
        fleet.client.run(_shrink)
        yield fleet


@pytest.fixture
def small(monkeypatch):
    for target, value in SMALL.items():
        monkeypatch.setattr(target, value)


@pytest.mark.parametrize("case", CASES)
def test_several_workers_give_the_same(fleet, small, monkeypatch, case):
    options, X = CASES[case]
    model, events = SpectralClustering(4, n_init=2, **options), Events()
    expected = outcome(model.fit(X))
    monkeypatch.setattr("distgpu.runtime.placement._sending_seconds", lambda job: 0)
    monkeypatch.setattr("distgpu.runtime.coordinator.travels", lambda *_: True)
    with Client(fleet.address), dask.config.set(SETTINGS), progress.listening(events.append):
        rows = X if sparse.issparse(X) else da.from_array(X, (500, -1))
        assert_same_arrays(outcome(model.fit(rows)), expected)
    assert events.worker_counts[0] >= 3


def test_a_worker_with_the_hubs_asks_for_more_room(fleet, small):
    graph, model = lazy(graph_of(gaussian(2048), 30)), SpectralEmbedding(n_neighbors=31)
    graph.indices = graph.indices % 256
    with Client(fleet.address), dask.config.set(SETTINGS):
        least = max(plan.least_bytes for _, plan in preview(model.jobs_for_fit(graph)[0]).values())
        with limited(least * 1.05), pytest.raises(MemoryError, match="rows have very many links"):
            model.fit(graph)


def test_four_workers_hold_what_none_could_and_one_may_die(fleet, small, tmp_path):
    graph, model = graph_of(gaussian(8192, 5), 9), SpectralClustering(4, n_init=1, eigen_tol=0.1)
    expected, events = outcome(model.fit(graph)), Events()
    whole = preview(model.jobs_for_fit(graph)[0])["this process"][1].least_bytes
    with limited(whole - 1), pytest.raises(MemoryError, match="8,192 rows, which more workers"):
        model.fit(graph)
    trap = traps.Trap(tmp_path, "distgpu.spectral.affinity.filtered", traps.die, rank=2)
    fleet.client.run(trap.set)
    settings = dask.config.set(SETTINGS | {"distgpu.snapshot-share": 1e12})
    with Client(fleet.address), settings, limited(whole * 0.8), progress.listening(events.append):
        assert_same_arrays(outcome(model.fit(lazy(graph))), expected)
    assert events.worker_counts[:2] == [4, 3]


def test_a_failed_fit_resumes_from_its_checkpoint(backend, small, monkeypatch, tmp_path):
    graph = graph_of(thin_shape("ring", 1500)[0], 14)
    expected, events = outcome(SpectralClustering(3).fit(graph)), Events()
    model = SpectralClustering(3, checkpoint=tmp_path)
    with monkeypatch.context() as patch, dask.config.set({"distgpu.snapshot-share": 1e12}):
        patch.setattr("distgpu.spectral.solver.Hierarchy", None)
        with pytest.raises(TypeError):
            model.fit(graph)
    monkeypatch.setattr("distgpu.spectral.affinity.filtered", None)
    with progress.listening(events.append):
        assert_same_arrays(outcome(model.fit(graph)), expected)
    assert progress.RESUMING in events


@pytest.mark.parametrize("case", ["wide", "thin", "rbf"])
def test_the_peak_is_within_the_plan(small, case):
    model, X = {
        "wide": (SpectralEmbedding(20, n_neighbors=10), graph_of(embeddings(np, 3000, 6), 9)),
        "thin": (SpectralEmbedding(3, n_neighbors=30), graph_of(thin_shape("moons", 3000)[0], 29)),
        "rbf": (SpectralEmbedding(affinity="rbf"), LINE),
    }[case]
    model.set_params(eigen_tol=0.03 if case == "wide" else 0.3)  # later rounds take no more
    with dask.config.set({"distgpu.backend": "cpu"}):
        least = preview(model.fit(X).jobs_for_fit(X)[0])["this process"][1].least_bytes
        with limited(least), measuring() as peak:
            model.fit(X)
        assert peak[0] <= least
