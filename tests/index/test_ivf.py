"""Building and searching inverted lists in one process, against exact search and plain NumPy."""

import gc
import pickle
import weakref
from dataclasses import replace

import dask.array as da
import dask.config
import ml_dtypes
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import distgpu
from benchmarks.benchdata import embeddings
from distgpu import IVFPQ, IVFFlat
from distgpu.backend.metrics import METRICS
from distgpu.index.ivf import estimators, sources
from distgpu.index.queries import batch_length
from tests.conftest import needs_gpu
from tests.index.helpers import assert_same_index, contents_of, recall, stand_for
from tests.oracles import assert_same_arrays, gaussian, store, true_matrix, unit

X, QUERIES = embeddings(np, 3000, 24), embeddings(np, 50, 24, seed=1)


def small_pq(**options):
    return IVFPQ(**{"n_lists": 12, "pq_dim": 6, "pq_bits": 4, "max_iter": 4} | options)


def decoded(index):
    """What each row is kept as, in row order and in the rows' own space."""
    saved, quantizer = contents_of(index), index._contents.quantizer
    labels = np.repeat(np.arange(index.n_lists_), index.list_sizes_)
    rows = stand_for(quantizer, saved["codes"], labels)[saved["ids"].argsort()].astype(float)
    return rows if quantizer.rotation is None else rows @ quantizer.rotation


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1", ml_dtypes.bfloat16])
def test_whole_rows_in_all_the_lists_give_exact_search(backend, metric, dtype):
    rows, queries = ((array * 20).astype(dtype) for array in (X, QUERIES))
    distances, ids = IVFFlat(9, metric, max_iter=2).fit(rows).search(queries, 7, n_probes=99)
    assert_array_equal(distances, distgpu.knn(queries, rows, 7, metric)[0], strict=True)
    listed = np.take_along_axis(true_matrix(queries, rows, metric), ids, 1)
    assert_allclose(distances, listed, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize(("pq_dim", "opq"), [(6, False), (7, True), (24, False), (1, False)])
def test_a_search_gives_the_nearest_of_the_decoded_rows(backend, metric, pq_dim, opq):
    index = small_pq(metric=metric, pq_dim=pq_dim, opq=opq).fit(X)
    distances, ids = index.search(QUERIES, 10)
    if metric == "cosine":
        truth = true_matrix(unit(QUERIES), decoded(index), "sqeuclidean") / 2
    else:
        truth = true_matrix(QUERIES, decoded(index), metric)
    sign = -1 if metric == "inner_product" else 1
    assert_allclose(distances, np.take_along_axis(truth, ids, 1), rtol=2e-5, atol=1e-6)
    assert_allclose(sign * distances, np.sort(sign * truth)[:, :10], rtol=2e-5, atol=1e-6)
    assert np.diff(np.sort(ids)).all()


def test_only_the_nearest_lists_are_probed_and_a_short_list_ends_in_nobody(backend):
    index = IVFFlat(200, max_iter=3).fit(X)
    distances, ids = index.search(QUERIES, 60, n_probes=2)
    labels = true_matrix(X, index.cluster_centers_, "euclidean").argmin(axis=1)
    assert_array_equal(np.bincount(labels), index.list_sizes_)
    probes = true_matrix(QUERIES, index.cluster_centers_, "euclidean").argsort()[:, :2]
    for found, own in zip(ids, probes, strict=True):
        members = np.flatnonzero(np.isin(labels, own))
        assert sorted(found[: len(members)]) == list(members)
        assert (found[len(members) :] == -1).all()
    assert (ids < 0).any()
    assert_array_equal(np.isinf(distances), ids < 0)


def test_more_bits_lose_less_and_lists_are_balanced(backend):
    indexes = [small_pq(pq_bits=bits, max_iter=20).fit(X) for bits in range(4, 9)]
    errors = [np.square(decoded(index) - X).mean() for index in indexes]
    assert (np.diff(np.log2(errors)) < -0.3).all()
    assert indexes[0].list_sizes_.max() < 2 * indexes[0].list_sizes_.mean()


def test_a_rotation_is_orthogonal_and_helps_where_variances_differ(backend):
    rows = gaussian(3000, 16) * np.float32(0.6) ** np.arange(16, dtype="f4")
    plain, turned = (small_pq(n_lists=2, pq_dim=4, opq=opq).fit(rows) for opq in (False, True))
    assert_allclose(turned.rotation_ @ turned.rotation_.T, np.eye(16), atol=1e-5)
    assert np.square(decoded(turned) - rows).mean() < np.square(decoded(plain) - rows).mean() / 2


def test_lists_fitted_in_groups_are_about_as_good(backend, monkeypatch):
    def error(index):
        return np.square(distgpu.nearest(X, index.cluster_centers_)[0]).mean()

    whole = IVFFlat(60).fit(X)
    monkeypatch.setattr(estimators, "MOST_UNGROUPED", 0)
    monkeypatch.setattr(estimators, "LISTS_A_GROUP", 16)
    grouped = IVFFlat(60).fit(X)
    assert grouped.n_lists_ == 60 and grouped.list_sizes_.min() > 0
    assert error(whole) != error(grouped) < 1.05 * error(whole)
    assert IVFFlat(60, "cosine").fit(np.vstack([X[:100], np.ones((900, 24))])).n_lists_ == 60


@pytest.mark.parametrize("opq", [False, True])
def test_a_power_of_two_changes_only_the_distances(backend, opq):
    distances, ids = small_pq(opq=opq).fit(rows := X[:400]).search(QUERIES, 5, 4)
    for scale in np.float32(2.0 ** np.array([-80, -40, 40, 80])):
        scaled = small_pq(opq=opq).fit(rows * scale).search(QUERIES * scale, 5, 4)
        assert_same_arrays(scaled, (distances * scale, ids))


def test_an_offset_and_an_outlier_cost_the_other_rows_nothing(backend):
    truth, rows = distgpu.knn(QUERIES, X, 10)[1], X.copy()
    rows[7] *= 1e12
    usual = recall(small_pq(pq_dim=24).fit(X).search(QUERIES, 10)[1], truth)
    for data, queries in (rows, QUERIES), (X + 1e4, QUERIES + 1e4):
        assert recall(small_pq(pq_dim=24).fit(data).search(queries, 10)[1], truth) > usual - 0.05


@pytest.mark.parametrize(
    ("value", "dtype"), [(0.01, "f4"), (0.01, "f2"), (1e-5, "f8"), (1e-12, "f4")]
)
def test_small_distinct_rows_stay_distinct(backend, value, dtype):
    rows = (value * np.eye(8)).astype(dtype)
    distances, ids = IVFFlat(3).fit(rows).search(rows, 8)
    assert_array_equal(ids[:, 0], range(8))
    assert (distances[:, 0] == 0).all()
    assert_allclose(distances[:, 1:], 2**0.5 * float(rows[0, 0]), rtol=1e-6)


@pytest.mark.parametrize("make", [small_pq, lambda: IVFFlat(12)])
def test_equal_rows_come_in_their_order(backend, make):
    rows = X.copy()
    rows[1000:2500] = rows[3]
    _, ids = make().fit(rows).search(rows[3:4], 20, refine=30)
    assert_array_equal(ids[0], [3, *range(1000, 1019)])
    _, ids = make().fit(rows).search(rows[3:4], 3, allow=range(2000, 3000))
    assert_array_equal(ids[0], [2000, 2001, 2002])
    distances, ids = make().fit(np.ones((300, 24))).search(np.ones((2, 24)), 5)
    assert (distances == 0).all() and (ids == np.arange(5)).all()


def test_large_float16_rows_give_finite_distances(backend):
    rows = np.random.default_rng(0).uniform(0, 1000, (300, 512)).astype("f2")
    found = small_pq().fit(rows).search(rows[:9], 3, refine=100)
    assert_same_arrays(found, distgpu.knn(rows[:9], rows, 3))


@pytest.mark.parametrize("make", [small_pq, IVFFlat])
def test_an_all_zero_row_is_at_1_from_every_row(backend, make):
    rows = np.vstack([np.abs(X[:300]), -np.abs(X[:20])])
    rows[[5, 70]] = 0
    index = make(metric="cosine").fit(rows)
    distances, ids = index.search(rows[[0, 5]], len(rows))
    assert (np.sort(ids) == np.arange(len(rows))).all()
    assert ids[0, 298:300].tolist() == [5, 70]
    assert (distances[0, 298:300] == 1).all() and (distances[1] == 1).all()
    assert index.search(rows[:1], 2, allow=[70, 310])[1].tolist() == [[70, 310]]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_refining_all_the_rows_gives_exact_search(backend, metric):
    rows, queries = np.abs(X[:300]), -np.abs(QUERIES)  # every product is negative
    found = small_pq(metric=metric).fit(rows).search(queries, 5, refine=60)
    assert_same_arrays(found, distgpu.knn(queries, rows, 5, metric))


def test_refining_needs_the_rows_as_they_were(backend, tmp_path):
    path = store(tmp_path / "x", X)
    index = small_pq().fit(distgpu.open(path)[500:]).add(rows := X[:500].copy())
    expected = index.search(QUERIES, 5, refine=9)
    index.save(tmp_path / "index")
    loaded = distgpu.load(tmp_path / "index")
    with pytest.raises(ValueError, match=r"came from memory.*source="):
        loaded.search(QUERIES, 5, refine=9)
    for source in [X[500:], rows], np.roll(X, -500, axis=0):
        assert_same_arrays(loaded.search(QUERIES, 5, refine=9, source=source), expected)
    with pytest.raises(ValueError, match="shapes"):
        loaded.search(QUERIES, 5, refine=9, source=rows)

    rows[17, 3] += 1e-3
    with pytest.raises(ValueError, match="changed since"):
        index.search(QUERIES, 5, refine=9)
    small_pq().fit(path, out=tmp_path / "index")
    distgpu.load(tmp_path / "index").search(QUERIES, 5, refine=9)
    zarr.open_array(path)[2999, 0] = 7
    for call in "search", "evaluate":
        with pytest.raises(ValueError, match=f"{path}.*changed since"):
            getattr(distgpu.load(tmp_path / "index"), call)(QUERIES, 5, refine=9)


def test_codes_are_never_written_over_their_source(tmp_path):
    IVFFlat(1, max_iter=1).fit(X[:100], out=(path := tmp_path / "flat"))
    rows = distgpu.open(path / "codes")
    index, mask = small_pq().fit(rows), store(tmp_path / "mask", np.arange(100) > 9)
    for call in (
        lambda: small_pq().fit(rows[mask], out=path),
        lambda: small_pq().train(rows).add(distgpu.open(path, "codes"), out=path),
        lambda: index.add(X, out=path),
        lambda: index.search(X, 1, out=path),
        lambda: index.save(path),
    ):
        with pytest.raises(ValueError, match="would replace this index's source"):
            call()
    np.save(file := tmp_path / "x.npy", X[:100])
    with pytest.raises(ValueError, match="would replace this index's source"):
        small_pq().fit(file).to_faiss(file)
    assert_array_equal(rows, X[:100])


def test_batches_are_kept_only_for_refining_and_while_there_is_room(monkeypatch):
    def is_kept(index):
        batch = X[:100].copy()
        index.add(batch)
        reference = weakref.ref(batch)
        del batch
        gc.collect()
        return reference() is not None

    assert not is_kept(IVFFlat(2).train(X))
    monkeypatch.setattr(sources, "room_beside", lambda _: 2.5 * X[:100].nbytes)
    index = small_pq().train(X)
    assert [is_kept(index) for _ in range(3)] == [True, True, False]
    with pytest.raises(ValueError, match=r"not kept.*source="):
        index.search(QUERIES, 1, refine=2)
    # Parts of one array take no more memory than the first did.
    small_pq().fit(X[:500]).add(X[500:900]).search(QUERIES, 1, refine=2)


def test_products_that_overflow_give_the_same_answers_in_any_batch(backend):
    rows = np.random.default_rng(0).standard_normal((2000, 37)).astype(np.float32) * 9e18
    index = IVFFlat(2, "inner_product", max_iter=2).fit(rows)
    one_by_one = [index.search(query[None], 10, 2) for query in rows[:50]]
    assert_same_arrays(
        index.search(rows[:50], 10, 2), [*map(np.vstack, zip(*one_by_one, strict=True))]
    )


def test_asking_for_more_than_there_is_makes_no_smaller_batches():
    index = small_pq().fit(X[:100])
    all_there_is, more = index.search_options(5, 12, 20), index.search_options(5, 10**12, 10**12)
    assert batch_length(index._contents, more) == batch_length(index._contents, all_there_is)


@pytest.mark.parametrize("make", [small_pq, lambda: IVFFlat(12)])
def test_adding_in_parts_gives_the_same_answers(backend, make, tmp_path):
    whole, parts = make().fit(X), make().train(X)
    for start, stop in (0, 2000), (2000, 2001), (2001, 2200):
        parts.add(X[start:stop])
    parts.save(tmp_path / "first")
    before = {path: path.read_bytes() for path in (tmp_path / "first").rglob("*") if path.is_file()}
    parts = distgpu.load(tmp_path / "first").add(da.from_array(X[2200:2900], 99))
    parts.add(store(tmp_path / "x", X[2900:]), out=tmp_path / "second")
    for index in parts, distgpu.load(tmp_path / "second"), pickle.loads(pickle.dumps(parts)):
        assert index.n_rows_ == len(X)
        assert_array_equal(index.list_sizes_, whole.list_sizes_)
        assert_same_arrays(index.search(QUERIES, 40, 3), whole.search(QUERIES, 40, 3))
    with pytest.raises(ValueError, match="would alter"):
        distgpu.load(tmp_path / "first").add(X, out=tmp_path / "first")
    assert before == {path: path.read_bytes() for path in before}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second", "x"]


def test_a_failed_add_or_fit_changes_nothing(backend):
    index, bad = small_pq().fit(X[:1000]), X[1000:].copy()
    expected, bad[1999, 5] = small_pq().fit(X[:1000]), np.nan
    for call in index.add, index.fit:
        with pytest.raises(ValueError, match="row 1,999"):
            call(bad)
    assert_same_index(index, expected)
    assert_same_index(index.add(X[1000:]), expected.add(X[1000:]))


@pytest.mark.parametrize("form", ["array", "zarr", "dask"])
def test_a_bad_row_in_the_sample_is_named_by_its_own_number(backend, form, tmp_path):
    rows = gaussian(80_000, 4)
    rows[70_001:70_030] = np.inf
    given = {"array": rows, "dask": da.from_array(rows, 7000)}.get(form)
    given = store(tmp_path / "x", rows, 7000) if given is None else given
    with pytest.raises(ValueError, match=r"X has NaN or infinity in row 70,0[0-2]\d") as error:
        IVFFlat(128).fit(given, out=tmp_path / "index")
    assert (str(tmp_path / "x") in str(error.value)) == (form == "zarr")
    assert {path.name for path in tmp_path.iterdir()} <= {"x"}


def test_ids_are_the_users_or_a_datasets_or_count_on(backend, tmp_path):
    ids = 2**63 - 1 - 3 * np.arange(len(X))
    group = zarr.create_group(tmp_path / "group")
    group["vector"], group["id"] = X, ids
    stored = distgpu.open(tmp_path / "group", column="vector", id_column="id")
    index = IVFFlat(4).fit(X[:100], ids[:100].tolist()).add(stored[100:200]).add(X[200:300])
    index.add(X[300:400], ids=da.from_array(ids[300:400].astype("u8"), 7))
    expected = [*ids[:200], *range(200, 300), *ids[300:400]]
    index.save(tmp_path / "index")
    for own in index, distgpu.load(tmp_path / "index"):
        assert own.search(X[:400], 1)[1].ravel().tolist() == expected
    assert small_pq().fit(stored).search(X[:9], 1, refine=99)[1].ravel().tolist() == expected[:9]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.arange(3000.0), "must be integers"),
        ([f"doc-{row}" for row in range(3000)], "must be integers"),
        (np.arange(3000) - 1, "-1 in row 0"),
        (da.from_array(np.arange(3000, dtype="u8") + np.uint64(2**63 - 2999)), "in row 2,999"),
        (range(2999), "2,999 values"),
        (np.zeros((3000, 1), int), "1 dimension"),
    ],
)
def test_other_ids_are_refused_before_training(ids, message, monkeypatch):
    monkeypatch.delattr(estimators, "train")
    with pytest.raises(ValueError, match=message):
        small_pq().fit(X, ids)


