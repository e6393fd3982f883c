"""`knn_graph`, against whole float64 matrices."""

import dask.config
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from distgpu import knn_graph
from distgpu.backend.metrics import DISTANCES, METRICS
from tests.matrix_oracles import true_distances
from tests.neighbors.helpers import DESCENT_ROWS, check_lists, structured, true_recall
from tests.oracles import assert_same_arrays, gaussian
from tests.test_pairwise import drawn

X = structured()


def descended(rows, k=10, metric="euclidean", **options):
    graph = knn_graph(rows, k, metric, "nn_descent", **options)
    assert graph.method == "nn_descent"
    return graph


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("metric", DISTANCES)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 2**32),
    count=st.integers(2, 40),
    share=st.floats(0, 1),
    scale=st.sampled_from([1, 1e-12, 1e12]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_each_metric_exactly(backend, form, metric, seed, count, share, scale, dtype):
    rows, k = drawn(seed, count, 7, scale, 0, dtype, metric), max(1, round(share * (count - 1)))
    graph = knn_graph(form(rows), k, metric, "exact", p=3)
    assert (graph.method, graph.recall, graph.n_iter) == ("exact", 1, 0)
    if metric in METRICS:
        assert true_recall(graph, rows, k) == 1
        return
    check_lists(graph, count, k)
    truth = true_distances(rows, rows, metric, 3)
    np.fill_diagonal(truth, np.inf)
    power = 1 + (metric in ("hellinger", "jensenshannon"))
    is_absolute = metric in ("correlation", "hellinger", "jensenshannon", "kl_divergence")
    for expected in np.sort(truth)[:, :k], np.take_along_axis(truth, graph.indices, 1):
        assert_allclose(graph.distances**power, expected**power, rtol=1e-5, atol=5e-6 * is_absolute)


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [
        *((metric, np.float32) for metric in METRICS),
        ("euclidean", np.float64),
        ("cosine", np.float16),
        ("sqeuclidean", ml_dtypes.bfloat16),
        ("inner_product", np.int8),
        ("euclidean", np.uint8),
    ],
)
def test_nn_descent_reaches_the_recall_that_it_reports(backend, metric, dtype):
    rows = (7 * X + 128 * (dtype is np.uint8)).astype(dtype)
    graph = descended(rows, 10, metric)
    assert graph.n_iter >= 1 and graph.recall >= 0.99
    assert true_recall(graph, rows, 10) == pytest.approx(graph.recall, abs=0.005)


def test_a_low_goal_is_reported_as_truly(backend):
    graph = descended(X, recall=0.5)
    assert 0.5 <= graph.recall < 0.99
    assert true_recall(graph, X, 10) == pytest.approx(graph.recall, abs=0.02)


def test_the_seed_alone_decides_the_graph(backend):
    first, other = (descended(X, recall=0.5, random_state=seed) for seed in (3, 4))
    with dask.config.set({"distgpu.memory-limit": "40MB"}):
        again = descended(X, 10, "l2", recall=0.5, random_state=np.int64(3))
    assert_same_arrays((again.indices, again.distances), (first.indices, first.distances))
    assert again.recall == first.recall
    assert (other.indices != first.indices).any()


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)])
def test_a_drawn_seed_is_recorded(random_state):
    graph = knn_graph(X, 5, method="nn_descent", random_state=random_state, recall=0.5)
    assert_array_equal(knn_graph(X, **graph.parameters).indices, graph.indices)


@pytest.mark.parametrize(
    "change",
    [
        {"metric": "manhattan"},
        {"metric": "correlation"},
        {"k": 257},
        {"recall": 1},
        {"X": csr_array(X)},
    ],
    ids=["manhattan", "correlation", "long lists", "recall of 1", "sparse"],
)
def test_what_nn_descent_does_not_serve_goes_the_exact_way(backend, change):
    graph = knn_graph(**{"X": X, "k": 3, "method": "nn_descent", "recall": 0.5} | change)
    assert (graph.method, graph.recall, graph.n_iter) == ("exact", 1, 0)


def test_auto_searches_few_rows_exactly(backend):
    assert knn_graph(X, 3).method == "exact"


def test_noise_finishes_the_exact_way(backend):
    noise = gaussian(2 * DESCENT_ROWS, 128)
    graph = knn_graph(noise, 10, "cosine", "nn_descent")
    assert graph.n_iter
    assert (graph.method, graph.recall, true_recall(graph, noise, 10)) == ("exact", 1, 1)


def test_an_exact_finish_that_costs_too_much_is_refused(backend, monkeypatch, tmp_path):
    monkeypatch.setattr("distgpu.neighbors.cell_search.MOST_PLANS", 0)
    noise = gaussian(DESCENT_ROWS, 128)
    with pytest.raises(ValueError, match=r"recall reached is 0\.\d+, and 0\.99 .* pass recall=1"):
        knn_graph(noise, 10, method="nn_descent", out=tmp_path / "graph")
    assert not (tmp_path / "graph").exists()
    assert knn_graph(noise, 10, method="nn_descent", recall=1).recall == 1


@pytest.mark.parametrize(
    ("count", "width", "k"),
    [(100, 16, 15), (101, 128, 64), (1023, 16, 15), (1024, 16, 15), (1500, 16, 1), (1100, 16, 256)],
)
def test_no_size_is_a_cliff(backend, count, width, k):
    rows = structured(count, width)
    assert true_recall(knn_graph(rows, k, method="nn_descent"), rows, k) >= 0.985


