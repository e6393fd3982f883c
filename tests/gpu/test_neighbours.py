"""The GPU finds the CPU's neighbours, at the same distances."""

import numpy as np
import pytest

import distgpu
from distgpu.backend.metrics import METRICS
from tests.gpu.test_kernels import near_ties
from tests.oracles import assert_same_arrays


@pytest.mark.parametrize("metric", METRICS)
def test_near_ties_in_several_tiles(both, metric, monkeypatch):
    monkeypatch.setattr("distgpu.distances.knn.SEARCH_BYTES", 100_000)
    queries, data = near_ties(20, rows=12, centres=150)
    queries[3], data[7], data[140] = 0, 0, data[5]
    assert_same_arrays(*both(distgpu.knn, queries, data, 4, metric))


def test_a_metric_that_no_product_screens(both):
    rows = np.random.default_rng(0).integers(0, 4, (40, 6)).astype(np.uint8)
    assert_same_arrays(*both(distgpu.knn, rows, rows[:25], 9, "manhattan"))
