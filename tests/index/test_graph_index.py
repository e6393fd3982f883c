"""`GraphIndex`, against float64 NumPy and Faiss."""

import os
import pickle

import dask.array as da
import dask.config
import faiss
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import distgpu
from benchmarks.benchdata import blobs
from distgpu import GraphIndex
from distgpu.backend.metrics import METRICS
from distgpu.backend.select import get_backend
from tests.neighbors.helpers import structured
from tests.oracles import assert_same_arrays, gaussian, store, true_matrix, unit
from workflows.prepare_data import load_fashion_mnist

ROWS = structured(2100)
X, QUERIES = ROWS[100:], ROWS[:100]
IDS = np.random.default_rng(0).permutation(len(X)) * 7 + 2**60


def arrays_of(index):
    arrays = index._contents.portable().arrays
    return *(arrays[name] for name in sorted(arrays)), np.array(index._contents.summit)


def recall_of(found, queries, rows, metric="euclidean"):
    """Also checks that lists are full, sorted and distinct, and their distances exact."""
    (distances, ids), sign = found, -1 if metric == "inner_product" else 1
    assert ids.dtype == np.int64 and ids.min() >= 0 and np.diff(np.sort(ids)).all()
    assert (np.lexsort((ids, sign * distances)) == np.arange(ids.shape[1])).all()
    truth = sign * true_matrix(queries, rows, metric)
    listed = np.take_along_axis(truth, ids, 1)
    slack = 1e-6 * abs(truth).max() * (metric in ("cosine", "inner_product"))
    assert_allclose(sign * distances, listed, rtol=1e-5, atol=slack)
    return (listed <= np.sort(truth)[:, ids.shape[1] - 1, None] + slack).mean()


def served(index, folder, **options):
    index.to_faiss(folder / "index.faiss", **options)
    return faiss.read_index(str(folder / "index.faiss"))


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
def test_each_metric_and_type_is_searched_and_saved(backend, tmp_path, metric, dtype):
    rows, queries = ((7 * a + 128 * (dtype is np.uint8)).astype(dtype) for a in (X[:900], QUERIES))
    index = GraphIndex(16, metric).fit(rows)
    found = index.search(queries, 10)
    assert found[0].dtype == (np.float64 if dtype is np.float64 else np.float32)
    assert recall_of(found, queries, rows, metric) >= 0.99
    index.save(tmp_path / "index")
    assert_same_arrays(distgpu.load(tmp_path / "index").search(queries, 10), found)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("degree", "k", "n_probes"), [(5, 3, 4), (12, 20, 6)])
def test_faiss_takes_the_same_steps(backend, tmp_path, metric, degree, k, n_probes):
    """The beams are so narrow that another walk would find other rows."""
    index = GraphIndex(degree, metric).fit(X, IDS)
    distances, ids = index.search(QUERIES, k, n_probes)
    theirs, their_ids = served(index, tmp_path, n_probes=n_probes).search(QUERIES, k)
    assert (ids != index.search(QUERIES, k, 500)[1]).any(axis=1).mean() > 0.1
    assert (ids == their_ids).mean() >= 0.995
    expected = {"euclidean": distances**2, "cosine": 2 * distances}.get(metric, distances)
    assert_allclose(theirs[ids == their_ids], expected[ids == their_ids], rtol=1e-4, atol=1e-6)


def test_faiss_can_add_to_the_file_and_has_the_default_beam(tmp_path):
    theirs = served(GraphIndex().fit(X), tmp_path)
    assert (theirs.hnsw.efSearch, theirs.hnsw.nb_neighbors(0), theirs.ntotal) == (64, 32, len(X))
    theirs.add(QUERIES)
    assert_array_equal(theirs.search(QUERIES, 1)[1][:, 0], len(X) + np.arange(100))


def test_zero_rows_are_at_1_from_all_under_cosine_in_faiss_too(backend, tmp_path):
    rows = X[:60].copy()
    rows[::20] = 0
    index = GraphIndex(metric="cosine").fit(rows)
    distances, ids = index.search(QUERIES, 60)
    assert recall_of((distances, ids), QUERIES, rows, "cosine") == 1
    assert (distances[ids % 20 == 0] == 1).all() and (index.search(rows[:1], 5)[0] == 1).all()
    assert_allclose(served(index, tmp_path).search(QUERIES, 60)[0], 2 * distances, atol=1e-5)


