"""t-SNE's kernels, against the CPU backend."""

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Csr
from distgpu.backend.select import get_backend
from distgpu.backend.tsne import Motion, Pace
from distgpu.tsne.mesh import Convolution, mesh_over
from distgpu.tsne.repulsion import Repulsion
from tests.oracles import gaussian

FORMS = [(2, np.float32), (3, np.float64)]


def current():
    return get_backend(dask.config.get("distgpu.backend"))


def assert_close(results, roundings=100):
    for expected, found in zip(*results, strict=True):
        slack = roundings * np.finfo(expected.dtype).eps * abs(expected).max()
        assert_allclose(to_host(found), expected, rtol=0, atol=slack, strict=True)


@pytest.mark.parametrize(("n_axes", "dtype"), FORMS)
def test_attraction_over_rows_of_any_length(both, n_axes, dtype):
    lengths, positions = [0, 1, 128, 150, 3], gaussian(5, n_axes, dtype)
    weights = abs(gaussian(sum(lengths), 1, dtype)[:, 0]).clip(0.1) - dtype(0.1)
    arrays = np.cumsum([0, *lengths]), np.arange(len(weights), dtype=np.int32) % 5, weights

    def attract():
        backend = current()
        costs, matrix = backend.xp.empty(5, dtype), Csr(*map(backend.asarray, arrays))
        return backend.tsne.attract(matrix, backend.asarray(positions), costs), costs

    assert_close(both(attract))


@pytest.mark.parametrize(
    ("method", "count", "n_axes", "dtype"), [("barnes_hut", 37, *FORMS[0]), ("exact", 9, *FORMS[1])]
)
def test_repulsion_with_some_equal_points(both, method, count, n_axes, dtype):
    positions = 3 * gaussian(count, n_axes, dtype)
    positions[:3] = positions[3]
    ends = float(positions.min()), float(positions.max())
    assert_close(
        both(lambda: Repulsion(current(), method, 0.8)(current().asarray(positions), *ends))
    )


@pytest.mark.parametrize(("n_axes", "dtype"), [(2, np.float32), (1, np.float64)])
def test_the_mesh_is_the_same_in_any_order_of_the_points(both, n_axes, dtype):
    positions = 3 * gaussian(70, n_axes, dtype)
    mesh = mesh_over(float(positions.min()), float(positions.max()))

    def repel(points):
        return to_host(Convolution(current())(current().asarray(points), mesh))

    expected, found = both(repel, positions)
    assert_allclose(found, expected, atol=1e-4, strict=True)
    assert_array_equal(both(repel, positions[::-1].copy())[1], found[:, ::-1])


@pytest.mark.parametrize(("n_axes", "dtype"), FORMS)
def test_the_ends_show_a_nan(both, n_axes, dtype):
    positions = gaussian(2500, n_axes, dtype) + 9
    positions[-1, -1] = 2

    def ends():
        return current().tsne.ends(current().asarray(positions))

    assert both(ends) == [(2, positions.max())] * 2
    positions[7, 1] = np.nan
    assert not np.isfinite(both(ends)).all(axis=1).any()


@pytest.mark.parametrize(("n_axes", "dtype"), FORMS)
def test_a_step(both, n_axes, dtype):
    *state, attraction = (gaussian(300, n_axes, dtype, seed) for seed in range(4))
    repulsion = abs(gaussian(n_axes + 1, 300, dtype)) * np.array([[300]] * n_axes + [[1]], dtype)

    def move():
        backend = current()
        motion = Motion(*(backend.asarray(array.copy()) for array in state))
        forces = map(backend.asarray, (attraction, repulsion))
        return backend.tsne.move(motion, *forces, Pace(4.0, 0.5, 7.0)), *motion

    assert_close(both(move))
