"""`SVC`: parameters, checks, results and saving, over `training` and `voting`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from distgpu.backend.arrays import placeholder, to_host
from distgpu.backend.metrics import GRAM_KERNELS
from distgpu.backend.precision import precision_for
from distgpu.backend.select import get_backend
from distgpu.checks import (
    Seed,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    require_seed,
)
from distgpu.kmeans.parameters import as_weights
from distgpu.runtime.fitted import Fitted
from distgpu.runtime.inputs import Input, as_input, is_dask
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, map_rows, map_rows_lazily, run
from distgpu.runtime.output import Path
from distgpu.svm import linear, voting
from distgpu.svm.classes import Classes, check_class_weight, encoded, labels_on_host, weights_of
from distgpu.svm.kernel import Kernel
from distgpu.svm.sizes import fit_job
from distgpu.svm.smo import Stop
from distgpu.svm.training import Problem, Trained, train

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult

WIDEST = 1 << 17
"""Wider rows could overflow the fixed-point squared lengths of a GPU's Gram kernels. The usual,
lower limit is for neighbour searches."""
LEAST_TOLERANCE = 1e-12
MOST_STEPS, MOST_STEPS_A_ROW = 100_000_000, 100
"""With no `max_iter`, the larger of these ends a pair that would never converge."""
SNAPSHOT_FORMAT = 2
"""Raise it when a `Descent` changes its meaning, so that a fit starts again from an older one."""


@dataclass(repr=False, eq=False, kw_only=True)
class SVC(ClassifierMixin, Fitted):
    """A support vector classifier, with a machine for each pair of classes.

    The same data and parameters give the same bits, on any number of workers.

    Parameters
    ----------
    C : float
        What a row on the wrong side of the margin costs.
    kernel : {"linear", "poly", "rbf", "sigmoid"}
    degree : int
        Of "poly".
    gamma : {"scale", "auto"} or float
        "scale" is 1 / (d * X.var()), and "auto" is 1 / d.
    coef0 : float
        Of "poly" and "sigmoid".
    shrinking, verbose, random_state
        Accepted, and without effect.
    probability : False
    tol : float
        Stop when no two rows break the conditions of optimality by this much.
    cache_size : float
        Megabytes of kernel values to keep, beside the working set's. It changes no result.
    class_weight : dict, "balanced" or None
        By label, a factor of C.
    max_iter : int
        The most steps for a pair of classes, or -1.
    decision_function_shape : {"ovr", "ovo"}
        A column for each class, or for each pair.
    break_ties : bool
        Whether equal votes are settled by the decisions, and not by the order of the classes.
    checkpoint : path or URL of a folder
        Where `fit` keeps snapshots, to go on from when it is run again.

    Attributes
    ----------
    classes_, class_weight_, n_support_ : ndarrays of shape (k,)
    support_, support_vectors_ : ndarrays of shapes (m,) and (m, d), sorted by class
    dual_coef_ : ndarray of shape (k - 1, m)
    intercept_, n_iter_ : ndarrays of shape (k * (k - 1) / 2,)
    coef_ : ndarray of shape (k * (k - 1) / 2, d), for the linear kernel
    gamma_ : float
    fit_status_ : 0 if every pair converged, and otherwise 1

    Examples
    --------
    >>> model = SVC(kernel="linear").fit([[0.0], [1.0], [3.0], [5.0]], ["no", "no", "yes", "yes"])
    >>> model.predict([[1.5], [4.0]]).tolist(), model.decision_function([[4.0]]).round(3)
    (['no', 'yes'], array([2.]))
    """

    saved_kind = "svc"
    model_arrays = (
        *("support", "support_vectors", "n_support", "dual_coef"),
        *("intercept", "class_weight", "n_iter"),
    )
    model_values = "classes", "gamma", "fit_status"

    C: float = 1.0
    kernel: str = "rbf"
    degree: int = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    probability: bool = False
    tol: float = 1e-3
    cache_size: float = 200
    class_weight: dict[Any, float] | str | None = None
    verbose: bool = False
    max_iter: int = -1
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    random_state: Seed = 0
    checkpoint: Path = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the labels `y` of the rows of `X`, an array, Dataset or path of shape (n, d)."""
        rows = self._checked(X)
        names, classes = encoded(labels_on_host(y, n_rows := rows.shape[0]))
        by_class, weights = weights_of(rows, names, classes, self.class_weight, sample_weight)
        costs = np.multiply(weights, self.C, out=weights, where=weights > 0)
        most = self.max_iter if self.max_iter > 0 else max(MOST_STEPS, MOST_STEPS_A_ROW * n_rows)
        stop = Stop(max(float(self.tol), LEAST_TOLERANCE), int(most))
        problem = Problem(classes, costs, self._given_kernel, stop, self._cache_bytes)

        job = self._job(rows, classes)
        identity = {"codes": classes.codes, "costs": costs, "solver": [*problem.kernel, *stop]}
        checkpoint = checkpoint_for(self.checkpoint, job, identity | {"format": SNAPSHOT_FORMAT})
        trained, _ = run(job, train, problem, checkpoint=checkpoint)

        self._check_columns(X, rows.data, reset=True)
        self.classes_, self.class_weight_ = names, by_class
        self._keep_trained(trained, classes.codes)
        self.fit_status_ = int((gap := trained.machines.gaps.max()) >= stop.tolerance)
        if self.fit_status_:
            message = (
                f"The solver stopped after {most:,} steps, at a gap of {gap:.1e} where tol is "
                f"{self.tol}. Scale the columns of X, lower C, or raise max_iter."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        """The class that wins the most pairs, for each row."""
        rows, (voters, vectors) = self._fitted_input(X), self._voters()
        self._check_ties()
        job = voting.deciding_job(rows, voters, vectors, self._device_labels.dtype)
        read = partial(voting.winner, self._device_labels, self.break_ties)
        (found,) = map_rows(job, partial(voting.decide, voters, read), vectors)
        if self._device_labels is self.classes_:
            return found
        if is_dask(found):
            is_text = self.classes_.dtype.kind == "U"  # a Dataset has that as objects
            names = self.classes_.astype(object) if is_text else self.classes_
            return found.map_blocks(partial(np.take, names), meta=names[:0])
        return self.classes_[to_host(found)]

    def decision_function(self, X: Any) -> Any:
        """With two classes a value for each row, positive for the second. With more, a column for
        each class or each pair."""
        rows, (voters, vectors) = self._fitted_input(X), self._voters()
        read, result = self._decisions(rows)
        job = voting.deciding_job(rows, voters, vectors, result)
        return map_rows_lazily(job, partial(voting.decide, voters, read), vectors)[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows that get their label."""
        rows = self._fitted_input(X)
        found, labels = (labels_on_host(given, rows.shape[0]) for given in (self.predict(X), y))
        weights = as_weights(sample_weight, rows)
        return accuracy_score(labels, found, sample_weight=weights and to_host(weights.in_memory()))

    @property
    def coef_(self) -> np.ndarray:
        check_is_fitted(self)
        if self._fitted_parameters["kernel"] != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        weights = voting.weights_by_pair(self.dual_coef_, self.n_support_)
        return linear.normals(weights, self.support_vectors_, self._centre)

    def check_parameters(self, n_rows: int | None = None) -> None:
        """Raise ValueError now for a parameter that no data could make right."""
        require_choice("kernel", self.kernel, GRAM_KERNELS)
        require_integer("degree", self.degree, 0)
        if isinstance(self.gamma, str) or self.gamma is None:
            require_choice("gamma, if it is no number,", self.gamma, ("scale", "auto"))
        self._given_kernel.entry(np.dtype(np.float64))
        require_number("C", self.C, most=math.inf, above_zero=True)
        require_number("cache_size", self.cache_size, above_zero=True)
        require_number("tol", self.tol, most=1, above_zero=True)
        if self.max_iter != -1:
            require_integer("max_iter, if it is not -1,", self.max_iter, 1)
        if self.probability not in (False, "deprecated"):
            raise ValueError(
                "probability=True is not supported. Wrap the model in scikit-learn's "
                "CalibratedClassifierCV(SVC(), ensemble=False)."
            )
        check_class_weight(self.class_weight)
        require_seed(self.random_state)
        self._check_ties()

    def job_for_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Job:
        """What `fit` would run, for a memory plan. It reads the labels, and no row."""
        rows = self._checked(X)
        _, classes = encoded(labels_on_host(y, rows.shape[0]))
        return self._job(rows, classes)

    def job_for_predict(self, X: Any) -> Job:
        return voting.deciding_job(
            self._fitted_input(X), *self._voters(), self._device_labels.dtype
        )

    def job_for_decision_function(self, X: Any) -> Job:
        rows = self._fitted_input(X)
        return voting.deciding_job(rows, *self._voters(), self._decisions(rows)[1])

    def as_if_fitted(self, X: Any, y: Any) -> Self:
        """A model of the largest shapes that `fit` could give, in zeros that take no memory."""
        rows, model = self._checked(X), type(self)(**self.get_params(deep=False))
        names, classes = encoded(labels_on_host(y, rows.shape[0]))
        # Labels that a workflow has yet to make are all alike.
        count = max(2, len(names))
        model.classes_, model.n_support_ = np.resize(names, count), np.zeros(count, np.int32)
        # A linear model decides by its normals, which would be summed from all these vectors.
        model.n_support_[: len(names)] = 1 if self.kernel == "linear" else classes.sizes
        n_vectors = int(model.n_support_.sum())
        real = precision_for(rows.dtype).dtype
        model.support_vectors_ = placeholder((n_vectors, rows.shape[1]), real)
        model.dual_coef_ = placeholder((count - 1, n_vectors), float)
        model.intercept_, model.gamma_ = np.zeros(math.comb(count, 2)), 1.0
        model._fitted_parameters, model.n_features_in_ = self.get_params(deep=False), rows.shape[1]
        return model

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        model = super().from_saved(saved)
        dtype, names = saved.values["classes"]
        model.classes_ = np.array(names, dtype)
        if isinstance(model.class_weight, list):
            model.class_weight = dict(model.class_weight)
        return model

    def _learnt(self, *names: str) -> dict[str, Any]:
        """Labels of any type are saved as that type's name and plain values."""
        learnt = super()._learnt(*names)
        if (labels := learnt.get("classes")) is not None:
            plain = labels.astype(str) if labels.dtype.kind == "M" else labels
            plain = plain.astype(np.int64) if labels.dtype.kind == "m" else plain
            learnt["classes"] = [labels.dtype.str, plain.tolist()]
        return learnt

    def _keep_trained(self, trained: Trained, codes: np.ndarray) -> None:
        self.gamma_, support, self.support_vectors_, machines = trained
        self.support_, self.n_iter_ = support.astype(np.int32), machines.steps
        self.n_support_ = np.bincount(codes[support], minlength=len(self.classes_)).astype(np.int32)
        self.dual_coef_ = self._sign * machines.coefficients
        self.intercept_ = self._sign * machines.intercepts
        self._fitted_parameters = self.get_params(deep=False) | {"random_state": 0}
        del self._fitted_parameters["checkpoint"]
        if isinstance(self.class_weight, Mapping):  # JSON would turn its keys into text
            self._fitted_parameters["class_weight"] = list(self.class_weight.items())

    def _voters(self) -> tuple[voting.Voters, np.ndarray]:
        """With the vectors that they weigh: the support vectors, or each linear pair's normal."""
        name, degree, coef0 = (
            self._fitted_parameters[key] for key in ("kernel", "degree", "coef0")
        )
        vectors, intercepts, centre = self.support_vectors_, self.intercept_, None
        if name == "linear":
            normals, centre = self.coef_, self._centre
            intercepts = intercepts + (normals * centre).sum(axis=1)
            vectors, weights = normals.astype(vectors.dtype), sparse.eye_array(len(normals)).tocsr()
        else:
            weights = voting.weights_by_pair(self.dual_coef_, self.n_support_)
        kernel, sign = Kernel(name, self.gamma_, degree, coef0), self._sign
        tally = voting.tally_of(len(self.classes_))
        return voting.Voters(kernel, sign * weights, sign * intercepts, tally, centre), vectors

    def _decisions(self, rows: Input) -> tuple[voting.Reader, np.dtype]:
        self._check_ties()
        real = precision_for(rows.dtype, self.support_vectors_.dtype).dtype
        count = len(self.classes_)
        if count == 2:
            return voting.by_pair, real
        if self.decision_function_shape == "ovo":
            return voting.by_pair, np.dtype((real, (len(self.intercept_),)))
        return voting.by_class, np.dtype((real, (count,)))

    @property
    def _centre(self) -> np.ndarray:
        """A linear kernel's sums are taken about it, so that the rows' offset costs no digits."""
        return linear.centre_of(get_backend("cpu"), self.support_vectors_)

    @property
    def _sign(self) -> int:
        """scikit-learn turns a lone pair round, so that the second class is the positive one."""
        return -1 if len(self.classes_) == 2 else 1

    @property
    def _device_labels(self) -> np.ndarray:
        """The classes as a device can hold them."""
        is_numeric = self.classes_.dtype.kind in "biuf"
        return self.classes_ if is_numeric else np.arange(len(self.classes_), dtype=np.int32)

    @property
    def _given_kernel(self) -> Kernel:
        return Kernel(self.kernel, self.gamma, self.degree, self.coef0)

    @property
    def _cache_bytes(self) -> int:
        return int(self.cache_size * 2**20)

    def _job(self, rows: Input, classes: Classes) -> Job:
        return fit_job(rows, classes.sizes, self._cache_bytes, self.kernel == "linear")

    def _checked(self, X: Any) -> Input:
        self.check_parameters()
        return as_input(X, "X", widest=WIDEST)

    def _fitted_input(self, X: Any) -> Input:
        check_is_fitted(self)
        rows = as_input(X, "X", widest=WIDEST)
        self._check_columns(X, rows.data, reset=False)
        return rows

    def _check_ties(self) -> None:
        require_choice("decision_function_shape", self.decision_function_shape, ("ovr", "ovo"))
        require_flag("break_ties", self.break_ties)
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
