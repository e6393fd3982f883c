"""`nearest` is the first minimum of the reference distance, and that is close to the truth."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import distgpu
from distgpu.backend.metrics import METRICS
from tests.oracles import check_nearest, gaussian

BOTH = ("fused", "split")
EVERY_KIND_OF_SCREEN = ("euclidean", "cosine", "inner_product")


def pair(width=128, dtype=np.float32, rows=300, centres=70):
    return gaussian(rows, width, dtype), gaussian(centres, width, dtype, seed=1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_method_gives_the_exact_answer(backend, metric, dtype):
    check_nearest(backend, *pair(128, dtype, 1001, 517), metric, (*BOTH, "auto"))


@pytest.mark.parametrize(
    ("width", "metric"),
    [
        (1, "euclidean"),
        (1, "cosine"),
        (3, "euclidean"),
        (1009, "euclidean"),
        (1009, "inner_product"),
        (4096, "euclidean"),
        (4096, "cosine"),
    ],
)
def test_any_width(backend, width, metric):
    check_nearest(backend, *pair(width), metric, BOTH)


@pytest.mark.parametrize("metric", EVERY_KIND_OF_SCREEN)
@pytest.mark.parametrize(("rows", "centres"), [(1, 1), (1, 300), (300, 1), (2, 5000)])
def test_one_row_or_one_centre(backend, metric, rows, centres):
    check_nearest(backend, *pair(rows=rows, centres=centres), metric, BOTH)


@pytest.mark.parametrize(
    ("x_type", "y_type", "metric"),
    [
        (np.float16, np.float16, "euclidean"),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, "cosine"),
        (np.int8, np.int8, "euclidean"),
        (np.int8, np.int8, "inner_product"),
        (np.uint8, np.uint8, "euclidean"),
        (np.uint8, np.uint8, "inner_product"),
        (np.uint8, np.int8, "euclidean"),
        (np.uint8, np.float32, "cosine"),
        (np.float32, np.float64, "euclidean"),
        (np.float64, np.float16, "euclidean"),
    ],
)
def test_stored_types_over_their_whole_range(backend, x_type, y_type, metric):
    def typed(rows, dtype):
        if np.dtype(dtype).kind not in "iu":
            return (rows * 60).astype(dtype)
        limits = np.iinfo(dtype)
        return (rows * 90 + limits.min + 128).clip(limits.min, limits.max).astype(dtype)

    X, Y = pair(dtype=np.float64)
    check_nearest(backend, typed(X, x_type), typed(Y, y_type), metric, BOTH)


@pytest.mark.parametrize(
    ("dtype", "metric", "exponents"),
    [
        (np.float32, "euclidean", (-36, -30, -20, -10, 10, 20, 30, 36)),
        (np.float32, "cosine", (-42, -30, -20, 20, 30, 37)),
        (np.float32, "sqeuclidean", (-18, 17)),
        (np.float32, "inner_product", (-17, 17)),
        (np.float64, "euclidean", (-300, -160, -40, 40, 160, 300)),
        (np.float64, "cosine", (-300, 300)),
        (np.float64, "sqeuclidean", (-150, 150)),
        (np.float64, "inner_product", (-150, 150)),
    ],
)
def test_any_scale_at_which_the_type_holds_the_answer(backend, dtype, metric, exponents):
    X, Y = pair(dtype=np.float64, rows=100, centres=40)
    for scale in 10.0 ** np.array(exponents):
        check_nearest(backend, (X * scale).astype(dtype), (Y * scale).astype(dtype), metric, BOTH)


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_rows_and_centres_at_opposite_scales(backend, metric):
    X, Y = pair()
    for scale in (1e30, 1e-30):
        check_nearest(backend, X * scale, Y / scale, metric, BOTH)


@pytest.mark.parametrize("metric", EVERY_KIND_OF_SCREEN)
@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.float32, 1e3), (np.float32, -1e6), (np.float64, 1e13)]
)
def test_large_offsets(backend, metric, dtype, offset):
    X, Y = pair(dtype=dtype)
    check_nearest(backend, X + offset, Y + offset, metric, BOTH)


@pytest.mark.parametrize("metric", EVERY_KIND_OF_SCREEN)
@pytest.mark.parametrize(
    ("dtype", "size"), [(np.float32, 1e6), (np.float32, 1e20), (np.float32, 1e36), (float, 1e305)]
)
def test_huge_outliers(backend, metric, dtype, size):
    X, Y = pair(dtype=dtype, rows=100, centres=40)
    wild_x, wild_y = X.copy(), Y.copy()
    wild_x[[0, 50]] *= size
    wild_y[[0, 20]] *= size
    check_nearest(backend, wild_x, Y, metric, BOTH)
    check_nearest(backend, X, wild_y, metric, BOTH)
    if metric != "inner_product":
        check_nearest(backend, wild_x, wild_y, metric, BOTH)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_whose_differences_overflow(backend, dtype):
    X, Y = pair(3, dtype)
    largest = np.finfo(dtype).max
    X[:2, 0], Y[5:8, 0] = (largest, -largest), (-largest, 0.9 * largest, -0.5 * largest)
    with np.errstate(over="ignore"):
        assert check_nearest(backend, X, Y, methods=BOTH)[1][:2].tolist() == [6, 5]


def test_a_product_that_overflows_downwards_loses(backend):
    X, Y = map(np.abs, pair())
    expected = distgpu.nearest(X, Y[1:], "inner_product")
    Y[0] = -np.finfo(np.float32).max
    for method in BOTH:
        products, indices = distgpu.nearest(X, Y, "inner_product", method)
        assert_array_equal(products, expected[0])
        assert_array_equal(indices, expected[1] + 1)


def test_far_apart_groups_keep_their_fine_detail(backend):
    X, Y = pair()
    for rows in (X, Y):
        rows[::3] += 1e5
        rows[1::3] *= 1e-12
    check_nearest(backend, X, Y, methods=BOTH)


@pytest.mark.parametrize("metric", EVERY_KIND_OF_SCREEN)
@pytest.mark.parametrize("width", [3, 128])
def test_the_first_of_many_equal_centres_wins(backend, metric, width):
    X, distinct = pair(width, rows=900, centres=5)
    copies = np.random.default_rng(0).integers(5, size=1500)
    indices = check_nearest(backend, X, distinct[copies], metric, BOTH)[1]
    assert set(indices) <= set(np.unique(copies, return_index=True)[1])


@pytest.mark.parametrize("metric", EVERY_KIND_OF_SCREEN)
def test_ties_between_different_centres(backend, metric):
    X, Y = (np.sign(rows) for rows in pair(centres=600))
    check_nearest(backend, X, Y, metric, BOTH)


@pytest.mark.parametrize("metric", EVERY_KIND_OF_SCREEN)
def test_centres_closer_together_than_a_screen_can_see(backend, metric):
    X, Y = pair(centres=400)
    check_nearest(backend, X, Y[np.arange(400) % 4] + 1e-6 * Y, metric, BOTH)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_equal_rows_are_at_exactly_zero(backend, metric):
    X = gaussian(300, 128) * 7 + 100
    distances, indices = distgpu.nearest(X, X, metric)
    assert_array_equal(indices, np.arange(300))
    assert not distances.any()


@pytest.mark.parametrize("value", [0, 5])
@pytest.mark.parametrize("metric", METRICS)
def test_constant_input(backend, metric, value):
    X = np.full((40, 128), value, np.float32)
    assert not check_nearest(backend, X, X[:9], metric, BOTH)[1].any()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.01, np.float32), (0.01, np.float16), (1e-5, np.float64), (1e-12, np.float32)],
)
@pytest.mark.parametrize("method", BOTH)
def test_small_multiples_of_the_identity(backend, value, dtype, method):
    X = (value * np.eye(8)).astype(dtype)
    square = 2 * float(X[0, 0]) ** 2
    for metric, apart in (("sqeuclidean", square), ("euclidean", square**0.5)):
        distances, indices = distgpu.nearest(X, X[:4], metric, method)
        assert indices.tolist() == [0, 1, 2, 3, 0, 0, 0, 0]
        assert_allclose(distances, [0] * 4 + [apart] * 4, rtol=2 * np.finfo(distances.dtype).eps)


@pytest.mark.parametrize("method", BOTH)
def test_copies_of_small_centres_get_their_own(backend, method):
    centres, own = 0.01 * np.eye(5, 8, dtype=np.float32), np.arange(1000) % 5
    distances, indices = distgpu.nearest(centres[own], centres, method=method)
    assert_array_equal(indices, own)
    assert not distances.any()


def test_close_wide_rows_keep_their_digits(backend):
    X, Y = (np.full((1, 1000), value, np.float32) for value in (1.0, 1.001))
    assert check_nearest(backend, X, Y, methods=BOTH)[0] == pytest.approx(0.031624254, rel=2e-7)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1), (np.float32, 1e-28), (np.float16, 1), (float, 1e-280)]
)
def test_rows_that_differ_in_their_last_bit(backend, dtype, scale):
    X = gaussian(100, 128, dtype) * scale
    Y = X.copy()
    Y[:, 7] = np.nextafter(X[:, 7], dtype(np.inf))
    distances, indices = check_nearest(backend, X, Y, methods=BOTH)
    assert_array_equal(distances, Y[:, 7] - X[:, 7])
    assert_array_equal(indices, np.arange(100))
    assert (distances > 0).all()
    assert_array_equal(distgpu.nearest(X, np.vstack([Y, X]))[1], np.arange(100, 200))


def test_float16_rows_whose_squares_overflow_float16(backend):
    X = np.random.default_rng(0).uniform(0, 1000, (300, 512)).astype(np.float16)
    assert np.isfinite(check_nearest(backend, X[50:], X[:50], methods=BOTH)[0]).all()


def test_all_products_negative_over_many_blocks(backend):
    X, Y = map(np.abs, pair(rows=700, centres=3001))
    assert (check_nearest(backend, X, -Y, "inner_product", BOTH)[0] < 0).all()


def test_cosine_puts_an_all_zero_row_at_one_from_every_row(backend):
    X, Y = map(np.abs, pair())
    X[[0, 17]], X[100:], Y[[3, 9]] = 0, -X[100:], 0
    distances, indices = check_nearest(backend, X, Y, "cosine", BOTH)
    assert distances[[0, 17]].tolist() == [1, 1]
    assert indices[[0, 17]].tolist() == [0, 0]
    assert (distances[1:17] < 1).all()
    assert (distances[100:] == 1).all()
    assert (indices[100:] == 3).all()


def test_cosine_with_mostly_zero_centres(backend):
    X, Y = pair()
    Y[2:] = 0
    assert set(check_nearest(backend, X, Y, "cosine", BOTH)[1]) == {0, 1, 2}


def rows_of(magnitudes):
    signed = magnitudes | magnitudes.map(lambda value: -value) | st.sampled_from([0.0, 1.0, 2.0])
    return arrays(np.float32, st.tuples(st.integers(1, 12), st.just(3)), elements=signed)


@pytest.mark.parametrize(
    ("metric", "bits"), [("euclidean", 100), ("cosine", 120), ("inner_product", 55)]
)
@given(data=st.data())
def test_any_mix_of_magnitudes(backend, metric, bits, data):
    rows = rows_of(st.floats(2.0**-bits, 2.0**bits, width=32))
    check_nearest(backend, data.draw(rows), data.draw(rows), metric, BOTH)