@pytest.mark.parametrize("allow", [range(0, 30_000, 70), {20: 0, 5000: 0, 7: 0}.keys(), []])
def test_only_allowed_ids_are_found(backend, allow):
    ids = 10 * np.arange(len(X))
    _, found = IVFFlat(12).fit(X, ids).search(QUERIES, 5, allow=allow)
    costs = np.where(np.isin(ids, list(allow)), true_matrix(QUERIES, X, "euclidean"), np.inf)
    assert_array_equal(found, np.where(np.sort(costs) < np.inf, ids[costs.argsort()], -1)[:, :5])


def test_evaluate_measures_what_search_finds(backend):
    index, truth = small_pq(pq_dim=12).fit(X, 7 * np.arange(len(X))), distgpu.knn(QUERIES, X, 10)[1]
    table = index.evaluate(QUERIES)
    assert list(table) == [1, 2, 4, 8, 12]
    for n_probes, share in table.items():
        assert share == pytest.approx(recall(index.search(QUERIES, 10, n_probes)[1], 7 * truth))
    assert index.evaluate(QUERIES, n_probes=12, refine=300) == {12: 1}
    # A row that stands for a query is not its own neighbour.
    sampled = index.evaluate(k=1, n_probes=[12])[12]
    assert sampled == pytest.approx(index.evaluate(embeddings(np, 999, 24, 2), 1, 12)[12], abs=0.07)
    flat = IVFFlat(12).fit(X[:2000]).add(X[2000:2100]).evaluate()
    assert flat[1] < flat[4] < flat[12] == 1


