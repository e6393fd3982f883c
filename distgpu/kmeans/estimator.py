"""`KMeans`: parameters, checks, results and saving, over `lloyd`."""

import warnings
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from distgpu.backend.arrays import placeholder
from distgpu.backend.metrics import METRICS, Metric
from distgpu.backend.precision import Precision, precision_for
from distgpu.backend.protocol import Array
from distgpu.checks import Seed
from distgpu.kmeans.assignment import label_rows
from distgpu.kmeans.jobs import fit_job, labelling_job
from distgpu.kmeans.lloyd import fit_kmeans, score_kmeans
from distgpu.kmeans.parameters import check_parameters
from distgpu.kmeans.work import label_types
from distgpu.runtime.block import Block
from distgpu.runtime.fitted import Fitted
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, map_rows, map_rows_lazily, run
from distgpu.runtime.output import Path
from distgpu.runtime.results import mapping_work

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult

UNFINISHED = "X may have many equal rows, or max_iter may be too low"


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Fitted):
    """K-means with exact assignments and exact sums, on a CPU, a GPU or a Dask cluster.

    The same data, parameters and seed give the same bits, on any number of workers.

    Parameters
    ----------
    n_clusters : int
    metric : {"euclidean", "cosine"}
        With "cosine" the rows and the centres count as unit vectors: spherical k-means.
    init : {"k-means++", "random"}, or array, Dataset or path of shape (n_clusters, d)
    n_init : int or "auto"
        How many seedings to fit, keeping the lowest inertia. "auto" is 10 for "random", else 1.
    max_iter : int
    tol : float
        Stop when the centres' squared moves add up to no more than this share of the columns'
        mean variance.
    balanced : bool
        Split large clusters with the centres of small ones, aiming for none over twice the mean.
    random_state : int, numpy.random.RandomState or None
    checkpoint : path or URL of a folder
        Where `fit` keeps snapshots. Run again on the same data and parameters, it goes on from
        the last one.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, d)
    cluster_sizes_ : ndarray of shape (n_clusters,)
    labels_, distances_ : arrays of shape (n,)
        Each row's nearest centre and its distance to it: NumPy for a NumPy `X`, CuPy for a
        device array, and Dask arrays for the rest.
    inertia_ : float
        The weighted sum of the squared Euclidean distances, or of the cosine distances.
    n_iter_ : int

    Examples
    --------
    >>> model = KMeans(2, init=[[0.0], [5.0]]).fit([[0.0], [2.0], [10.0], [12.0]])
    >>> model.labels_.tolist(), model.cluster_centers_.tolist(), model.inertia_
    ([0, 0, 1, 1], [[1.0], [11.0]], 4.0)
    """

    saved_kind = "kmeans"
    per_row = "labels", "distances"
    model_arrays = "cluster_centers", "cluster_sizes"
    model_values = "inertia", "n_iter"

    checkpoint: Path = None  # for a pickle that has none
    cluster_centers_: np.ndarray
    labels_: Any
    distances_: Any

    def __init__(
        self,
        n_clusters: int = 8,
        metric: str = "euclidean",
        init: Any = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 100,
        tol: float = 1e-4,
        balanced: bool = False,
        random_state: Seed = 0,
        checkpoint: Path = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.balanced = balanced
        self.random_state = random_state
        self.checkpoint = checkpoint

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Cluster `X`, an array, Dataset or path of shape (n, d). Weights have the shape (n,)."""
        parameters = self.get_params(deep=False)
        job, options = fit_job(parameters, X, sample_weight)
        checkpoint = checkpoint_for(parameters.pop("checkpoint"), job, vars(options))
        fit, per_row = run(job, fit_kmeans, options, checkpoint=checkpoint)
        self._check_columns(X, job.rows.data, reset=True)
        self.labels_, self.distances_ = per_row
        self.cluster_centers_, self.cluster_sizes_ = fit.centres, fit.sizes
        self.inertia_, self.n_iter_ = fit.inertia, fit.n_iter
        # Neither `set_params` nor a change to the file of given centres alters a fitted model.
        self._fitted_parameters = parameters | {"init": options.init}
        self._warn_of_empty_clusters(job.precision)
        if self.balanced and job.weights is None:
            self._warn_of_imbalance()
        return self

    def predict(self, X: Any) -> Any:
        """The nearest centre of each row of `X`, as int32 of shape (n,).

        >>> model = KMeans(2, init=[[0.0], [5.0]]).fit([[0.0], [2.0], [10.0], [12.0]])
        >>> model.predict([[4.0], [7.0]]).tolist(), model.transform([[4.0]]).tolist()
        ([0, 1], [[3.0, 7.0]])
        """
        return map_rows(self.job_for_predict(X), label_rows, self.cluster_centers_)[0]

    def transform(self, X: Any) -> Any:
        """Each row's distance to each centre, of shape (n, n_clusters). It is lazy if `X` is."""
        return map_rows_lazily(self.job_for_transform(X), _to_centres, self.cluster_centers_)[0]

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """The inertia of `X` under these centres, negated so that higher is better."""
        rows = self._fitted_input(X)
        job = labelling_job(rows, sample_weight, self._metric, self.cluster_centers_)
        return -run(job, score_kmeans, self.cluster_centers_)[0]

    def _to_save(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        parameters, values, arrays = super()._to_save()
        del values["n_features_in"]  # The centres show it.
        if isinstance(parameters["init"], np.ndarray):
            arrays["init"] = parameters.pop("init")
        if not isinstance(parameters["random_state"], Integral):
            parameters["random_state"] = None
        return parameters, values, arrays

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        model = super().from_saved(saved)
        model.n_features_in_ = model.cluster_centers_.shape[1]
        model.init = model.__dict__.pop("init_", model.init)
        model._fitted_parameters = saved.parameters | {"init": model.init}
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    @property
    def _metric(self) -> Metric:
        return METRICS[self._fitted_parameters["metric"]]

    def check_parameters(self, n_rows: int | None = None) -> None:
        """Raise ValueError now for a parameter that no data, or none so long, could make right."""
        check_parameters(self.get_params(deep=False), n_rows)

    def job_for_fit(self, X: Any, sample_weight: Any = None) -> Job:
        """What `fit` would run, for a memory plan."""
        return fit_job(self.get_params(deep=False), X, sample_weight)[0]

    def job_for_predict(self, X: Any) -> Job:
        """What `predict` would run, for a memory plan."""
        return labelling_job(self._fitted_input(X), None, self._metric, self.cluster_centers_)

    def job_for_transform(self, X: Any) -> Job:
        rows, centres = self._fitted_input(X), self.cluster_centers_
        precision = precision_for(rows.dtype, centres.dtype)
        matrix = np.dtype((precision.dtype, (len(centres),)))
        return Job(rows, self._metric, precision, mapping_work(centres, precision.dtype, (matrix,)))

    def as_if_fitted(self, X: Any) -> Self:
        """A model of the shapes and types that `fit` would give, in zeros that take no memory."""
        rows, model = as_input(X, "X"), type(self)(**self.get_params(deep=False))
        (n_rows, width), precision = rows.shape, precision_for(rows.dtype)
        model._fitted_parameters, model.n_features_in_ = self.get_params(deep=False), width
        model.cluster_centers_ = placeholder((self.n_clusters, width), precision.dtype)
        model.cluster_sizes_ = placeholder((self.n_clusters,), np.int64)
        model.labels_, model.distances_ = (
            placeholder((n_rows,), t) for t in label_types(precision)
        )
        return model

    def _fitted_input(self, X: Any) -> Input:
        check_is_fitted(self)
        rows = as_input(X, "X")
        self._check_columns(X, rows.data, reset=False)
        return rows

    def _warn_of_empty_clusters(self, precision: Precision) -> None:
        filled = np.count_nonzero(self.cluster_sizes_)
        if filled < self.n_clusters:
            farthest = as_input(self.distances_.max(keepdims=True), "distances_", ndim=1)
            # Scaling a unit row to length 1 again may move its last bits.
            rounding = precision.error**2 if self.metric == "cosine" else 0
            cause = (
                f"X has only {filled} distinct rows"
                if farthest.in_memory()[0] <= rounding
                else UNFINISHED
            )
            message = f"Only {filled} of {self.n_clusters} clusters have rows: {cause}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _warn_of_imbalance(self) -> None:
        if (ratio := self.cluster_sizes_.max() / self.cluster_sizes_.mean()) > 2:
            message = f"The largest cluster is {ratio:.1f} times the mean size: {UNFINISHED}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _to_centres(block: Block, centres: Array) -> tuple[Array]:
    block.origin.require_finite(block.backend, block.rows.values)
    return (block.backend.matrix(block.rows, block.prepare(centres), block.metric),)
