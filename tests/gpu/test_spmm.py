"""The sparse product on both backends, against SciPy."""

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Csr
from distgpu.backend.select import get_backend
from tests.oracles import gaussian


def product(matrix, x, **terms):
    backend = get_backend(dask.config.get("distgpu.backend"))
    arrays = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data
    terms = {name: backend.asarray(term) for name, term in terms.items()}
    return to_host(backend.spmm(Csr(*map(backend.asarray, arrays)), backend.asarray(x), **terms))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_of_any_length_and_strips_of_any_width(both, dtype):
    dense = gaussian(6, 100, dtype) * (np.arange(100) < np.array([[0, 1, 16, 33, 100, 0]]).T)
    matrix, x = sparse.csr_array(dense), gaussian(100, 44, dtype, seed=1)
    less, plus, (factors,) = (gaussian(n, 44, dtype, seed) for seed, n in enumerate([6, 6, 1]))
    expected, slack = dense.astype(float) @ x, 100 * np.finfo(dtype).eps
    for found in both(product, matrix, x, less=less, plus=plus, factors=factors):
        assert_allclose(found, expected - less + plus * factors, atol=slack)
    for whole, part in zip(
        both(product, matrix, x), both(product, matrix[2:], x[:, 36:]), strict=True
    ):
        assert_allclose(whole, expected, atol=slack)
        assert_array_equal(part, whole[2:, 36:], strict=True)
