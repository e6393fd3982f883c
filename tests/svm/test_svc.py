"""SVC against scikit-learn's, and against the conditions of optimality."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

import distgpu
from distgpu import SVC
from tests.oracles import assert_same_arrays, gaussian
from tests.svm.helpers import classes, outcome

pytestmark = pytest.mark.usefixtures("backend")

KERNELS = [
    {"kernel": "linear"},
    {"kernel": "poly", "degree": 2, "coef0": 1, "gamma": "auto"},
    {"kernel": "rbf", "C": 10},
    {"kernel": "sigmoid", "gamma": 0.005},
]


def fitted_beside_the_reference(X, y, weights=None, **options):
    return [kind(tol=1e-6, **options).fit(X, y, weights) for kind in (SVC, svm.SVC)]


@pytest.mark.parametrize("options", KERNELS, ids=lambda options: options["kernel"])
@pytest.mark.parametrize(("k", "dtype"), [(2, np.float32), (4, np.float64)])
def test_it_learns_what_scikit_learn_does(options, k, dtype):
    (X, y), new = classes(700, k, dtype), gaussian(100, 6, dtype)
    ours, theirs = fitted_beside_the_reference(X, y, **options)
    for shape in "ovr", "ovo":
        found, expected = (
            model.set_params(decision_function_shape=shape).decision_function(new)
            for model in (ours, theirs)
        )
        assert found.dtype == dtype
        assert_allclose(found, expected, atol=2e-4)
    for name in "classes_", "support_", "n_support_", "support_vectors_":
        assert_array_equal(getattr(ours, name), getattr(theirs, name))
    for name in "dual_coef_", "intercept_", *["coef_"] * (options["kernel"] == "linear"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=0.01)
    assert hasattr(ours, "coef_") == hasattr(theirs, "coef_")
    assert_array_equal(ours.predict(new), theirs.predict(new), strict=True)
    assert ours.score(X, y) == theirs.score(X, y)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 2: 0.1}])
def test_weights_and_broken_ties(class_weight):
    (X, y), new = classes(200, 3), gaussian(2000, 6, np.float64)
    weights, y = np.arange(200) % 4, np.where(np.arange(200) < 50, 0, y)
    options = {"class_weight": class_weight, "break_ties": True, "gamma": 0.3}
    ours, theirs = fitted_beside_the_reference(X, y, weights, **options)
    assert_allclose(ours.decision_function(new), theirs.decision_function(new), atol=1e-4)
    assert_array_equal(ours.predict(new), theirs.predict(new))
    assert_allclose(ours.class_weight_, theirs.class_weight_)
    assert weights[ours.support_].all()


@pytest.mark.parametrize(
    ("n", "kernel", "dtype"), [(70, "rbf", "f4"), (70, "linear", "f8"), (700, "linear", "f4")]
)
def test_with_every_row_at_its_bound_the_intercept_is_midway(n, kernel, dtype):
    """The reference gets costs that add up exactly, or its own rounding would choose an end."""
    y = np.arange(n) % 7 < 2
    X = gaussian(n, 4, dtype) + y[:, None]
    ours = SVC(kernel=kernel, C=2.725e-6, class_weight="balanced").fit(X, y)
    theirs = svm.SVC(kernel=kernel, C=2**-20, class_weight={False: 2, True: 5}).fit(X, y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-5)


def test_a_class_with_no_weight_never_wins():
    X, y = classes(90, 3)
    model, kept = SVC(gamma=0.2, class_weight={0: 0}).fit(X, y), y != 0
    assert_array_equal(model.predict(X), SVC(gamma=0.2).fit(X[kept], y[kept]).predict(X))


@settings(max_examples=20)
@given(st.integers(2, 400), st.integers(1, 400), st.sampled_from([1e-3, 1, 100]))
def test_the_result_is_optimal(n, distinct, C):
    """Few distinct rows give equal rows of both classes."""
    rng = np.random.default_rng(n)
    X, signs = gaussian(distinct, 3)[rng.integers(distinct, size=n)], np.resize([1, -1], n)
    model, alphas = SVC(C=C, gamma=1).fit(X, signs), np.zeros(n)
    alphas[model.support_] = model.dual_coef_[0] * signs[model.support_]
    margins = signs * (rbf_kernel(X.astype(float), gamma=1) @ (alphas * signs) + model.intercept_)
    assert alphas.min() >= 0 and alphas.max() <= C and abs(alphas @ signs) < 1e-4 * C
    assert (margins[alphas < C] > 1 - 1.2e-3).all() and (margins[alphas > 0] < 1 + 1.2e-3).all()


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1000)])
def test_any_scale_and_offset(scale, offset):
    X, y = classes(150, 2)
    X = (X * scale + offset).astype(np.float32)
    ours, theirs = fitted_beside_the_reference(X, y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)


@pytest.mark.parametrize(("k", "offset", "dtype"), [(2, 1e3, "f4"), (3, 1e5, "f4"), (2, 1e8, "f8")])
def test_a_linear_kernel_on_rows_far_from_zero(k, offset, dtype):
    X, y = classes(200, k)
    far = (X + offset).astype(dtype)
    near, options = far.astype(float) - offset, {"tol": 1e-5, "decision_function_shape": "ovo"}
    ours = SVC(kernel="linear", **options).fit(far, y)
    expected = svm.SVC(kernel="linear", **options).fit(near, y).decision_function(near)
    assert_allclose(ours.decision_function(far), expected, atol=1e-3)
    assert_allclose((far @ ours.coef_.T + ours.intercept_).squeeze(), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_narrow_types_count_as_their_values(dtype):
    X, y = classes(100, 3)
    X = (X * 20 + 128).clip(0, 255).astype(dtype)
    assert_same_arrays(*(outcome(SVC().fit(rows, y), rows) for rows in (X, X.astype("f4"))))


def test_rows_wider_than_the_usual_limit():
    X, y = gaussian(8, 100_000), np.arange(8) % 2
    ours, theirs = fitted_beside_the_reference(X, y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-4)
    with pytest.raises(ValueError, match="131,073 columns, and the limit is 131,072"):
        SVC().fit(np.zeros((2, 131_073)), [0, 1])


@pytest.mark.parametrize(
    "names",
    [
        np.array(["b", "é", "a"]),
        np.array(["b", "c", "a"], object),
        np.array([2**62, -1, -7]),
        np.array([2.0, -1.0, 5.0], np.float32),
        np.array([True, False, True]),
        np.array(["2020-01-02", "1999-01-01", "2021-01-01"], "datetime64[ns]"),
        np.array([3, 1, 2], "timedelta64[s]"),
    ],
    ids=lambda names: names.dtype.name,
)
def test_any_labels_are_predicted_saved_and_pickled(names, tmp_path):
    X, y = gaussian(30, 2) + 20 * (np.arange(30) % 3)[:, None], np.resize(names, 30)
    weights = None if names.dtype.kind in "mM" else {y[0]: 2}
    model = SVC(class_weight=weights).fit(X, y)
    model.save(tmp_path / "model")
    for copy in distgpu.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(X), y, strict=True)
        assert_same_arrays(outcome(copy, X), outcome(model, X))
        assert clone(copy).get_params() == model.get_params()


def test_dates_stay_dates_for_lazy_rows():
    X, y = np.float32([[0], [1]]), np.array(["2020-01-02", "1999-01-01"], "datetime64[ns]")
    assert_array_equal(SVC().fit(X, y).predict(da.from_array(X)).compute(), y, strict=True)


def test_labels_of_numpy_s_string_type():
    y = np.array(["yes", "no"], np.dtypes.StringDType())
    assert SVC().fit([[0], [1]], y).score([[0], [1]], y) == 1


def test_class_weights_for_digits_as_text():
    X, y = [[0], [1]], ["1", "2"]
    assert SVC(class_weight={"2": 5}).fit(X, y).class_weight_.tolist() == [1, 5]
    with pytest.raises(ValueError, match="class_weight has 2, which is no label"):
        SVC(class_weight={2: 5}).fit(X, y)


@pytest.mark.parametrize(("scale", "size"), [(1e-25, "small"), (1e-19, "small"), (1e25, "large")])
def test_a_variance_out_of_range_is_not_taken_for_none(scale, size):
    with pytest.raises(ValueError, match=f"variance of X is too {size}"):
        SVC().fit(np.float32([[0], [scale]]), [0, 1])


def test_equal_values_have_a_gamma_of_one():
    assert SVC().fit(np.full((2, 2), 3.0), [0, 1]).gamma_ == 1


def test_a_row_that_overflows_the_kernel_gets_no_label():
    model = SVC(kernel="poly").fit(np.float32([[1], [2]]), [0, 1])
    with pytest.raises(ValueError, match="overflow the kernel in float32 in row 1"):
        model.predict(np.float32([[1], [1e15]]))


def test_a_fit_that_is_cut_short_says_so():
    with pytest.warns(ConvergenceWarning, match="stopped after 7 steps"):
        model = SVC(max_iter=7).fit(*classes(100, 2))
    assert (model.n_iter_.tolist(), model.fit_status_) == ([7], 1)


def test_a_hard_margin_ends_even_if_there_is_none(monkeypatch):
    model = SVC(kernel="linear", C=np.inf)
    assert_allclose(model.fit([[0], [1], [3]], [0, 0, 1]).coef_, [[1]])
    monkeypatch.setattr("distgpu.svm.estimator.MOST_STEPS", 1000)
    with pytest.warns(ConvergenceWarning):
        model.fit([[0], [1], [3]], [0, 1, 0])


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "precomputed"},
        {"probability": True},
        {"C": 0},
        {"gamma": -1},
        {"gamma": "wide"},
        {"degree": 1.5},
        {"tol": 0},
        {"max_iter": 0},
        {"cache_size": None},
        {"class_weight": {0: -1}},
        {"break_ties": True, "decision_function_shape": "ovo"},
    ],
)
def test_a_parameter_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        SVC(**options).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": [[0], [np.nan], [2]]}, "X has NaN or infinity in row 1"),
        ({"X": np.float32([[0], [1e15], [2]])}, "not finite. Scale X"),
        ({"y": [1, 1, 1]}, "y has 1 class"),
        ({"y": [0, 1]}, "2 labels, but X has 3 rows"),
        ({"y": [0, 1, np.nan]}, "y has NaN or infinity in row 2"),
        ({"y": np.array(["a", None, "b"])}, "missing labels"),
        ({"y": ["a", np.nan, "b"]}, "missing labels"),
        ({"y": np.array(["2020", "NaT", "2021"], "datetime64[D]")}, "y has NaT in row 1"),
        ({"y": [0.5, 1.5, 2]}, "continuous"),
        ({"X": np.zeros((3000, 1)), "y": range(3000)}, "3,000 classes"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight has a negative value.* row 1"),
        ({"sample_weight": [1, 0, 1]}, "1 class with a weight above zero"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        SVC(kernel="poly", gamma=1).fit(**{"X": [[0], [1], [2]], "y": [0, 1, 0]} | change)
