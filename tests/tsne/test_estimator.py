"""`TSNE` as its users meet it."""

import os
import pickle

import dask.array as da
import dask.config
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal
from sklearn.manifold import trustworthiness
from sklearn.utils.estimator_checks import parametrize_with_checks

import distgpu
from benchmarks.benchdata import blobs
from distgpu import TSNE
from distgpu.runtime import progress
from distgpu.runtime.jobs import preview
from distgpu.tsne.descent import Descent
from tests.faults import traps
from tests.faults.fleet import Fleet
from tests.faults.jobs import SETTINGS, Events
from tests.oracles import gaussian, store
from tests.peaks import measuring
from tests.shelved_jobs import limited
from tests.workflow.helpers import read_record, write_array, write_workflow
from workflows.prepare_data import load_fashion_mnist

slow = pytest.mark.skipif(not os.getenv("DISTGPU_SLOW_TESTS"), reason="takes many seconds")

X, CLASSES = blobs(np, 150, 8, 4)
QUICK = {"perplexity": 5, "max_iter": 300, "method": "exact"}


def quick(**options):
    return TSNE(**QUICK | options)


@pytest.mark.parametrize("method", ["fft", "barnes_hut", "exact"])
def test_neighbours_stay_together(backend, method):
    model = TSNE(perplexity=10, max_iter=400, method=method).fit(X)
    layout = model.embedding_
    assert (layout.dtype, model.n_iter_, model.learning_rate_) == (np.float32, 399, 50)
    assert trustworthiness(X, layout) > 0.96
    assert_array_equal(CLASSES[distgpu.knn_graph(layout, 1).indices[:, 0]], CLASSES)
    assert 0.1 < model.kl_divergence_ < 0.6


def test_a_graph_stands_for_the_rows_and_starts_at_random(backend):
    options = {"method": "fft", "min_grad_norm": 1e9}
    expected = quick(init="random", **options).fit_transform(X)
    graph = distgpu.knn_graph(X, 30)
    assert_array_equal(quick(**options).fit_transform(graph), expected)
    assert (quick(random_state=1, **options).fit_transform(graph) != expected).all()


def test_the_two_early_stops(backend):
    assert quick(min_grad_norm=1e9).fit(X).n_iter_ == 99
    assert (
        quick(learning_rate=1e-30, n_iter_without_progress=60, max_iter=999).fit(X).n_iter_ == 399
    )


@pytest.mark.parametrize("method", ["fft", "barnes_hut", "exact"])
def test_equal_rows_give_a_finite_layout(backend, method):
    for rows in np.zeros((80, 3), np.float32), X[np.arange(-60, 20).clip(0)], X[:2]:
        model = quick(method=method, perplexity=1.5, max_iter=250).fit(rows)
        assert np.isfinite(model.embedding_).all()
        assert np.isfinite(model.kl_divergence_)


def test_files_and_workers_change_no_bit(client, tmp_path):
    rows, model = gaussian(700, 5), quick(method="fft", min_grad_norm=1e9)
    expected = model.fit_transform(rows)
    for lazy in store(tmp_path / "rows", rows), da.from_array(rows, ((0, 300, 400), (2, 3))):
        assert_array_equal(model.fit_transform(lazy).compute(), expected)


def test_a_failed_fit_resumes_but_only_from_its_own_start(backend, monkeypatch, tmp_path):
    start, one_round, steps = gaussian(len(X), 2), Descent.round, []
    expected, other = (quick(init=own).fit_transform(X) for own in (start, -start))

    def failing_once(descent, layout):
        steps.append(layout.steps)
        if len(steps) == 6:
            raise ZeroDivisionError
        return one_round(descent, layout)

    monkeypatch.setattr(Descent, "round", failing_once)
    with dask.config.set({"distgpu.snapshot-share": 1e12}), pytest.raises(ZeroDivisionError):
        quick(init=start, checkpoint=tmp_path).fit(X)
    assert_array_equal(quick(init=start, checkpoint=tmp_path).fit_transform(X), expected)
    assert steps[5:] == [250, 250]
    assert_array_equal(quick(init=-start, checkpoint=tmp_path).fit_transform(X), other)


