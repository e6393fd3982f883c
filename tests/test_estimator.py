"""`KMeans` as an estimator: its methods, its copies and its saved form."""

import pickle
import shutil

import dask.array as da
import dask.config
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import distgpu
from distgpu import KMeans
from distgpu.formats.saved import write_result
from distgpu.runtime import progress
from tests.oracles import assert_same_arrays, assert_same_fit, gaussian, store, true_matrix

X, NEW = gaussian(500), gaussian(200, seed=1)


@parametrize_with_checks(
    [KMeans(3, max_iter=5)],
    expected_failed_checks=lambda model: {
        "check_sample_weight_equivalence_on_dense_data": "seeding draws rows, not their copies"
    },
)
def test_scikit_learn_conventions(estimator, check):
    # These use a dozen widths and test no kernel, so a GPU would only compile.
    with dask.config.set({"distgpu.backend": "cpu"}):
        check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_new_rows_are_measured_against_the_centres(backend, metric, dtype):
    model, rows, weights = KMeans(7, metric).fit(X), NEW.astype(dtype), np.linspace(0, 3, 200)
    truth, matrix = true_matrix(rows, model.cluster_centers_, metric), model.transform(rows)
    assert matrix.dtype == dtype
    assert_allclose(matrix, truth, rtol=1e-6, atol=1e-6 * (metric == "cosine"))
    assert_array_equal(model.predict(rows), matrix.argmin(axis=1))
    costs = truth.min(axis=1) ** (2 if metric == "euclidean" else 1)
    assert model.score(rows) == pytest.approx(-costs.sum())
    assert model.score(rows, sample_weight=weights) == pytest.approx(-costs @ weights)


def test_the_fitted_rows_measure_as_they_were_fitted(backend):
    model = KMeans(7).fit(X)
    assert model.score(X) == -model.inertia_
    assert_same_arrays(
        (model.predict(X), KMeans(7).fit_predict(X), KMeans(7).fit_transform(X).min(axis=1)),
        (model.labels_, model.labels_, model.distances_),
    )


def test_a_lazy_transform_over_many_blocks(backend, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.runtime.memory.CHUNK_BYTES", 7 * 64)
    model, spoiled = KMeans(7).fit(X), X.copy()
    spoiled[333] = np.nan
    for rows in (store(tmp_path / "x", X), da.from_array(X, chunks=((0, 200, 300), (2, 1)))):
        assert_same_arrays([model.transform(rows)], [model.transform(X)])
    with pytest.raises(ValueError, match="row 333"):
        model.transform(da.from_array(spoiled)).compute()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "cosine", "init": "random", "n_init": "auto", "balanced": True, "tol": 0},
        {"init": X[:8]},
        {"init": X[:8].astype("bfloat16")},
        {"n_clusters": np.int64(3), "tol": np.float32(0.5), "balanced": np.True_},
    ],
    ids=["defaults", "options", "centres", "bfloat16 centres", "numpy scalars"],
)
def test_saving_pickling_and_cloning_keep_the_model(backend, options, tmp_path):
    model = KMeans(**options).fit(X)
    model.save(tmp_path / "model")
    loaded = distgpu.load(tmp_path / "model")
    for copy in (loaded, pickle.loads(pickle.dumps(model)), clone(loaded).fit(X)):
        assert_same_fit(copy, model)
        assert_array_equal(copy.predict(NEW), model.predict(NEW))
        np.testing.assert_equal(copy.get_params(), model.get_params())


def test_a_saved_model_is_plain_zarr(backend, tmp_path):
    model = KMeans().fit(X)
    model.save(tmp_path / "model")
    group = zarr.open_group(tmp_path / "model", mode="r")
    for name in ("cluster_centers", "cluster_sizes", "labels", "distances"):
        assert_array_equal(group[name][:], getattr(model, f"{name}_"), strict=True)


def test_a_loaded_model_can_be_saved_over_itself(backend, tmp_path):
    model = KMeans().fit(X)
    model.save(tmp_path / "model")
    loaded = distgpu.load(tmp_path / "model")
    loaded.save(tmp_path / "model")
    assert_same_fit(loaded, model)


def test_a_pickle_outlives_the_saved_files(backend, tmp_path):
    model = KMeans().fit(X)
    model.save(tmp_path / "model")
    pickled = pickle.dumps(distgpu.load(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert_same_fit(pickle.loads(pickled), model)


def test_a_model_is_saved_after_the_file_of_its_first_centres_is_gone(backend, tmp_path):
    model = KMeans(init=store(tmp_path / "init", X[:8])).fit(X)
    shutil.rmtree(tmp_path / "init")
    model.save(tmp_path / "model")
    assert_array_equal(distgpu.load(tmp_path / "model").init, X[:8])


def test_a_random_state_object_seeds_the_fit_and_is_not_saved(backend, tmp_path):
    first, again = (KMeans(random_state=np.random.RandomState(5)).fit(X) for _ in range(2))
    assert_same_fit(again, first)
    first.save(tmp_path / "model")
    assert distgpu.load(tmp_path / "model").random_state is None


def test_column_names_are_saved_and_checked(backend, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    KMeans().fit(frame).save(tmp_path / "model")
    loaded = distgpu.load(tmp_path / "model")
    assert_array_equal(loaded.predict(frame), loaded.labels_)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[["b", "a", "c"]])


def test_load_refuses_what_is_not_a_model(tmp_path):
    with write_result(tmp_path / "labels", "predict", {}, {}) as writer:
        writer.put("labels", np.arange(3))
    with pytest.raises(ValueError, match=r"not a model.*\(labels\)"):
        distgpu.load(tmp_path / "labels")
    with pytest.raises(ValueError, match="not a saved distgpu result"):
        distgpu.load(store(tmp_path / "x", X))


def test_a_fit_reports_its_place_and_every_round(backend):
    events = []
    with progress.listening(events.append):
        KMeans(max_iter=3, tol=0).fit(X)
    assert events[0].devices.startswith("this process")
    assert [event[:3] for event in events[-3:]] == [("rounds", done, 3) for done in (1, 2, 3)]


def test_set_params_leaves_a_fitted_model_as_it_is(tmp_path):
    X = gaussian(300) + 2
    model = KMeans(5).fit(X).set_params(metric="cosine", n_clusters=9)
    assert_array_equal(model.predict(X), model.labels_)
    model.save(tmp_path / "model")
    assert distgpu.load(tmp_path / "model").get_params() == KMeans(5).get_params()
