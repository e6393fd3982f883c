"""The sparse kernels, on inputs small enough for the interpreter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from distgpu import pairwise_distances, pairwise_kernels
from distgpu.backend.cpu import sparse as cpu_sparse
from distgpu.backend.metrics import DISTANCES
from tests.gpu.cases import on_a_card
from tests.matrix_oracles import DISTRIBUTIONS, assert_true_distances, true_distances
from tests.test_sparse_knn import knn

ROWS = np.float32(
    [[1, 0, 2, 0, 0], [0, 3, 0, 0, 0.7], [1, 0, 2, 0, 0], [0, 0, -5, 0.1, 0], [0, 0, 0, 0, 0]]
)


def rows_for(metric):
    return np.abs(ROWS[:-1]) if metric in DISTRIBUTIONS else ROWS


@pytest.mark.parametrize(
    ("metric", "dtype", "scale"),
    [(metric, "f4", 1e-12) for metric in DISTANCES]
    + [(metric, "f8", 1e12) for metric in ("minkowski", "correlation", "jensenshannon", "hamming")],
)
def test_each_metric(both, metric, dtype, scale):
    rows = rows_for(metric).astype(dtype) * scale
    _, found = both(pairwise_distances, sparse.csr_array(rows), rows[1:], metric, 3)
    assert_true_distances(found, rows, rows[1:], metric, 3)
    assert found[0, 1] == 0 or metric in ("inner_product", "russellrao")


@pytest.mark.parametrize("metric", ["poly", "rbf", "sigmoid"])
def test_gram_kernels(both, metric):
    expected, found = both(pairwise_kernels, sparse.csr_array(ROWS), metric=metric)
    assert_allclose(found, expected, rtol=2e-6)


def test_a_long_row_is_taken_in_runs(both):
    rows = np.zeros((3, 300), np.float32)
    rows[0, 2], rows[1, 5:265], rows[2, 264] = 1, np.arange(1, 261), 7
    _, found = both(pairwise_distances, sparse.csr_array(rows), metric="manhattan", Y=rows[::2])
    assert_true_distances(found, rows, rows[::2], "manhattan")
    _, turned = both(pairwise_distances, rows[::2], sparse.csr_array(rows), "manhattan")
    assert_array_equal(turned.T, found)


def test_more_pairs_than_a_tile(both):
    rows = sparse.random_array((270, 40), density=0.02, format="csr", dtype=np.float32, rng=0)
    assert_array_equal(*both(pairwise_distances, rows[:10], rows, "jaccard"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "braycurtis"])
def test_rows_at_every_nearness_keep_their_digits(both, metric, dtype):
    random = np.random.default_rng(0)
    steps = random.standard_normal((30, 12)) * np.geomspace(1e-7, 10, 30)[:, None]
    centre = random.standard_normal((1, 12))
    rows, centre = (centre + steps).astype(dtype), centre.astype(dtype)
    bound = 3e-6 if dtype == "f4" else 1e-14
    for found in both(pairwise_distances, sparse.csr_array(centre), rows, metric):
        assert_allclose(found, true_distances(centre, rows, metric), bound)


@pytest.mark.parametrize("p", [0.5, 1.5, 6, 40, np.inf])
def test_orders_that_are_tallied_and_that_are_not(both, p):
    rows = np.concatenate([ROWS, -ROWS[:1], ROWS[:1] + ROWS[3]])
    for found in both(pairwise_distances, sparse.csr_array(rows), metric="minkowski", p=p):
        assert_true_distances(found, rows, rows, "minkowski", p)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_products_far_below_the_norms(both, dtype):
    rows = np.zeros((12, 14), dtype)
    rows[:, 0], rows[:, 1] = np.geomspace(1e-15, 1, 12), -np.geomspace(1e-14, 0.3, 12)
    rows[:, 2:] = np.eye(12)
    _, found = both(pairwise_distances, sparse.csr_array(rows[::3]), rows, "inner_product")
    assert_true_distances(found, rows[::3], rows, "inner_product")


@pytest.mark.parametrize(
    ("metric", "scale"),
    [("manhattan", 2e38), ("euclidean", 3e38), ("inner_product", 1e19)],
)
def test_own_sums_out_of_range(both, metric, scale):
    rows = np.float32([[1, 1, 0.5, 0], [1, 0.75, 0, 0.25]]) * np.float32(scale)
    _, found = both(pairwise_distances, sparse.csr_array(rows), metric=metric)
    assert_true_distances(found, rows, rows, metric)


@pytest.mark.parametrize("metric", ["euclidean", "jensenshannon", "inner_product"])
def test_full_columns_and_an_entry_that_depends_on_its_pair_alone(both, metric):
    """A row's postings outlast a share of the work, and its entries a stretch of the matrix."""
    random = np.random.default_rng(0)
    rows = random.random((2100, 4), np.float32) * (random.random((2100, 4)) < [1, 0.5, 0.1, 0.01])
    wholes = both(pairwise_distances, sparse.csr_array(rows[:2]), rows, metric)
    parts = both(pairwise_distances, sparse.csr_array(rows[1:2]), rows[-20:], metric)
    for found, part in zip(wholes, parts, strict=True):
        assert_true_distances(found, rows[:2], rows, metric)
        assert_array_equal(part, found[1:, -20:])


