"""The GPU finds the CPU's neighbours, at the same distances."""

import sys

import dask.config
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import distgpu
from benchmarks.benchdata import embeddings
from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import METRICS
from distgpu.backend.select import get_backend
from tests.gpu.cases import on_a_card
from tests.gpu.test_kernels import near_ties
from tests.oracles import assert_same_arrays


@pytest.fixture(params=["sketched", *on_a_card("rounded on the way")])
def sifted(both, monkeypatch, request):
    """Compares the backends' `knn`, sifting however small it is. Returns the GPU's searches."""
    module, searches = sys.modules["distgpu.backend.gpu.top_k"], []
    monkeypatch.setattr(module, "FEW_PRODUCTS", 0)
    if request.param != "sketched":
        monkeypatch.setattr(module, "SKETCHED_VALUES", 0)
    monkeypatch.setattr(module, "NOTE_PRODUCTS", 100)
    monkeypatch.setattr(module, "_spans", lambda *_: 2)  # as on any card

    def watch(name):
        search = getattr(module, name)

        def watched(question, *rest):
            searches.append((name, len(question.rows.values), len(question.others.values)))
            return search(question, *rest)

        monkeypatch.setattr(module, name, watched)

    watch("_sift_all")
    watch("_measure_all")

    def compare(*args):
        assert_same_arrays(*both(distgpu.knn, *args))
        return searches

    return compare


@pytest.mark.parametrize(
    ("metric", "width", "dtype"),
    [
        *((name, 20, "f4") for name in METRICS),
        ("euclidean", 600, "f2"),
        ("cosine", 3, "f8"),
        *on_a_card(("euclidean", 100, "f4")),
    ],
)
def test_near_ties(sifted, metric, width, dtype):
    queries, data = near_ties(width, rows=5, centres=1110, dtype=dtype)
    data[7], data[140] = 0, data[5]
    assert sifted(queries, data, 4, metric) == [("_sift_all", 5, 1110)]


@pytest.mark.parametrize("sifted", ["rounded on the way"], indirect=True)
@pytest.mark.parametrize(("metric", "width"), [("euclidean", 40), ("inner_product", 260)])
def test_rows_that_are_held_and_wider_ones(sifted, metric, width):
    queries, data = near_ties(width, rows=3, centres=140)
    assert sifted(queries, data, 2, metric) == [("_sift_all", 3, 140)]


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
@pytest.mark.parametrize("factor", [1e6, 1e25])
def test_outliers(sifted, metric, factor):
    queries, data = near_ties(8, rows=4, centres=300)
    queries[1] *= factor
    data[[0, 200]] *= factor
    sifted(queries, data, 3, metric)


def test_neighbours_that_lie_side_by_side(sifted):
    data = np.cumsum(embeddings(np, 700, 6), axis=0)
    sifted(data[::170], data, 12)


def test_rows_in_batches(sifted, monkeypatch):
    monkeypatch.setattr("distgpu.distances.knn.SEARCH_BYTES", 40_000)
    queries, data = near_ties(8, rows=12, centres=300)
    assert sifted(queries, data, 2) == [("_sift_all", 12, 300)]


def test_crowded_rows_meet_only_k_copies(sifted):
    data = embeddings(np, 3000, 2)
    data[500:] = data[0]
    assert sifted(data[[0, 0, 0, 0]], data, 3) == [("_sift_all", 4, 3000), ("_measure_all", 1, 502)]


def test_rows_that_float16_cannot_tell_apart_get_more_room(sifted, monkeypatch):
    monkeypatch.setattr(sys.modules["distgpu.backend.gpu.top_k"], "LONGEST_STRIDE", 4)
    data = embeddings(np, 1500, 2) * 1000
    data[500:900] = 5000 + embeddings(np, 400, 2)
    assert sifted(data[500:503], data, 1) == [("_sift_all", 3, 1500)] * 2


def test_a_zero_row_under_cosine(sifted):
    queries, data = near_ties(5, rows=4, centres=900)
    queries[2] = 0
    assert sifted(queries, data, 2, "cosine") == [("_sift_all", 4, 900)]
    assert sifted(queries, data, 2, "inner_product")[-1] == ("_measure_all", 1, 900)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("count", [1, 3])
def test_a_bad_row_is_named(sifted, metric, bad, count):
    queries, data = near_ties(5, rows=count, centres=90)
    data[77, 2] = bad
    with dask.config.set({"distgpu.backend": "gpu"}), pytest.raises(ValueError, match="row 77"):
        distgpu.knn(queries, data, 2, metric)


def test_a_metric_that_no_product_screens(both):
    rows = np.random.default_rng(0).integers(0, 4, (40, 6)).astype(np.uint8)
    assert_same_arrays(*both(distgpu.knn, rows[:9], rows, 9, "manhattan"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("length", "k"), [(1, 1), (150, 150), (700, 3), (5000, 40), (300, 200)])
def test_the_least_entries_are_those_of_a_stable_sort(both, monkeypatch, dtype, length, k):
    monkeypatch.setattr(sys.modules["distgpu.backend.gpu.least"], "MOST_RANKED", 150)
    monkeypatch.setattr(sys.modules["distgpu.backend.gpu.least"], "SHORTEST_PART", 100)
    random = np.random.default_rng(length)
    values = [-np.inf, -1e30, -0.0, 0.0, 1e-42, 1, np.inf, np.nan]
    rows = [random.normal(size=length), -np.arange(length), random.choice(values, length)]
    costs = np.array([*rows, random.choice(values[-2:], length)], dtype)

    def least():
        backend = get_backend(dask.config.get("distgpu.backend"))
        return list(map(to_host, backend.least(backend.asarray(costs.copy()), k)))

    cleaned = np.fmin(costs, np.inf)
    for found, ids in both(least):
        assert_array_equal(ids, np.argsort(cleaned, kind="stable")[:, :k], strict=True)
        assert_array_equal(found, np.sort(cleaned)[:, :k], strict=True)
