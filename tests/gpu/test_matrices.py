"""The GPU's matrices of distances and Gram kernels, against float64."""

import sys
from functools import partial
from itertools import permutations, product

import dask.config
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import pairwise_kernels

import distgpu
from distgpu.backend.metrics import DISTANCES, Terms
from distgpu.backend.precision import FLOAT32
from distgpu.backend.protocol import NonFiniteError, Rows
from distgpu.backend.select import get_backend
from tests.conftest import needs_gpu
from tests.gpu.cases import on_a_card
from tests.matrix_oracles import (
    DISTRIBUTIONS,
    assert_kl_to_sixty_digits,
    assert_true_distances,
    nearly_equal_rows,
    plain_kernels,
    true_distances,
)

PRODUCTS = ("euclidean", "sqeuclidean", "cosine", "inner_product")
SUMMED = ("manhattan", "chebyshev", "canberra", "braycurtis", "jensenshannon", "kl_divergence")


@pytest.fixture(autouse=True)
def on_gpu(both):
    with dask.config.set({"distgpu.backend": "gpu"}):
        yield


@pytest.fixture(params=["tensor cores", *on_a_card("narrow", "narrow and turned")])
def each_way(both, monkeypatch, request):
    """Small float32 matrices of narrow rows would otherwise all be summed as they lie."""
    if request.param == "tensor cores":
        for name in "FEW_OTHERS", "PRODUCT_WIDTH", "DIFFERENCE_WIDTH":
            monkeypatch.setattr(f"distgpu.backend.gpu.narrow.{name}", 0)
    elif request.param == "narrow and turned":
        monkeypatch.setattr("distgpu.backend.gpu.narrow.FEW_PAIRS", 0)


@pytest.fixture
def square(both, monkeypatch):
    """Sums of terms in square tiles, however small the matrix."""
    monkeypatch.setattr(sys.modules["distgpu.backend.gpu.sum_terms"], "THIN", 0)


@pytest.fixture
def truncating(both, monkeypatch):
    """A model of tensor cores for the interpreter, whose BLAS rounds, and by a row's place too.

    They add 16 exact products at a time to a sum, each cut off 25 bits below the largest.
    """

    def cut(values, largest, bits):
        unit = np.ldexp(1.0, np.frexp(largest)[1] - 1 - bits)
        return np.trunc(values / unit) * unit

    def dot(builder, x, y, totals, *options):
        sums = totals.data.astype(float)
        for first in range(0, len(y.data), 16):
            step = slice(first, first + 16)
            terms = np.concatenate(
                [x.data.T[step, :, None].astype(float) * y.data[step, None], sums[None]]
            )
            sums = cut(terms, abs(terms).max(axis=0), 25).sum(axis=0)
            sums = cut(sums, sums, 23)
        return type(totals)(sums.astype(np.float32), totals.dtype)

    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot)


