"""Scores, predictions and memberships are the hdbscan package's, and outlast saving."""

import pickle

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distgpu
from distgpu import HDBSCAN
from tests.hdbscan.helpers import outcome, patches
from tests.oracles import assert_same_arrays
from tests.workflow.helpers import read_record, write_array, write_workflow

ROWS = patches(500, 3)
X, NEW = ROWS[:400], ROWS[400:]


def answers(package, model, new=NEW):
    soft = package.membership_vector(model, new), package.all_points_membership_vectors(model)
    return [np.asarray(array) for array in (*package.approximate_predict(model, new), *soft)]


@pytest.mark.parametrize("method", ["eom", "leaf"])
@pytest.mark.parametrize("min_samples", [2, 6])
def test_all_is_as_in_the_hdbscan_package(backend, method, min_samples):
    hdbscan = pytest.importorskip("hdbscan")
    options = {"min_cluster_size": 8, "cluster_selection_method": method}
    ours = HDBSCAN(min_samples=min_samples, **options).fit(X)
    theirs = hdbscan.HDBSCAN(min_samples=min_samples - 1, algorithm="generic", **options).fit(X)
    heights = theirs.single_linkage_tree_.to_numpy()[:, 2]
    assert_allclose(ours.minimum_spanning_tree_[:, 2], heights)
    if min_samples > 2:  # It gets our tree, since it settles ties in another way.
        theirs._condensed_tree, theirs.labels_ = ours.condensed_tree_, ours.labels_
    theirs.generate_prediction_data()
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.outlier_scores_, theirs.outlier_scores_, atol=1e-9)
    for own, other in zip(answers(distgpu.hdbscan, ours), answers(hdbscan, theirs), strict=True):
        assert_allclose(own, other, atol=1e-5)


def test_with_no_clusters_all_is_noise():
    labels, probabilities, new, fitted = answers(distgpu.hdbscan, HDBSCAN(300, 5).fit(X))
    assert (set(labels), set(probabilities)) == ({-1}, {0})
    assert (new.shape, fitted.shape) == ((100, 0), (400, 0))


def test_lazy_saved_and_pickled_models_answer_alike(backend, tmp_path):
    model = HDBSCAN(8, metric="correlation", store_centers="centroid").fit(X)
    expected = outcome(model) + answers(distgpu.hdbscan, model)
    lazy = HDBSCAN(8, metric="correlation").fit(da.from_array(X, ((0, 150, 250), -1)))
    model.save(tmp_path / "model")
    loaded = distgpu.load(tmp_path / "model")
    assert_array_equal(loaded.centroids_, model.centroids_)
    for other in lazy, loaded, pickle.loads(pickle.dumps(loaded)):
        found = answers(distgpu.hdbscan, other, da.from_array(NEW, (30, -1)))
        assert_same_arrays(outcome(other) + found, expected)


def test_bfloat16_rows_are_saved(tmp_path):
    model = HDBSCAN(8).fit(X.astype(ml_dtypes.bfloat16))
    model.save(tmp_path / "model")
    assert_array_equal(distgpu.load(tmp_path / "model").predict(NEW), model.predict(NEW))


@pytest.mark.parametrize("order", ["C", "F"])
def test_rows_that_change_after_the_fit_are_refused(backend, tmp_path, order):
    model = HDBSCAN(8).fit(rows := X.copy(order))
    expected = model.predict(NEW)
    rows[-1, -1] += 1
    for call, *arguments in (
        (model.predict, NEW),
        (model.membership_vector, NEW),
        (model.all_points_membership_vectors,),
        (model.save, tmp_path / "model"),
    ):
        with pytest.raises(ValueError, match="changed in place"):
            call(*arguments)
    rows[:] = X
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(NEW), expected)


def test_workflow_steps(tmp_path):
    write_array(tmp_path / "rows.zarr", X)
    steps = [
        {"name": "groups", "run": "hdbscan", "data": "rows.zarr", "parquet": "groups"},
        {"name": "again", "run": "predict", "model": "$groups", "data": "rows.zarr"},
        {"name": "graph", "run": "knn_graph", "data": "rows.zarr", "k": 9},
        {"name": "linked", "run": "hdbscan", "data": "$graph"},
        {
            "name": "none",
            "run": "hdbscan",
            "data": "$graph",
            "min_cluster_size": 300,
            "min_samples": 2,
        },
    ]
    results, model = distgpu.run(write_workflow(tmp_path, *steps)), HDBSCAN().fit(X)
    assert_same_arrays(outcome(results["groups"]), outcome(model))
    assert_array_equal(results["again"], model.predict(X))
    assert_same_arrays(outcome(results["linked"]), outcome(model.fit(distgpu.knn_graph(X, 9))))
    assert read_record(tmp_path / "out")["steps"][-1]["sizes"]["noise"] == len(X)