@pytest.mark.parametrize(
    ("scale", "dtype"), [(0.01, "f4"), (0.01, "f2"), (1e-5, "f8"), (1e-12, "f4")]
)
def test_tiny_distances_keep_their_digits(backend, scale, dtype):
    rows = (scale * np.eye(8)).astype(dtype)
    for metric, power in ("sqeuclidean", 1), ("euclidean", 0.5):
        graph = knn_graph(rows, 7, metric)
        assert_allclose(graph.distances, (2 * float(rows[0, 0]) ** 2) ** power, rtol=1e-6)
        check_lists(graph, 8, 7)


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e4)])
def test_nn_descent_at_any_scale_and_offset(backend, scale, offset):
    rows = X * np.float32(scale) + np.float32(offset)
    assert true_recall(descended(rows), rows, 10) >= 0.985


def test_rows_that_differ_in_a_last_bit_are_apart_in_nn_descent(backend):
    rows = X.copy()
    rows[1::2] = rows[::2]
    rows.view(np.uint32)[1::2, 0] += 1
    graph = descended(rows)
    assert (graph.distances > 0).all()
    assert_array_equal(graph.indices[:, 0], np.arange(len(rows)) ^ 1)
    assert true_recall(graph, rows, 10) >= 0.985


def test_wide_float16_rows_do_not_overflow(backend):
    rows = structured(width=512)
    rows = (1000 * (rows - rows.min()) / np.ptp(rows)).astype(np.float16)
    graph, some = descended(rows), rows[:200]
    check_lists(graph, len(rows), 10)
    gaps = some[:, None].astype(float) - rows[graph.indices[:200]]
    assert_allclose(graph.distances[:200], np.linalg.norm(gaps, axis=2), rtol=1e-5)
    assert true_recall(knn_graph(some, 10), some, 10) == 1


def test_500_identical_rows_among_5000(backend):
    rows = structured(5000)
    rows[::10] = rows[0]
    graph = descended(rows, 15)
    check_lists(graph, 5000, 15)
    assert not graph.distances[::10].any() and not (graph.indices[::10] % 10).any()
    assert graph.recall >= 0.99


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_zero_rows_have_neighbours_under_cosine(backend, form):
    rows = X.copy()
    rows[::100] = 0
    graph = knn_graph(form(rows), 10, "cosine", "nn_descent")
    assert (graph.distances[::100] == 1).all()
    assert true_recall(graph, rows, 10) >= 0.985


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_products_that_are_all_negative_over_many_blocks(backend, form):
    rows = (
        np.eye(300, dtype=np.float32)
        - (1 + np.random.default_rng(0).random((300, 1), "f4") / 2) / 300
    )
    assert ((rows @ rows.T)[~np.eye(300, dtype=bool)] < 0).all()
    expected = knn_graph(form(rows), 7, "inner_product")
    assert true_recall(expected, rows, 7) == 1
    with dask.config.set({"distgpu.memory-limit": "12MB"}):
        assert_array_equal(knn_graph(form(rows), 7, "inner_product").indices, expected.indices)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"k": k}, f"k must be .* 1 to the 19 other rows among the 20 of X, not {k}")
            for k in (0, 20, 2.0, True)
        ),
        ({"metric": "rbf"}, "metric must be one of"),
        ({"metric": "minkowski", "p": 0}, "p must be a number above 0"),
        ({"method": "hnsw"}, "method must be one of auto, exact, nn_descent, not 'hnsw'"),
        *(
            ({"recall": bad}, "recall must be a number above 0")
            for bad in (0, 99, np.nan, "1", True)
        ),
        *(({"random_state": bad}, "random_state must be a whole") for bad in (-1, 0.5)),
        ({"out": 3}, "out must be the path"),
        ({"storage_options": {}}, "storage_options are for out"),
        ({"checkpoint": 3}, "checkpoint"),
    ],
)
def test_a_bad_parameter_is_named(form, change, message):
    with pytest.raises(ValueError, match=message):
        knn_graph(form(X[:20]), **{"k": 3} | change)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_row_is_named_and_nothing_is_written(backend, tmp_path, form, value):
    rows = np.ones((70_010, 2), np.float32)
    rows[70_001, 1] = value
    with pytest.raises(ValueError, match="X has NaN or infinity in row 70,001"):
        knn_graph(form(rows), 3, out=tmp_path / "graph")
    assert not list(tmp_path.iterdir())


def test_a_goal_too_high_for_a_sample_to_show_is_met_exactly(backend):
    graph = knn_graph(X, 100, method="nn_descent", recall=0.9999)
    assert (graph.method, graph.n_iter) == ("exact", 0)


def test_distances_that_all_overflow(backend):
    graph = knn_graph(X * np.float32(1e25), 3, "sqeuclidean", "nn_descent")
    assert np.isinf(graph.distances).all()
    assert (graph.indices != np.arange(len(X))[:, None]).all()


def test_many_copies_do_not_push_the_rest_onto_the_exact_way(backend):
    rows = structured(6000)
    rows[2400:] = rows[0]
    check_lists(descended(rows), 6000, 10)
