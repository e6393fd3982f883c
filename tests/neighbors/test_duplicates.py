"""`find_duplicates`, against the float64 cosines of all earlier rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize

from distgpu import find_duplicates
from distgpu.neighbors import costs
from tests.neighbors.helpers import check_duplicates, structured
from tests.oracles import assert_same_arrays, gaussian
from tests.test_pairwise import drawn

X = structured(4000)


@pytest.fixture
def cheap_cells(monkeypatch):
    monkeypatch.setattr("distgpu.neighbors.cell_search.EXACT_SHARE", 1)
    for name in "CPU", "GPU":
        monkeypatch.setattr(costs, name, getattr(costs, name)._replace(start=0, column=0, entry=0))


@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 60),
    width=st.sampled_from([1, 3, 200]),
    scale=st.sampled_from([1, 1e-12, 1e12]),
    dtype=st.sampled_from([np.float32, np.float64, np.float16, np.int8, np.uint8]),
    threshold=st.floats(0, 1, exclude_min=True),
)
def test_few_rows_are_searched_exactly(backend, seed, count, width, scale, dtype, threshold):
    rows = drawn(seed, count, width, scale, 0, dtype, "cosine")
    found = find_duplicates(rows, threshold)
    assert check_duplicates(found, rows, threshold) == found.recall == 1
    assert found.similarity.dtype == (np.float64 if dtype is np.float64 else np.float32)


@pytest.mark.parametrize(("threshold", "recall"), [(0.95, 0.99), (0.9, 0.7)])
def test_pairs_across_cell_borders_are_found(backend, cheap_cells, threshold, recall):
    found = find_duplicates(X, threshold, recall)
    assert found.method == "cells" and found.recall >= recall
    assert (~found.keep).sum() > 500
    true_recall = check_duplicates(found, X, threshold)
    assert true_recall >= recall
    assert true_recall == pytest.approx(found.recall, abs=(1 - recall) / 2)


def test_rare_duplicates_are_found_though_the_sample_has_few(backend, cheap_cells):
    rows = X.copy()
    rows[-40:] = rows[:40] + 0.01 * structured(40, seed=0)[::-1]
    found = find_duplicates(rows, 0.999)
    assert found.method == "cells"
    assert check_duplicates(found, rows, 0.999) >= 0.95


def test_the_seed_alone_decides_the_result(backend, cheap_cells):
    first, again, other = (find_duplicates(X, 0.9, 0.5, random_state=seed) for seed in (1, 1, 2))
    assert_same_arrays(
        (again.duplicate_of, again.similarity), (first.duplicate_of, first.similarity)
    )
    assert (other.duplicate_of != first.duplicate_of).any()


def test_a_recall_of_1_is_exact(backend, cheap_cells):
    found = find_duplicates(X, recall=1)
    assert (found.method, found.recall, check_duplicates(found, X, 0.95)) == ("exact", 1, 1)


def test_a_chain_keeps_only_its_first_row(backend):
    angles = 0.3 * np.arange(6)
    found = find_duplicates(np.column_stack([np.cos(angles), np.sin(angles)]), np.cos(0.4))
    assert found.duplicate_of.tolist() == [-1, 0, 1, 2, 3, 4]
    assert found.keep.tolist() == [True] + [False] * 5


def test_the_threshold_is_met_to_the_last_bit(backend):
    rows = gaussian(2, 8) + 3
    similarity = float(find_duplicates(rows, 0.5).similarity[1])
    assert not find_duplicates(rows, similarity).keep[1]
    assert find_duplicates(rows, np.nextafter(similarity, 1)).keep[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_a_threshold_of_1_finds_multiples_and_never_zero_rows(backend, dtype):
    first, second = gaussian(2, 50, np.float16).astype(dtype)
    rows = np.array([0 * first, first, second, 0 * first, 4 * first, -first, second])
    assert find_duplicates(rows, 1).duplicate_of.tolist() == [-1, -1, -1, -1, 1, -1, 2]


def test_one_row_is_kept(backend):
    found = find_duplicates([[1.0, 2.0]])
    assert (found.duplicate_of.tolist(), found.keep.tolist(), found.recall) == ([-1], [True], 1)


def test_very_many_copies_all_name_the_first(backend, cheap_cells):
    count = 1_000_000 if backend == "gpu" else 200_000
    found = find_duplicates(np.vstack([-X[:3, :4], np.tile(X[0, :4], (count, 1))]), 0.999)
    assert_array_equal(np.flatnonzero(found.keep), range(4))
    assert (found.duplicate_of[4:] == 3).all() and (found.similarity[4:] == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({name: bad}, f"{name} must be a number above 0 and at most 1, not")
            for name in ("threshold", "recall")
            for bad in (0, -0.5, 1.01, np.nan, "0.9", True, None)
        ),
        ({"random_state": -1}, "random_state must be a whole number"),
        ({"out": ""}, "out must be the path"),
        ({"X": csr_array(X[:9])}, r"X is sparse.*toarray"),
        ({"X": X[:0]}, "X has 0 sample"),
        ({"X": [[1.0], [2.0], [np.nan]]}, "X has NaN or infinity in row 2"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        find_duplicates(**{"X": X[:9]} | change)


def test_rare_duplicates_that_the_sample_misjudges_are_searched_for_again(backend, cheap_cells):
    """The sample's nearest pairs lie in clusters, and the real duplicates between them."""
    random, pairs = np.random.default_rng(0), 150
    rows = (
        normalize(gaussian(25, 64))[random.integers(25, size=20_000)]
        + gaussian(20_000, 64, seed=1) / 10
    )
    originals, aside = normalize(gaussian(pairs, 64, seed=2)), gaussian(pairs, 64, seed=3)
    aside = normalize(aside - (aside * originals).sum(axis=1, keepdims=True) * originals)
    rows[:pairs], rows[-pairs:] = originals, 0.91 * originals + (1 - 0.91**2) ** 0.5 * aside
    found = find_duplicates(rows, 0.9)
    assert found.method == "cells"
    assert (found.duplicate_of[-pairs:] == np.arange(pairs)).mean() >= 0.99