def noise(count, width, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal((count, width)).astype(dtype)


def check(X, Y, metric, p=2):
    found = distgpu.pairwise_distances(X, Y, metric, p)
    assert_true_distances(found, X, Y, metric, p)
    return found


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", DISTANCES)
def test_every_metric(metric, dtype):
    X = noise(7, 19, dtype=dtype) * (noise(7, 19, 1) > -0.5)
    X = abs(X) if metric in DISTRIBUTIONS else X
    found = check(X, X[:5], metric, p=3)
    if metric not in ("inner_product", "russellrao"):
        assert not found.diagonal().any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kl_between_nearly_equal_rows(dtype):
    X, Y = nearly_equal_rows(20, dtype)
    assert_kl_to_sixty_digits(distgpu.pairwise_distances(X, Y, "kl_divergence"), X, Y)


@pytest.mark.parametrize("metric", ["kl_divergence", "jensenshannon"])
def test_shares_down_to_the_least_normal_float32(metric):
    X = np.float32([[0.5, 0.5, 2.0**-126], [0.75, 2.0**-120, 0.25], [0.5, 0.5, 0]])
    check(X, X, metric)


@pytest.mark.parametrize(("metric", "width"), [("sqeuclidean", 40), ("manhattan", 3)])
def test_several_tiles_and_no_row_changes_another(metric, width, truncating):
    X, Y = noise(131, width), noise(133, width, 1)
    X[-1], X[0] = Y[-1], X[0] * 1e9
    found = check(X, Y, metric)
    assert_array_equal(distgpu.pairwise_distances(X[126:], Y, metric), found[126:])


def test_more_than_one_band_of_tiles(each_way):
    check(noise(2100, 2), noise(70, 2, 1), "inner_product")


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize(
    ("metric", "p"),
    [("euclidean", 2), ("cosine", 2), ("canberra", 2), ("minkowski", 0.5), ("minkowski", 7)],
)
def test_extreme_scales(metric, p, scale):
    X = noise(5, 9) * np.float32(scale)
    found = check(X, X, metric, p)
    assert_allclose(found, true_distances(X, X, metric, p), 1e-5, 1e-6 * (metric == "cosine"))


@pytest.mark.parametrize("scale", [1e-30, 1e30, *on_a_card(1e-40, 1e-20, 1e19)])
def test_euclidean_at_the_ends_of_the_range(scale, each_way):
    X = np.vstack([noise(5, 9) * np.float32(scale), noise(2, 9, 1)])
    assert not check(X, X, "euclidean").diagonal().any()


@pytest.mark.parametrize("length", [132, *on_a_card(37, 133)])
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_narrow_rows_give_the_same_bits_turned_or_not(metric, length, monkeypatch):
    X, Y = noise(35, 7), noise(length, 7, 1).astype(np.float16)
    found = check(X, Y, metric)
    monkeypatch.setattr("distgpu.backend.gpu.narrow.FEW_PAIRS", 0)
    assert_array_equal(distgpu.pairwise_distances(X, Y, metric), found)


@pytest.mark.parametrize(
    ("metric", "p"),
    [("minkowski", 5), *on_a_card(*product(SUMMED, [2]), *product(["minkowski"], [2.5, 3, 4, 8]))],
)
def test_thin_and_square_tiles_give_the_same_bits(metric, p, request):
    X, Y = abs(noise(5, 37)), abs(noise(7, 37, 1))
    low, narrow = check(X, Y, metric, p), check(Y, X, metric, p)
    request.getfixturevalue("square")
    assert_array_equal(distgpu.pairwise_distances(X, Y, metric, p), low)
    assert_array_equal(distgpu.pairwise_distances(Y, X, metric, p), narrow)


@pytest.mark.parametrize("bad", [np.inf, *on_a_card(np.nan)])
@pytest.mark.parametrize(("metric", "count"), [("chebyshev", 3), *on_a_card(("euclidean", 40))])
def test_kernels_find_a_bad_value_on_either_side(metric, count, bad, each_way):
    """The public calls check a `Y` on the host before any kernel sees it."""
    gpu, measure = get_backend("gpu"), DISTANCES[metric].measure
    compare = gpu.sum_terms if isinstance(measure, Terms) else partial(gpu.pairwise, finish=None)
    for spoiled, column in (0, 0), (1, -1):
        values = [noise(count, 19), noise(70, 19, 1)]
        values[spoiled][-1, column] = bad
        for sides in permutations(Rows(gpu.asarray(side), FLOAT32) for side in values):
            with pytest.raises(NonFiniteError):
                compare(*sides, measure)


@pytest.mark.parametrize("count", [2, 30])
def test_a_bad_row_is_named_where_terms_are_summed(both, count):
    good, spoiled = noise(count, 5), noise(40, 5, 1)
    spoiled[37, 1] = np.nan

    def refused():
        with pytest.raises(ValueError, match="X has NaN or infinity in row 37"):
            distgpu.pairwise_distances(spoiled, good, "hamming")
        for name, sides in ("data", (good, spoiled)), ("queries", (spoiled, good)):
            with pytest.raises(ValueError, match=f"{name} has NaN or infinity in row 37"):
                distgpu.knn(*sides, 1, "chebyshev")

    both(refused)


@needs_gpu
def test_the_length_of_a_strip_changes_no_bit(monkeypatch):
    X = noise(300, 40)
    X[150:] = X[:150] * np.float32(1.001)
    found = check(X[::60], X, "euclidean")
    monkeypatch.setattr("distgpu.backend.gpu.matrix_tiles.WARPS_A_MULTIPROCESSOR", 0)
    assert_array_equal(distgpu.pairwise_distances(X[::60], X), found)


def test_jensen_shannon_keeps_its_digits_at_every_ratio():
    shares = np.concatenate([np.geomspace(1e-30, 0.01, 50), np.linspace(0.01, 0.4999, 200)])
    X, Y = np.float32([shares, 1 - shares]).T, np.float32([[0.5, 0.5], [1, 0], [0.001, 0.999]])
    found, expected = check(X, Y, "jensenshannon"), true_distances(X, Y, "jensenshannon")
    assert_allclose(found, expected, rtol=2e-5, atol=3e-7)


@pytest.mark.parametrize("width", [20, *on_a_card(7, 9, 11, 17, 24, 32, 48, 70)])
@pytest.mark.parametrize("length", [132, *on_a_card(128, 320)])
def test_gram_kernels_lose_less_than_a_plain_product(width, length, truncating):
    X, Y = noise(64, width), noise(length, width, 1)
    for metric, gamma in ("linear", 1), ("rbf", 0.01), ("rbf", 1), ("rbf", 4):
        options = {"metric": metric, "gamma": gamma / width}
        expected = plain_kernels(X.astype(float), Y.astype(float), **options)
        found, plain = distgpu.pairwise_kernels(X, Y, **options), plain_kernels(X, Y, **options)
        assert abs(found - expected).mean() <= abs(plain - expected).mean(), options


def test_rbf_from_one_to_underflow():
    X = np.float32([*np.linspace(0, 12, 300), 1e10, 3e38])[:, None]
    found = distgpu.pairwise_kernels(X, X[:1], "rbf", gamma=0.75)
    with np.errstate(over="ignore"):
        expected = np.exp(-0.75 * np.square(X).astype(float))
    assert_allclose(found, expected, rtol=1.5e-7, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("p", [3, *on_a_card(4, 8)])
def test_whole_powers_in_and_out_of_range(p):
    X = noise(8, 5) * np.geomspace(1e-14, 1e14, 8, dtype=np.float32)[:, None]
    found = distgpu.pairwise_distances(X, X * 2, "minkowski", p)
    assert_allclose(found, true_distances(X, X * 2, "minkowski", p), rtol=6e-7)
    assert distgpu.pairwise_distances(X[4:5], X[4:5] * 2, "minkowski", p) == found[4, 4]


def test_an_order_too_high_for_float32_gives_the_largest_gap():
    X = noise(4, 5)
    found = distgpu.pairwise_distances(X, X, "minkowski", 1e300)
    assert_allclose(found, true_distances(X, X, "chebyshev"), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", PRODUCTS)
def test_offsets_outliers_and_near_duplicates(metric, dtype):
    X = noise(24, 33, dtype=dtype) + 1000
    X[12:] = X[:12]
    X[0] *= 1e14
    X[1], X[2] = 0, np.nextafter(X[2], np.inf)
    check(X, X, metric)


def test_distances_on_both_sides_of_what_is_trusted(truncating):
    centre = noise(1, 70)
    near = centre + noise(30, 70, 1) * np.geomspace(1e-4, 1, 30, dtype=np.float32)[:, None]
    check(near, np.concatenate([centre, noise(9, 70, 2)]), "sqeuclidean")


@pytest.mark.parametrize(("metric", "width"), [("inner_product", 512), ("cosine", 530)])
def test_truncation_does_not_add_up_over_terms_of_one_sign(metric, width, truncating):
    X = abs(noise(12, width))
    X[:6] = X[:6, :1]
    check(X, X, metric)


def test_products_of_coordinates_far_below_a_rows_largest(each_way):
    X, Y = noise(4, 20), noise(5, 20, 1)
    X[:, 0], Y[:, 0] = [1e6, 1e12, 1e30, 1], 0
    X[3] *= 1e-30
    check(X, Y, "inner_product")
    check(Y, X, "inner_product")


@pytest.mark.parametrize("metric", ["sqeuclidean", "inner_product", "manhattan"])
def test_wide_rows_keep_their_small_terms(metric):
    X = np.full((2, 1100), 2e-4 if metric in PRODUCTS else 5e-8, np.float32)
    X[0, 0], X[1] = 1, -X[1]
    Y = X[:1] if metric == "inner_product" else 0 * X[:1]
    found = distgpu.pairwise_distances(X, Y, metric)
    assert_allclose(found, true_distances(X, Y, metric), rtol=2e-6)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(
    "types", [(np.float16, np.int8), (np.uint8, ml_dtypes.bfloat16), (np.float32, np.float64)]
)
def test_two_stored_types(metric, types, each_way):
    values = abs(noise(6, 5) * 20).round()
    check(values.astype(types[0]), values[:4].astype(types[1]), metric)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("linear", {}),
        ("rbf", {"gamma": 0.02}),
        ("sigmoid", {"gamma": 0.1, "coef0": 0.3}),
        ("sigmoid", {"gamma": 1e-12, "coef0": 1e-9}),
        ("poly", {"gamma": 0.1, "coef0": -9, "degree": 3}),
        ("poly", {"gamma": 0.1, "coef0": -9, "degree": 4}),
        ("poly", {"gamma": 0.1, "coef0": 9, "degree": 2.5}),
        ("poly", {"gamma": 0, "coef0": -1, "degree": 2001}),
    ],
)
def test_gram_kernels(metric, options, dtype, each_way):
    X = noise(6, 10, dtype=dtype)
    found = distgpu.pairwise_kernels(X, metric=metric, **options)
    expected = pairwise_kernels(X.astype(float), metric=metric, **options)
    assert found.dtype == dtype
    bound = 1e-6 if dtype == np.float32 else 1e-13
    assert_allclose(found, expected, rtol=0, atol=bound * abs(expected).max())
    assert metric != "rbf" or (found.diagonal() == 1).all()
