"""The SVM solver's kernels on both backends."""

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

from distgpu import SVC
from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import SQEUCLIDEAN, Finish
from distgpu.backend.precision import FLOAT32
from distgpu.backend.protocol import Csr
from distgpu.backend.select import get_backend
from distgpu.backend.svm import WorkingSet
from distgpu.backend.terms import radial
from tests.oracles import gaussian


def current():
    backend = get_backend(dask.config.get("distgpu.backend"))
    return backend, backend.svm


def test_a_line_is_the_same_in_any_company(both):
    X = gaussian(20, 70)
    X[3], X[4] = X[9], X[9] + 1e-3

    def lines():
        backend, operations = current()
        rows = backend.prepare(backend.asarray(X), SQEUCLIDEAN, FLOAT32)
        gram = operations.Gram(rows, SQEUCLIDEAN, Finish(radial, 0.01, 0, 0), 3)
        return [to_host(gram.lines(backend.asarray(np.array(ids)))) for ids in ([19, 0, 9], [9])]

    for several, (alone,) in both(lines):
        assert_allclose(several, rbf_kernel(X.astype(float), gamma=0.01)[[19, 0, 9]], rtol=1e-5)
        assert_array_equal(several[2], alone)


def test_long_sums_keep_what_float32_would_lose(both):
    lines, weights = gaussian(5, 150) * 1000, np.float32([0.3, 0, 0.7, -0.3, 1e-4])
    lines[1], slots = np.inf, np.int32([0, 1, 2, 0, 4])
    sums, shifts = np.array([gaussian(2, 150), gaussian(2, 150) * 1e-8]), np.float32([1, -2])
    terms = weights[[0, 2, 3, 4], None].astype(float) * lines[[0, 2, 0, 4]]
    expected = sums.sum(axis=0, dtype=float) + shifts[:, None]
    expected[1] += terms.sum(axis=0)

    def added():
        backend, operations = current()
        *given, there = map(backend.asarray, (sums, shifts, lines))
        matrix = Csr(*map(backend.asarray, (np.array([0, 0, 5]), slots, weights)))
        return to_host(operations.add_lines(*given, matrix, there))

    for found in both(added):
        assert_allclose(found.sum(axis=0, dtype=float), expected, rtol=0, atol=1e-9)
        assert_array_equal(found[0], expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_steps_are_the_same(both, dtype):
    lines = rbf_kernel(gaussian(12, 2)).astype(dtype)[::-1].copy()
    ids, errors = np.array([7, 2, 11, 0, 5, 8, 3]), gaussian(1, 12, dtype)[0]
    room = np.array([[0, -1, 0, -0.1, -9, 0, 0], [1, 0, 0.2, 9, 0, 0, 0.5]], dtype)

    def descended():
        backend, operations = current()
        members = WorkingSet(*map(backend.asarray, (ids, (11 - ids).astype(np.int32), room)))
        *given, barred = map(backend.asarray, (lines, errors, np.ones((2, 12), dtype)))
        return *map(to_host, operations.descend(members, *given, barred, 1e-4, 9)), to_host(barred)

    (changes, steps, barred), found = both(descended)
    assert 2 < steps < 9 and np.count_nonzero(changes) > 2
    for array, expected in zip(found, (changes, steps, barred), strict=True):
        assert_allclose(array, expected, atol=1e-5)


def test_a_whole_fit(both):
    X, y = gaussian(10, 2), np.arange(10) % 2
    expected = svm.SVC(tol=0.01).fit(X, y).decision_function(X)
    for found in both(lambda: SVC(tol=0.01).fit(X, y).decision_function(X)):
        assert_allclose(found, expected, atol=0.02)
