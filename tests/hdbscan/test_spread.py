"""Workers, memory limits and failures change no bit of HDBSCAN's results."""

import dask.array as da
import dask.config
import numpy as np
import pytest

import distgpu
from distgpu import HDBSCAN
from distgpu.hdbscan.bridges import Bridges
from distgpu.runtime import progress
from distgpu.runtime.jobs import preview
from tests.faults.jobs import Events
from tests.hdbscan.helpers import outcome, patches
from tests.oracles import assert_same_arrays
from tests.peaks import measuring
from tests.shelved_jobs import limited

X = patches(900, 3).round(1).astype(np.float32)


def test_several_workers_give_the_same(request, monkeypatch):
    graph, events = distgpu.knn_graph(X, 8), Events()
    model, from_graph = HDBSCAN().fit(X), outcome(HDBSCAN().fit(graph))
    expected = [*outcome(model), model.predict(X + 0.1)]
    request.getfixturevalue("client")
    monkeypatch.setattr("distgpu.runtime.placement._sending_seconds", lambda job: 0)
    with progress.listening(events.append):
        model.fit(rows := da.from_array(X, (500, -1)))
    assert_same_arrays([*outcome(model), np.asarray(model.predict(rows + 0.1))], expected)
    assert events.worker_counts[0] == 3
    graph.indices, graph.distances = da.from_array(graph.indices), da.from_array(graph.distances)
    assert_same_arrays(outcome(HDBSCAN().fit(graph)), from_graph)


def test_a_failed_fit_resumes_from_its_checkpoint(backend, monkeypatch, tmp_path):
    model, expected = HDBSCAN(checkpoint=tmp_path), outcome(HDBSCAN().fit(X))
    with monkeypatch.context() as patch, dask.config.set({"distgpu.snapshot-share": 1e12}):
        patch.setattr(Bridges, "find", None)
        with pytest.raises(TypeError):
            model.fit(X)
    monkeypatch.setattr("distgpu.hdbscan.sources.Builder", None)
    assert_same_arrays(outcome(model.fit(X)), expected)


def test_graphs_with_the_same_distances_share_no_snapshot(tmp_path):
    graph = distgpu.knn_graph(X[:30], 4)
    other = distgpu.Graph(graph.parameters, {}, [graph.distances, (graph.indices + 1) % 30])
    with dask.config.set({"distgpu.snapshot-share": 1e12}):
        model = HDBSCAN(checkpoint=tmp_path).fit(graph).fit(other)
    assert_same_arrays(outcome(model), outcome(HDBSCAN().fit(other)))


@pytest.mark.parametrize("kind", ["euclidean", "manhattan", "precomputed", "graph"])
def test_the_least_memory_is_enough_and_less_is_refused(kind):
    with dask.config.set({"distgpu.backend": "cpu"}):
        data = distgpu.pairwise_distances(X, metric="l1") if kind == "precomputed" else X
        data = distgpu.knn_graph(X, 30) if kind == "graph" else data
        expected = outcome(model := HDBSCAN(metric=kind.replace("graph", "l2")).fit(data))
        least = preview(model.jobs_for_fit(data)[0])["this process"][1].least_bytes
        with limited(least), measuring() as peak:
            model.fit(data)
        assert peak[0] <= least
        assert_same_arrays(outcome(model), expected)
        with limited(least // 2), pytest.raises(MemoryError):
            model.fit(data)
