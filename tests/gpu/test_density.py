"""HDBSCAN's kernels give what the CPU's definitions do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from distgpu import HDBSCAN
from distgpu.backend.arrays import to_host
from distgpu.backend.density import NESTED, Edges, Exits, Partings
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.runtime.settings import backend_setting
from tests.hdbscan.helpers import outcome
from tests.oracles import assert_same_arrays, gaussian


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_operations(both, dtype):
    random = np.random.default_rng(0)
    weights = random.choice([0, 1e-40, 0.5, 2, np.inf], (150, 41), p=[0.01, 0.01, 0.1, 0.8, 0.08])
    ends, components = (
        random.integers(m, size=n, dtype="i4") for m, n in ((150, (150, 41)), (60, 150))
    )

    def run():
        backend = get_backend(resolve_backend(backend_setting()))
        density, here = backend.density, backend.asarray
        edges = Edges(here(ends), here(weights.astype(dtype)))
        lightest = density.lightest_edges(edges, here(components), 61)
        least = density.least_in_runs(here(gaussian(70, 41).astype(dtype)), here([0, 1, 36, 41]))
        return to_host(lightest), to_host(least)

    assert_same_arrays(*both(run))


@pytest.mark.parametrize(("dtype", "are_new"), [("f4", False), ("f4", True), ("f8", True)])
def test_memberships_at_ties_zeros_and_infinity(both, dtype, are_new):
    random = np.random.default_rng(0)
    levels = random.choice(np.float32([NESTED, 2, 3, np.inf]), (4, 37), p=[0.05, 0.1, 0.8, 0.05])
    levels[3], deaths = np.inf, np.float32([0, 1, 2, 0.5])
    partings = Partings(levels, np.arange(4), deaths, random.random(37, np.float32))
    exits = Exits(np.int32([0, 0, 1, 2, 2, 3]), np.array([0, 1, 2.5, 2, np.inf, 1], dtype))
    distances = abs(gaussian(6, 37)).astype(dtype)
    distances[1, [3, 35]], distances[2, 7] = 0, np.inf

    def run():
        backend = get_backend(resolve_backend(backend_setting()))
        given = (own._make(map(backend.asarray, own)) for own in (partings, exits))
        return to_host(backend.density.memberships(*given, backend.asarray(distances), are_new))

    expected, found = both(run)
    assert np.isfinite(expected).all() and expected.any()
    assert_allclose(found, expected, rtol=1e-5, atol=1e-30)


def test_a_fit_and_its_predictions(both, monkeypatch):
    monkeypatch.setattr("distgpu.hdbscan.jobs.SPARE_NEIGHBOURS", 1)
    X = (gaussian(12, 2) + np.arange(12)[:, None] % 2 * 9).astype(np.float32)

    def run():
        model = HDBSCAN(4, 3).fit(X)
        return [*outcome(model), *model.approximate_predict(X[:2])], model.membership_vector(
            X[:2] + 1
        )

    (exact, soft), (on_gpu, soft_on_gpu) = both(run)
    assert_same_arrays(on_gpu, exact)
    assert_allclose(soft_on_gpu, soft, atol=1e-4)