@pytest.mark.parametrize(("method", "count"), [("fft", 1500), ("exact", 300)])
def test_the_peak_is_within_the_plan_and_less_is_refused_at_once(method, count):
    rows, events = gaussian(count, 2), []
    model = quick(method=method, init=14 * rows, learning_rate=1e-9, min_grad_norm=1e9)
    with dask.config.set({"distgpu.backend": "cpu"}):
        graph = distgpu.knn_graph(rows, 16 if method == "fft" else count - 1)
        least = preview(model.fit(graph).jobs_for_fit(graph)[0])["this process"][1].least_bytes
        with limited(least), measuring() as peak:
            model.fit(graph)
        assert peak[0] <= least
        refusal = pytest.raises(MemoryError, match="on one device")
        with limited(least - 1), progress.listening(events.append), refusal:
            model.fit(rows)
    assert not events


def test_saved_and_pickled(tmp_path):
    model = quick(init=gaussian(len(X), 2), perplexity=np.float32(5)).fit(X)
    model.save(tmp_path / "map")
    loaded = distgpu.load(tmp_path / "map")
    for twin in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_array_equal(twin.embedding_, model.embedding_)
        assert (twin.kl_divergence_, twin.perplexity) == (model.kl_divergence_, 5)
        assert twin.get_feature_names_out().tolist() == ["tsne0", "tsne1"]


def test_a_workflow_step(tmp_path):
    write_array(tmp_path / "rows.zarr", X)
    step = QUICK | {"run": "tsne", "data": "rows.zarr"}
    steps = [
        {"name": "graph", "run": "knn_graph", "data": "rows.zarr", "k": 16},
        step | {"name": "first"},
        step | {"name": "again", "data": "$graph", "init": "$first.embedding"},
    ]
    results, first = distgpu.run(write_workflow(tmp_path, *steps)), quick().fit_transform(X)
    again = quick(init=first).fit(distgpu.knn_graph(X, 16))
    assert_array_equal(results["again"].embedding_, again.embedding_)
    (curve,) = read_record(tmp_path / "out")["steps"][2]["convergence"]
    assert curve["values"][-1] == again.kl_divergence_


def with_nan(rows):
    return np.where(np.arange(len(rows))[:, None] == 7, np.float32("nan"), rows)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"perplexity": 150}, X, "perplexity=150 needs more rows .* n_samples=150"),
        ({"perplexity": 0}, X, "perplexity must be a number above 0"),
        ({"n_components": 4, "method": "fft"}, X, "needs method='exact'"),
        ({"angle": 2}, X, "angle must be a number from 0 to 1"),
        ({"max_iter": 249}, X, "max_iter must be"),
        ({"metric": "inner_product"}, X, "needs distances"),
        ({"metric": "precomputed"}, X, "must be square"),
        ({"metric_params": {"p": 3}}, X, "metric_params is not supported"),
        ({"init": "spectral"}, X, "init, if not an array, must be one of"),
        ({"init": X}, X, r"init has shape \(150, 8\)"),
        ({"init": with_nan(X[:, :2])}, X, "init has NaN or infinity in row 7"),
        ({"learning_rate": 1e20}, X, "Lower learning_rate"),
        ({}, X[:, :1], "n_features=1. Pass init='random'"),
        ({}, with_nan(X), "X has NaN or infinity in row 7"),
    ],
)
def test_bad_input(backend, options, rows, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(rows)


def test_bad_graphs():
    with pytest.raises(ValueError, match="perplexity=5 needs a graph with k=16"):
        quick().fit(distgpu.knn_graph(X, 15))
    graph = distgpu.knn_graph(X, 16)
    graph.indices[3, 3] = len(X)
    with pytest.raises(ValueError, match="a neighbour that is no row"):
        quick().fit(graph)


@slow
def test_the_worker_with_the_layout_may_die(tmp_path):
    model, events = quick(), Events()
    expected = model.fit_transform(X)
    with Fleet() as fleet:
        fleet.resize(2)
        fleet.client.run(
            traps.Trap(tmp_path, "distgpu.tsne.descent.Descent.round", traps.die, 3).set
        )
        with Client(fleet.address), dask.config.set(SETTINGS), progress.listening(events.append):
            assert_array_equal(model.fit_transform(store(tmp_path / "rows", X)).compute(), expected)
    assert events.setbacks


@slow
@parametrize_with_checks([TSNE(perplexity=2, max_iter=250)])
def test_scikit_learn_conventions(estimator, check):
    with dask.config.set({"distgpu.backend": "cpu"}):
        check(estimator)


@slow
def test_fashion_mnist(backend):
    rows = load_fashion_mnist("test")[0]
    layout = TSNE().fit_transform(rows)
    assert trustworthiness(rows[:4000].astype(float), layout[:4000], n_neighbors=15) > 0.983 - 0.005
