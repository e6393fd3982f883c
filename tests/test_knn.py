"""Exact neighbours, against a stable sort of the whole matrix."""

import sys

import dask.config
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distgpu
from distgpu import knn
from distgpu.backend.cpu import tree_search
from distgpu.backend.metrics import DISTANCES, EUCLIDEAN, METRICS
from distgpu.backend.precision import FLOAT64
from distgpu.backend.protocol import Rows
from tests.matrix_oracles import true_distances
from tests.oracles import assert_same_arrays, backend_matrix, gaussian
from tests.peaks import measuring
from tests.test_pairwise import drawn

X = gaussian(3000, 11)


@pytest.mark.parametrize("metric", DISTANCES)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    counts=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    share=st.floats(0, 1),
    width=st.sampled_from([1, 7, 200]),
    scale=st.sampled_from([1e-12, 1, 1e12]),
    offset=st.sampled_from([0, 1e3]),
    dtype=st.sampled_from([np.float32, np.float64, np.float16, np.uint8]),
    room=st.sampled_from([30_000, 1 << 29]),
)
def test_each_metric(
    backend, monkeypatch, metric, seed, counts, share, width, scale, offset, dtype, room
):
    monkeypatch.setattr("distgpu.distances.knn.SEARCH_BYTES", room)
    both = drawn(seed, sum(counts), width, scale, offset, dtype, metric)
    queries, data, k = both[: counts[0]], both[counts[0] :], max(1, round(share * counts[1]))
    distances, indices = knn(queries, data, k, metric, p=3)
    sign = -1 if metric == "inner_product" else 1
    if metric in METRICS:
        reference = backend_matrix(backend, queries, data, metric)
        assert_array_equal(indices, np.argsort(sign * reference, axis=1, kind="stable")[:, :k])
        assert_array_equal(distances, np.take_along_axis(reference, indices, 1), strict=True)
        return
    truth, power = (
        true_distances(queries, data, metric, 3),
        1 + (metric in ("hellinger", "jensenshannon")),
    )
    is_absolute = metric in ("correlation", "hellinger", "jensenshannon", "kl_divergence")
    for expected in np.sort(truth)[:, :k], np.take_along_axis(truth, indices, 1):
        assert_allclose(distances**power, expected**power, rtol=1e-5, atol=5e-6 * is_absolute)
    assert (np.lexsort((indices, distances)) == np.arange(k)).all()
    assert all(len(set(row)) == k for row in indices)


@pytest.mark.parametrize("way", ["screen", "scan", "tree"])
@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    metric=st.sampled_from(list(METRICS)),
    k=st.sampled_from([1, 5, 70]),
    grid=st.sampled_from([1, 4, 1e6]),
    scale=st.sampled_from([1, 1e-22, 1e-42, 1e18, 1e-160, 1e130, 1e160]),
    is_sorted=st.booleans(),
)
def test_each_way_of_the_cpu_with_ties_and_crowds(
    monkeypatch, way, seed, metric, k, grid, scale, is_sorted
):
    cpu = "distgpu.backend.cpu"
    monkeypatch.setattr(f"{cpu}.scan_search.MOST_QUERIES", 12 * (way == "scan"))
    monkeypatch.setattr(f"{cpu}.tree_search.LEAST_QUERIES", 13 * (way != "tree"))
    monkeypatch.setattr(f"{cpu}.tree_search.LEAST_OTHERS", 1)
    monkeypatch.setattr(sys.modules[f"{cpu}.top_k"], "TILE_SCORES", 5000)
    both = np.rint(gaussian(4012, 2, float, seed) * grid) / grid + 0.5 * (seed % 2)
    both = (both * scale).astype("f4" if 1e-50 < scale < 1e30 else "f8")
    queries, data = both[:12], np.sort(both[12:], axis=0) if is_sorted else both[12:]
    with dask.config.set({"distgpu.backend": "cpu"}), np.errstate(all="ignore"):
        distances, indices = knn(queries, data, k, metric)
        reference = backend_matrix("cpu", queries, data, metric)
    costs = np.fmin(-reference if metric == "inner_product" else reference, np.inf)
    order = np.argsort(costs, axis=1, kind="stable")[:, :k]
    is_in_range = scale in (1, 1e130) or (metric in ("euclidean", "cosine") and scale != 1e-42)
    if is_in_range:
        assert_array_equal(indices, order)
    if is_in_range or metric != "inner_product":
        assert_array_equal(distances, np.take_along_axis(reference, order, 1))


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    ("metric", "scale"), [("sqeuclidean", 1e-25), ("sqeuclidean", 1e25), ("inner_product", 1e-25)]
)
def test_the_truly_nearest_are_found_where_their_distances_are_out_of_range(metric, scale, count):
    queries, data = X[:count] * np.float32(scale), X[20:] * np.float32(scale)
    with dask.config.set({"distgpu.backend": "cpu"}):
        found, expected = knn(queries, data, 3, metric), knn(X[:count], X[20:], 3, metric)
    assert_array_equal(np.sort(found[1]), np.sort(expected[1]))