def test_results_take_the_form_of_the_queries(backend, tmp_path):
    index = small_pq().fit(X)
    expected, path = index.search(QUERIES, 3), store(tmp_path / "queries", QUERIES)
    with dask.config.set({"distgpu.memory-limit": "600kB"}):  # several batches
        lazy = index.search(path, 3), index.search(QUERIES.tolist(), 3, out=tmp_path / "found")
    for found in lazy:
        assert all(isinstance(array, da.Array) for array in found)
        assert_same_arrays(found, expected)
    assert_array_equal(zarr.open_array(tmp_path / "found" / "ids"), expected[1])


@needs_gpu
@pytest.mark.parametrize("options", [{"pq_bits": 8}, {"pq_dim": 7, "metric": "cosine"}])
def test_a_gpu_gives_the_cpus_index_and_device_arrays(options):
    import cupy

    index = small_pq(**options).fit(cupy.asarray(X), cupy.arange(len(X)) + 5)
    found = [index.search(cupy.asarray(QUERIES), 10, 3, refine) for refine in (1, 3)]
    assert all(isinstance(array, cupy.ndarray) for pair in found for array in pair)
    with dask.config.set({"distgpu.backend": "cpu"}):
        expected = small_pq(**options).fit(X, np.arange(len(X)) + 5)
        assert_same_index(index, expected)
        for pair, refine in zip(found, (1, 3), strict=True):
            assert_same_arrays(pair, expected.search(QUERIES, 10, 3, refine))


