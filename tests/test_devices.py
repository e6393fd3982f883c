"""Choosing a backend, device arrays, and the two backends' agreement."""

import sys

import dask.array as da
import dask.config
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import distgpu
from benchmarks.benchdata import embeddings
from distgpu.backend import select
from distgpu.backend.cpu.device import thread_count
from distgpu.backend.metrics import METRICS
from tests.conftest import needs_gpu
from tests.oracles import assert_same_arrays, assert_same_fit, gaussian, true_matrix

X = embeddings(np, 5000, 128)
CURE = r"pip install.*cuda1.*DASK_DISTGPU__BACKEND=cpu"


@pytest.fixture
def broken_gpu(monkeypatch):
    """The driver reports a GPU, and its libraries cannot be imported."""
    monkeypatch.setattr(select, "count_gpus", lambda: 1)
    monkeypatch.setitem(sys.modules, "distgpu.backend.gpu", None)
    select.get_backend.cache_clear()


@pytest.mark.parametrize("setting", ["auto", "gpu"])
def test_an_unusable_gpu_is_an_error_with_the_cure(broken_gpu, setting):
    with dask.config.set({"distgpu.backend": setting}):
        for call in (distgpu.KMeans().fit, lambda rows: distgpu.nearest(rows, rows)):
            with pytest.raises(select.DeviceError, match=CURE):
                call(X)


def test_the_cpu_can_be_chosen_beside_an_unusable_gpu(broken_gpu):
    with dask.config.set({"distgpu.backend": "cpu"}):
        assert distgpu.nearest(X[:3], X)[1].tolist() == [0, 1, 2]


@pytest.mark.skipif(select.count_gpus() > 0, reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_no_worker_has(client):
    with dask.config.set({"distgpu.backend": "gpu"}):
        for rows in (X, da.from_array(X)):
            with pytest.raises(select.DeviceError, match=f"finds no GPU.*{CURE}"):
                distgpu.nearest(rows, X[:3])


@pytest.mark.parametrize("width", [3, 128])
def test_cpu_threads_follow_the_blas_limit_and_change_no_bit(width):
    rows, fits = gaussian(40_000, width), []
    for threads in (1, 3):
        with threadpool_limits(threads), dask.config.set({"distgpu.backend": "cpu"}):
            assert thread_count() == threads
            fits.append(distgpu.KMeans(30, max_iter=3).fit(rows))
    assert_same_fit(*fits)


def on_both_backends(call):
    for name in ("gpu", "cpu"):
        with dask.config.set({"distgpu.backend": name}):
            result = call()
        yield result


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "metric"),
    [*((np.float32, metric) for metric in METRICS), (float, "cosine"), (np.int8, "euclidean")],
)
def test_nearest_has_the_same_bits_on_both_backends(dtype, metric):
    rows = (X * 20).astype(dtype)
    assert_same_arrays(*on_both_backends(lambda: distgpu.nearest(rows[300:], rows[:300], metric)))


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "options", "weights"),
    [
        (np.float32, {}, None),
        (np.float32, {"metric": "cosine", "balanced": True}, np.abs(X[:, 0])),
        (np.float64, {"init": np.repeat(X[:32], 2, axis=0)}, np.abs(X[:, 0])),
        (np.float16, {"init": "random"}, None),
    ],
)
def test_kmeans_has_the_same_bits_on_both_backends(dtype, options, weights):
    def fit():
        return distgpu.KMeans(64, **options).fit(X.astype(dtype), sample_weight=weights)

    assert_same_fit(*on_both_backends(fit))


class Exposing:
    """An array from another library, known by one protocol alone."""

    def __init__(self, array, *attributes):
        self.array = array
        vars(self).update({name: getattr(array, name) for name in attributes})


@needs_gpu
@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: array,
        lambda array: array.T.copy().T,
        lambda array: array.repeat(2, axis=0)[::2],
        lambda array: Exposing(array, "__dlpack__", "__dlpack_device__"),
        lambda array: Exposing(array, "__cuda_array_interface__"),
    ],
    ids=["cupy", "fortran", "strided", "dlpack", "array interface"],
)
def test_device_arrays_give_device_results(backend, wrap, tmp_path):
    import cupy

    rows, init, weights = (wrap(cupy.asarray(a)) for a in (X, X[:9], np.abs(X[:, 0])))
    model = distgpu.KMeans(9, init=init, max_iter=3).fit(rows, sample_weight=weights)
    expected = distgpu.KMeans(9, init=X[:9], max_iter=3).fit(X, sample_weight=np.abs(X[:, 0]))
    found = model.labels_, model.predict(rows), model.transform(rows), *distgpu.nearest(rows, init)
    assert all(isinstance(part, cupy.ndarray) for part in found)
    assert_same_arrays(
        found, (*[expected.labels_] * 2, expected.transform(X), *distgpu.nearest(X, X[:9]))
    )
    model.save(tmp_path / "model")
    assert_same_fit(distgpu.load(tmp_path / "model"), expected)


@needs_gpu
def test_a_device_array_stays_in_this_process(client):
    import cupy

    rows = gaussian(2000)
    found = distgpu.nearest(cupy.asarray(rows), rows[:9])
    assert all(isinstance(part, cupy.ndarray) for part in found)
    assert_same_arrays(found, distgpu.nearest(rows, rows[:9]))


@needs_gpu
def test_the_last_of_more_than_2_to_the_31_values_are_as_right_as_the_first():
    import cupy

    count, centres = 12_500_000, gaussian(64, 256) * 4
    own = cupy.arange(count) * len(centres) // count  # the last clusters lie wholly past 2^31
    rows, random = cupy.empty((count, 256), np.float32), cupy.random.default_rng(0)
    for start in range(0, count, 500_000):
        block = slice(start, start + 500_000)
        noise = random.standard_normal(rows[block].shape, dtype=np.float32)
        rows[block] = cupy.asarray(centres)[own[block]] + noise
    ends = np.r_[:500, count - 500 : count]
    end_rows = rows[cupy.asarray(ends)].get()

    for method in ("fused", "split"):
        distances, indices = distgpu.nearest(rows, centres, method=method)
        assert (indices == own).all()
        truth = true_matrix(end_rows, centres, "euclidean").min(axis=1)
        assert_allclose(distances.get()[ends], truth, rtol=1e-5)

    model = distgpu.KMeans(64, init=centres, max_iter=3, tol=0).fit(rows)
    assert (model.labels_ == own).all()
    sizes = model.cluster_sizes_
    assert_array_equal(sizes, np.bincount(own.get()))
    for label, members in ((0, rows[: sizes[0]]), (-1, rows[-sizes[-1] :])):
        assert_allclose(model.cluster_centers_[label], members.get().mean(0, float), rtol=1e-6)
    truth = true_matrix(end_rows, model.cluster_centers_, "euclidean").min(axis=1)
    assert_allclose(model.distances_.get()[ends], truth, rtol=1e-5)
    assert model.inertia_ == pytest.approx(np.square(model.distances_.get(), dtype=float).sum())

    del rows, model
    cupy.get_default_memory_pool().free_all_blocks()
