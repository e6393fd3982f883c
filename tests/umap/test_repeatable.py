"""Threads, workers, memory limits and faults change no bit of a layout."""

import dask.array as da
import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from distgpu import UMAP, Graph
from distgpu.runtime import progress
from distgpu.runtime.jobs import preview
from tests.oracles import gaussian
from tests.peaks import measuring
from tests.shelved_jobs import limited
from tests.spectral.helpers import graph_of

X, NEW = gaussian(600, 4), gaussian(600, 4, seed=1)


def test_threads_and_blocks_change_nothing_and_the_seed_does(monkeypatch):
    with threadpool_limits(1):
        expected = UMAP(n_epochs=12).fit(X)
        placed = expected.transform(NEW)
    monkeypatch.setattr("distgpu.backend.cpu.umap.blocks", lambda n, _: [(0, 77), (77, n)])
    monkeypatch.setattr("distgpu.umap.jobs.PLACED_LINKS", 3000)
    with threadpool_limits(3):
        assert_array_equal(UMAP(n_epochs=12).fit_transform(X), expected.embedding_)
        assert_array_equal(expected.transform(NEW), placed)
    assert (UMAP(n_epochs=12, random_state=1).fit_transform(X) != expected.embedding_).all()


def test_a_cluster_gives_the_same(client):
    labels = np.arange(600) % 3
    with dask.config.set({"distgpu.min-task-time": 1}):
        expected = UMAP(n_epochs=12).fit(X, labels)
    model = UMAP(n_epochs=12).fit(da.from_array(X, (250, -1)), da.from_array(labels))
    assert_array_equal(model.embedding_.compute(), expected.embedding_)
    assert_array_equal(model.transform(da.from_array(NEW)).compute(), expected.transform(NEW))
    assert_array_equal(model.transform(da.from_array(X)).compute(), expected.embedding_)
    assert (model.graph_ != expected.graph_).nnz == 0


def test_a_failed_fit_resumes_and_another_graph_does_not(backend, tmp_path):
    graph, events = graph_of(X, 14), []
    other = Graph(graph.parameters, {}, [graph.distances, np.roll(graph.indices, 1, axis=1)])
    expected = [UMAP(n_epochs=30).fit_transform(own) for own in (graph, other)]
    model = UMAP(n_epochs=30, checkpoint=tmp_path)

    def fail(event):
        if event == progress.Advanced("epochs", 20, 30):
            raise OSError

    with dask.config.set({"distgpu.snapshot-share": 1e12}):
        with progress.listening(fail), pytest.raises(OSError):
            model.fit(graph)
        with progress.listening(events.append):
            assert_array_equal(model.fit_transform(graph), expected[0])
    assert [event.done for event in events if event[0] == "epochs"] == [20, 30]
    assert_array_equal(model.fit_transform(other), expected[1])


def test_the_same_links_with_other_weights_share_no_snapshot(tmp_path):
    ids, distances = (np.arange(20)[:, None] + [1, 2, 3]) % 20, np.tile([1.0, 2, 3], (20, 1))
    graphs = [Graph({"metric": "l2"}, {}, [distances, own]) for own in (ids, np.roll(ids, 1, 1))]
    with dask.config.set({"distgpu.snapshot-share": 1e12}):
        found = [UMAP(4, n_epochs=3, checkpoint=tmp_path).fit_transform(own) for own in graphs]
    assert_array_equal(found[1], UMAP(4, n_epochs=3).fit_transform(graphs[1]))


@pytest.mark.parametrize(("k", "width"), [(30, 2), (4, 24)])
def test_the_peak_is_within_the_plan_and_less_is_refused(k, width):
    graph, model = graph_of(gaussian(3000, 6), k), UMAP(k + 1, width, n_epochs=1)
    with dask.config.set({"distgpu.backend": "cpu"}):
        least = preview(model.fit(graph).jobs_for_fit(graph)[0])["this process"][1].least_bytes
        with limited(least - 1), pytest.raises(MemoryError, match="3,000 rows, which must stay"):
            model.fit(graph)
        with limited(least), measuring() as peak:
            model.fit(graph)
        assert peak[0] <= least


def test_a_layout_that_is_too_large_is_refused_before_the_search(monkeypatch):
    monkeypatch.setattr("distgpu.neighbors.given.knn_graph", None)
    with limited(1 << 20), pytest.raises(MemoryError, match="This job needs at least"):
        UMAP().fit(gaussian(3000, 6))