def test_defaults_follow_the_shape_and_the_seed_matters():
    index = IVFPQ(max_iter=2).fit(X)
    assert (index.n_lists_, index.pq_dim_, index.codebooks_.shape) == (46, 16, (256, 24))
    assert_same_index(clone(index).fit(X), index)
    other = clone(index).set_params(random_state=1).train(X)
    assert (other.cluster_centers_ != index.cluster_centers_).any()
    design, size = IVFPQ()._design((10**9, 768), 0)
    assert (replace(design, seed=1).n_lists, design.groups, design.subspaces) == (63_244, 31, 192)
    assert size == 256 * design.n_lists


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IVFPQ(200).fit(X[:100]), "at least 256 rows.*has 100.*IVFFlat"),
        (lambda: IVFFlat(101).fit(X[:100]), "n_lists=101.*100 rows"),
        (lambda: IVFFlat(2**20 + 1).fit(X), "n_lists.*1,048,576"),
        (lambda: IVFPQ(pq_bits=3).fit(X), "pq_bits.*from 4 to 8"),
        (lambda: IVFPQ(pq_dim=25).fit(X), "pq_dim=25.*24 columns"),
        (lambda: IVFPQ(opq="yes").fit(X), "opq must be"),
        (lambda: IVFPQ(train_fraction=0).fit(X), "train_fraction"),
        (lambda: IVFFlat(metric="manhattan").fit(X), "metric must be one of"),
        (lambda: IVFFlat().train(X).search(X, 1), "no rows yet"),
        (lambda: IVFFlat().fit(X[:9]).search(X, 10), "the 9 rows.*not 10"),
        (lambda: IVFFlat().fit(X[:9]).search(X[:, :3], 1), "3 columns.*takes 24"),
        (lambda: IVFFlat().fit(X[:9]).add(X[:, :3]), "3 columns.*takes 24"),
        (lambda: IVFFlat().fit(X[:9]).search(X, 1, 0), "n_probes"),
        (lambda: IVFFlat().fit(X[:9]).search(X, 1, refine=0.5), "refine"),
        (lambda: IVFFlat().fit(X[:9]).search(X, 1, allow=X[:9, 0] > 0), "flatnonzero"),
        (lambda: IVFFlat().fit(X[:9]).search([[0] * 24, [np.nan] * 24], 1), "queries.*row 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_index_that_is_not_fitted_says_so():
    with pytest.raises(NotFittedError):
        IVFPQ().add(X)
