"""Every form of input gives what a plain NumPy array gives."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal

import distgpu
from tests.oracles import assert_same_arrays, assert_same_fit, gaussian, store

X = gaussian(600)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(rows, path):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


def memory_mapped(rows, path):
    np.save(path.with_suffix(".npy"), rows)
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


def unaligned(rows, path):
    return np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


def unknown_chunks(rows, path):
    padded = da.from_array(np.concatenate([rows, rows]), chunks=250)
    return padded[da.arange(len(padded), chunks=250) < len(rows)]


IN_MEMORY = {
    "fortran": lambda rows, path: np.asfortranarray(rows),
    "strided": lambda rows, path: np.repeat(rows, 2, axis=-1)[..., ::2],
    "reversed": lambda rows, path: rows[::-1].copy()[::-1],
    "big-endian": lambda rows, path: rows.astype(rows.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "memmap": memory_mapped,
    "masked, with nothing masked": lambda rows, path: np.ma.array(rows),
    "dlpack": lambda rows, path: OnlyDLPack(rows),
    "pandas": lambda rows, path: pd.DataFrame(rows) if rows.ndim == 2 else pd.Series(rows),
}
LAZY = {
    "dask": lambda rows, path: da.from_array(rows, chunks=77),
    "dask by columns": lambda rows, path: da.from_array(rows, chunks=(-1, 1)[: rows.ndim]),
    "dask of unknown chunks": unknown_chunks,
    "dask big-endian": lambda rows, path: da.from_array(IN_MEMORY["big-endian"](rows, path)),
    "path": lambda rows, path: store(path, rows),
    "string": lambda rows, path: str(store(path, rows, zarr_format=2)),
    "zarr": lambda rows, path: zarr.open_array(store(path, rows)),
    "zarr in memory": lambda rows, path: zarr.array(rows),
    "dataset": lambda rows, path: distgpu.open(store(path, np.concatenate([rows[:3], rows])))[3:],
}
FORMS = IN_MEMORY | LAZY


@pytest.mark.parametrize("form", FORMS)
def test_nearest_takes_any_form(backend, form, tmp_path):
    found = distgpu.nearest(FORMS[form](X, tmp_path / "x"), FORMS[form](X[:9], tmp_path / "y"))
    assert all(isinstance(part, da.Array if form in LAZY else np.ndarray) for part in found)
    assert_same_arrays(found, distgpu.nearest(X, X[:9]))


@pytest.mark.parametrize("form", FORMS)
def test_kmeans_takes_any_form(backend, form, tmp_path):
    plain = {"x": X, "init": X[:4], "weights": np.abs(X[:, 0])}
    rows, init, weights = (FORMS[form](array, tmp_path / name) for name, array in plain.items())
    model = distgpu.KMeans(4, init=init, max_iter=3).fit(rows, sample_weight=weights)
    expected = distgpu.KMeans(4, init=X[:4], max_iter=3).fit(X, sample_weight=plain["weights"])
    assert_same_fit(model, expected)
    per_row = model.labels_, model.predict(rows), model.transform(rows)
    assert all(isinstance(part, da.Array if form in LAZY else np.ndarray) for part in per_row)
    assert_same_arrays(per_row, (expected.labels_, expected.labels_, expected.transform(X)))
    assert model.score(rows, sample_weight=weights) == -expected.inertia_


@pytest.mark.parametrize(
    "dtype", [bool, np.int16, np.uint16, np.int32, np.int64, np.uint64, np.longdouble, object]
)
def test_other_numbers_count_as_float64(backend, dtype):
    rows = np.abs(X * 2).astype(int).astype(dtype)
    doubles = rows.astype(float)
    assert_same_arrays(distgpu.nearest(rows, rows[:9]), distgpu.nearest(doubles, doubles[:9]))
    assert_same_fit(distgpu.KMeans(3).fit(rows), distgpu.KMeans(3).fit(doubles))


def test_nested_lists_count_as_float64(backend):
    distances, indices = distgpu.nearest([[0, 0, 0], [9, 4, 0]], ((0, 1, 0), (6.0, 0, 0)))
    assert_array_equal(distances, np.array([1.0, 5.0]), strict=True)
    assert indices.tolist() == [0, 1]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_inputs_are_left_as_they_were(backend, metric):
    rows, init, weights = X.copy(), X[:4].copy(), np.full(len(X), 3, np.float32)
    distgpu.nearest(rows, init, metric)
    distgpu.KMeans(4, metric, init).fit(rows, sample_weight=weights).transform(rows)
    assert_same_arrays((rows, init), (X, X[:4]))
    assert (weights == 3).all()


def test_a_dataset_slices_like_an_array(tmp_path):
    dataset = distgpu.open(store(tmp_path / "x", X))
    assert (dataset.shape, dataset.dtype, len(dataset)) == (X.shape, X.dtype, len(X))
    for rows in (slice(None), slice(290, 310), slice(-5, None), slice(9, 3), slice(500, 9999)):
        assert_same_arrays((dataset[rows], dataset[rows].to_dask(7)), (X[rows], X[rows]))
    assert_array_equal(dataset[100:][50:60], X[150:160])
    assert_array_equal(dataset[::2], X[::2])