def test_recall_holds_among_hundreds_of_far_clusters_of_any_size(backend, tmp_path):
    """Every cluster has more rows than a row has candidates, so no neighbour leads out of it."""
    centres, sizes = 20 * gaussian(200, 16), np.append(np.full(198, 35), [2500, 1500])
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(200), sizes))
    rows, queries = centres[labels] + gaussian(len(labels), 16, seed=1), centres
    index = GraphIndex(20).fit(rows)
    found = index.search(queries, 10)
    assert recall_of(found, queries, rows) >= 0.98
    assert (served(index, tmp_path).search(queries, 10)[1] == found[1]).mean() >= 0.995


@pytest.mark.skipif(not os.getenv("DISTGPU_SLOW_TESTS"), reason="builds on all of Fashion-MNIST")
def test_faiss_finds_99_in_100_on_fashion_mnist(backend, tmp_path):
    rows, queries = load_fashion_mnist()[0], load_fashion_mnist("test")[0][:2000].astype("f4")
    _, ids = served(GraphIndex().fit(rows), tmp_path).search(queries, 10)
    exact = faiss.IndexFlatL2(784)
    exact.add(rows)
    recall = np.mean(list(map(np.isin, ids, exact.search(queries, 10)[1])))
    print(f"recall@10 {recall:.4f}")
    assert recall >= 0.99


def test_a_wide_beam_leaves_its_cluster(backend):
    rows, _ = blobs(np, 1000, 30, 5)
    assert recall_of(GraphIndex().fit(rows).search(rows[:20], 600, 1000), rows[:20], rows) >= 0.99


def test_lists_from_nn_descent_serve_as_well(backend, monkeypatch):
    monkeypatch.setattr("distgpu.index.graph.candidates.EXACT_TERMS", 1e7)
    assert recall_of(GraphIndex(16).fit(X).search(QUERIES, 10), QUERIES, X) >= 0.99


def test_500_identical_rows_among_5000_are_all_found_and_hide_no_others(backend, tmp_path):
    rows = structured(5000)
    rows[::10] = rows[0]
    index, queries = GraphIndex(16).fit(rows), rows[0] + gaussian(100, 16)
    assert recall_of(index.search(queries, 10), queries, rows) >= 0.99
    distances, ids = index.search(rows[:1], 500, 500)
    assert not distances.any() and ids[0].tolist() == list(range(0, 5000, 10))
    assert not served(index, tmp_path, n_probes=500).search(rows[:1], 500)[0].any()


@pytest.mark.parametrize("repeats", [3, 100])
def test_rows_that_are_all_repeated(backend, repeats):
    rows = np.tile(X[: 20_000 // max(repeats, 10)], (repeats, 1))
    assert recall_of(GraphIndex().fit(rows).search(QUERIES, 10), QUERIES, rows) >= 0.98


@pytest.mark.parametrize("count", [1, 2, 17, 33, 101])
@pytest.mark.parametrize("distinct", [1, 9, 200])
def test_few_rows_are_all_found(backend, tmp_path, count, distinct):
    rows = X[np.arange(count) % distinct]
    index = GraphIndex().fit(rows)
    found = index.search(QUERIES[:5], count, 10**12)
    assert recall_of(found, QUERIES[:5], rows) == 1
    theirs = served(index, tmp_path, n_probes=10**12).search(QUERIES[:5], count)[0]
    assert_allclose(theirs, found[0] ** 2, rtol=1e-4)


@pytest.mark.parametrize(
    ("scale", "dtype"), [(0.01, "f4"), (0.01, "f2"), (1e-5, "f8"), (1e-12, "f4")]
)
def test_tiny_distances_keep_their_digits(backend, scale, dtype):
    rows = (scale * np.eye(8)).astype(dtype)
    distances, _ = GraphIndex(metric="sqeuclidean").fit(rows).search(rows, 8)
    assert not distances[:, 0].any()
    assert_allclose(distances[:, 1:], 2 * float(rows[0, 0]) ** 2, rtol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e4)])