def test_the_tree_is_spared_queries_that_are_about_as_far_from_many_rows():
    cloud = gaussian(1 << 14, 3, float)
    line, shell = cloud[:, :1].repeat(3, axis=1), cloud / np.linalg.norm(cloud, axis=1)[:, None]
    lattice = np.indices((32, 32, 16), float).reshape(3, -1).T

    def pays(queries, data):
        return tree_search.pays(Rows(queries, FLOAT64), Rows(data, FLOAT64), 10, EUCLIDEAN)

    assert all(pays(data, data) for data in (cloud, line, shell, lattice, np.sign(cloud)))
    assert not pays(cloud, line)
    assert not pays(cloud / 100, shell)
    assert not pays(cloud * 1e-200, cloud * 1e-200)  # whose squares are all 0


def test_the_first_neighbour_is_the_nearest(backend):
    for metric in METRICS:
        found = (column[:, 0] for column in knn(X, X[:200] * 1.01, 1, metric))
        for ours, expected in zip(found, distgpu.nearest(X, X[:200] * 1.01, metric), strict=True):
            assert_array_equal(ours, expected)


def test_products_that_are_all_negative_over_many_blocks(backend, tmp_path):
    queries, data = np.abs(X[:40]), -np.abs(X)
    expected = knn(queries, data, 7, "inner_product")
    assert_array_equal(expected[1], np.argsort(-queries.astype(float) @ data.T)[:, :7])
    with dask.config.set({"distgpu.memory-limit": "4MB"}):
        assert_same_arrays(knn(queries, data, 7, "inner_product"), expected)


def test_a_zero_row_has_neighbours_under_cosine(backend):
    distances, indices = knn(np.zeros((1, 11), np.float32), X, 3, "cosine")
    assert (distances.tolist(), indices.tolist()) == ([[1, 1, 1]], [[0, 1, 2]])


@pytest.mark.parametrize("counts", [(300, 40_000), (40_000, 300)])
def test_no_whole_matrix_is_held(counts):
    queries, data = (np.resize(X[:5], (count, 11)) for count in counts)
    with dask.config.set({"distgpu.memory-limit": "20MB", "distgpu.backend": "cpu"}):
        knn(queries[:9], data[:9], 3)
        with measuring() as peak:
            distances, _ = knn(queries, data, 3)
    assert not distances.any()
    assert peak[0] < 20e6


@pytest.mark.parametrize("k", [0, 3001, 2.0, True])
def test_k_is_within_the_rows(k):
    with pytest.raises(ValueError, match=rf"from 1 to the 3,000 rows of data, not {k}"):
        knn(X[:3], X, k)


@pytest.mark.parametrize("side", ["queries", "data"])
@pytest.mark.parametrize("other", [5, 3000])
def test_a_bad_row_is_named(backend, side, other):
    spoiled = X[:500].copy()
    spoiled[444] = np.nan
    with pytest.raises(ValueError, match=f"{side} has NaN or infinity in row 444"):
        knn(**{"queries": X[:other], "data": X[:other], side: spoiled}, k=2)