def test_the_cpu_merges_only_the_pairs_that_cancel(both, monkeypatch):
    monkeypatch.setattr(cpu_sparse, "TILE_PAIRS", 4)
    rows, merged, with_term = (
        np.float32([[1, 2, 0], [1, 0, 3], [1, 2, 0]]),
        [],
        cpu_sparse.with_term,
    )

    def watching(loop, function):
        def merge(x, y, x_ids, y_ids, norm, width, run):
            if width:
                merged.extend(zip(x_ids, y_ids, strict=True))
            return with_term(loop, function)(x, y, x_ids, y_ids, norm, width, run)

        return merge if loop is cpu_sparse._merge else with_term(loop, function)

    monkeypatch.setattr(cpu_sparse, "with_term", watching)
    assert_allclose(*both(pairwise_distances, sparse.csr_array(rows)), rtol=1e-6)
    assert sorted(merged) == [(0, 0), (0, 2), (1, 1), (2, 0), (2, 2)]


@pytest.mark.parametrize("metric", ["euclidean", "correlation", "kl_divergence"])
def test_long_pairs_are_merged_in_pieces(both, metric, monkeypatch):
    monkeypatch.setattr("distgpu.backend.gpu.sparse_merge.LONG_ROW", 130)
    rows = np.zeros((3, 150), np.float32)
    rows[0, 1:141], rows[2, [3, 148]] = np.arange(1, 141), 5
    rows[1], rows[1, [0, 149]] = rows[0] * 1.01, 0.1
    _, found = both(pairwise_distances, sparse.csr_array(rows[::2]), rows[1:], metric)
    assert_true_distances(found, rows[::2], rows[1:], metric)
    assert found[1, 1] == 0


@pytest.fixture
def crowded(both, monkeypatch):
    """Call it, and rows count as sharing so many columns that the GPU sorts and hashes them."""

    def crowd():
        monkeypatch.setattr("distgpu.backend.gpu.sparse_postings.MANY", -1)
        monkeypatch.setattr("distgpu.backend.gpu.sparse_postings.ENTRIES_A_PAIR", 100)

    return crowd


@pytest.mark.parametrize("dtype", ["f4", *on_a_card("f8")])
def test_the_largest_gap_with_ties_signs_and_rows_that_share_all_their_leaders(
    both, crowded, dtype
):
    random = np.random.default_rng(0)
    rows = random.integers(-3, 9, (9, 40)) * (
        random.random((9, 40)) < np.linspace(1, 0, 9)[:, None]
    )
    rows[1:3, :20], rows[1, 30], rows[2, 20:] = 50 + np.arange(20), 30, 0
    rows, expected = rows.astype(dtype), true_distances(rows, rows[::-1], "chebyshev")
    for _ in "few", "many":
        _, found = both(pairwise_distances, sparse.csr_array(rows), rows[::-1], "chebyshev")
        assert_array_equal(found, expected)
        crowded()


@pytest.mark.parametrize(
    "metric", ["manhattan", *on_a_card("euclidean", "correlation", "braycurtis", "russellrao")]
)
def test_comparing_copies_once_changes_no_bit(both, crowded, metric):
    rows = np.pad(ROWS[[1, 0, 1, 4, 3, 0, 4, 1]], ((0, 0), (0, 20)))
    rows[4, 5:] = 1
    sides = [(sparse.csr_array(rows), others) for others in (None, rows[3:], rows[:2])]
    expected = [both(pairwise_distances, *pair, metric)[1] for pair in sides]
    crowded()
    for pair, matrix in zip(sides, expected, strict=True):
        assert_array_equal(both(pairwise_distances, *pair, metric)[1], matrix)


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_neighbours(both, metric):
    expected, found = both(knn, sparse.csr_array(ROWS), ROWS, 2, metric)
    assert_allclose(found[0], expected[0], atol=1e-6)
    assert_array_equal(found[1], expected[1], strict=True)