def test_any_scale_and_offset(backend, scale, offset):
    rows, queries = (a * np.float32(scale) + np.float32(offset) for a in (X[:600], QUERIES))
    assert recall_of(GraphIndex().fit(rows).search(queries, 10), queries, rows) >= 0.99


def test_rows_that_differ_in_a_last_bit_are_apart(backend):
    rows = np.repeat(X[:300], 2, axis=0)
    rows.view(np.uint32)[1::2, 0] += 1
    distances, ids = GraphIndex().fit(rows).search(rows, 2)
    assert_array_equal(ids, np.arange(600)[:, None] ^ [0, 1])
    assert (distances[:, 1] > 0).all()


def test_wide_rows_neither_overflow_nor_lose_digits(backend):
    rows = np.random.default_rng(0).uniform(0, 1000, (100, 512)).astype(np.float16)
    assert recall_of(GraphIndex().fit(rows).search(rows, 5), rows, rows) == 1
    pair = np.float32([[1.0] * 1000, [1.001] * 1000])
    assert GraphIndex().fit(pair).search(pair[:1], 2)[0][0, 1] == pytest.approx(0.031624254, 1e-6)


def test_products_that_are_all_negative(backend):
    rows, queries = unit(abs(X[:500])), -abs(QUERIES)
    found = GraphIndex(metric="inner_product").fit(rows).search(queries, 5)
    assert (found[0] < 0).all() and recall_of(found, queries, rows, "inner_product") >= 0.99


@pytest.fixture(scope="module")
def named():
    return GraphIndex(8).fit(X, IDS)


@pytest.mark.parametrize(
    "allowed",
    [np.arange(0, 2000, 2), np.flatnonzero(X[:, 0] > -1), np.arange(0, 2000, 100)],
    ids=["half", "one side", "few"],
)
def test_only_allowed_ids_are_found(backend, named, allowed):
    distances, ids = named.search(QUERIES, 10, 24, allow=[*IDS[allowed], 5])
    places = {own: place for place, own in enumerate(IDS[allowed])}
    found = distances, np.vectorize(places.__getitem__)(ids)
    assert recall_of(found, QUERIES, X[allowed]) >= (1 if len(allowed) < 100 else 0.95)


@pytest.mark.parametrize("count", [0, 3])
def test_a_short_list_ends_in_minus_one(backend, named, count):
    distances, ids = named.search(QUERIES, 5, allow=IDS[:count])
    assert (np.sort(ids[:, :count]) == np.sort(IDS[:count])).all()
    assert (ids[:, count:] == -1).all() and np.isinf(distances[:, count:]).all()


def test_evaluate_agrees_with_float64(named):
    index = GraphIndex(8).fit(X)
    recalls = named.evaluate(QUERIES, n_probes=[4, 64])
    for n_probes, recall in recalls.items():
        assert recall == pytest.approx(recall_of(index.search(QUERIES, 10, n_probes), QUERIES, X))
    assert list(named.evaluate(k=20)) == [20, 32, 64, 128, 256]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_evaluate_with_no_queries_does_not_flatter_the_graph(metric):
    rows, queries = np.split(gaussian(3500, 24), [3000])
    index = GraphIndex(12, metric).fit(rows)
    assert index.evaluate(n_probes=10) == pytest.approx(index.evaluate(queries, 10, 10), abs=0.06)
    assert GraphIndex().fit(rows[:2]).evaluate(k=1, n_probes=4) == {4: 1}


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_added_rows_are_found_as_well_as_the_first(backend, metric):
    index = GraphIndex(16, metric).train(X)
    for part in np.split(X, [1, 2, 40, 700, 701, 1200, 1600]):
        index.add(part)
    assert recall_of(index.search(QUERIES, 10), QUERIES, X, metric) >= 0.985


def test_a_new_cluster_and_new_copies_can_be_added(backend):
    far, index = X[:200] + 1000, GraphIndex(16).fit(X)
    rows = np.concatenate([X, far, X[:50], X[:50]])
    index.add(far).add(X[:50]).add(X[:50])
    queries = np.concatenate([QUERIES + 1000, X[:50]])
    assert recall_of(index.search(queries, 3), queries, rows) >= 0.99


def test_ids_count_on_and_types_widen(backend):
    index = GraphIndex().fit(X[:5].astype(np.float16)).add(X[5:8], [70, 71, 72])
    distances, ids = index.add(X[8:10].astype(float)).search(X[:10], 1)
    assert ids.ravel().tolist() == [0, 1, 2, 3, 4, 70, 71, 72, 8, 9]
    assert distances.dtype == np.float64 and not distances[5:].any()


def test_adding_after_load_gives_the_same_and_leaves_the_saved_index(backend, tmp_path):
    first = GraphIndex(8).fit(X[:600], IDS[:600], out=tmp_path / "first")
    before = arrays_of(first)
    expected = arrays_of(GraphIndex(8).fit(X[:600], IDS[:600]).add(QUERIES))
    assert_same_arrays(arrays_of(distgpu.load(tmp_path / "first").add(QUERIES)), expected)
    first.add(store(tmp_path / "new", QUERIES), out=tmp_path / "second")
    assert_same_arrays(arrays_of(distgpu.load(tmp_path / "second")), expected)
    assert_same_arrays(arrays_of(distgpu.load(tmp_path / "first")), before)


def test_an_index_keeps_its_own_rows_and_pickles(backend, tmp_path):
    rows = X[:300].copy()
    index = GraphIndex(8, "cosine", 3).fit(rows)
    rows[...] = 0
    expected = clone(index).fit(X[:300]).search(QUERIES, 5)
    assert_same_arrays(index.search(QUERIES, 5), expected)
    assert_same_arrays(pickle.loads(pickle.dumps(index)).search(QUERIES, 5), expected)


def test_an_index_with_no_rows_is_saved_and_exported(tmp_path):
    GraphIndex(metric="cosine").train(X).save(tmp_path / "index")
    index = distgpu.load(tmp_path / "index")
    assert served(index, tmp_path).ntotal == 0
    assert index.add(X[:9]).search(X[4:5], 1)[1].item() == 4


def test_the_seed_alone_decides_the_index(backend):
    first, other = (arrays_of(GraphIndex(8, random_state=seed).fit(X[:500])) for seed in (3, 4))
    chunked = da.from_array(X[:500], ((0, 250, 250), (7, 9)))
    assert_same_arrays(arrays_of(GraphIndex(8, random_state=3).fit(chunked)), first)
    assert (first[0] != other[0]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_row_is_named_and_changes_nothing(backend, tmp_path, value):
    rows, index = np.ones((70_010, 2), np.float32), GraphIndex().fit(X[:50, :2])
    rows[70_001, 1], before = value, arrays_of(index)
    path = store(tmp_path / "rows", rows, 10_000)
    for call in index.fit, index.add:
        with pytest.raises(ValueError, match=r"X has NaN or infinity in row 70,001 \(.*rows"):
            call(path, out=tmp_path / "index")
    with pytest.raises(ValueError, match="queries has NaN or infinity in row 1"):
        index.search(get_backend(backend).asarray(rows[70_000:]), 1)
    assert [entry.name for entry in tmp_path.iterdir()] == ["rows"]
    assert_same_arrays(arrays_of(index), before)


def test_bad_calls_are_refused(named, tmp_path):
    for degree in 3, 129, 8.0, True:
        with pytest.raises(ValueError, match="degree must be a whole number from 4 to 128"):
            GraphIndex(degree).fit(X)
    with pytest.raises(ValueError, match="metric must be one of"):
        GraphIndex(metric="manhattan").fit(X)
    with pytest.raises(ValueError, match=r"2,?000 rows in the index, not 2001"):
        named.search(QUERIES, 2001)
    with pytest.raises(ValueError, match="on_disk is for inverted lists"):
        named.to_faiss(tmp_path / "index.faiss", on_disk=True)
    for call in GraphIndex().fit, named.add:
        with pytest.raises(ValueError, match="holds up to 2,147,483,647 rows"):
            call(np.broadcast_to(X[0], (1 << 31, 16)))
    with (
        dask.config.set({"distgpu.memory-limit": "1MB"}),
        pytest.raises(ValueError, match="needs at least"),
    ):
        GraphIndex().fit(X)


def test_a_summary_is_of_what_was_fitted():
    with pytest.raises(NotFittedError):
        GraphIndex().describe()
    index = GraphIndex().fit(X[:20]).set_params(metric="cosine")
    assert index.describe()["rows"].endswith("by euclidean")
