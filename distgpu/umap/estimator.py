"""`UMAP`: its parameters, and what it does with them."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from distgpu.backend.arrays import to_host
from distgpu.backend.select import backend_holding
from distgpu.backend.selection import Neighbours
from distgpu.checks import Seed, seed_for
from distgpu.distances.knn import knn
from distgpu.neighbors.given import Given
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, in_form_of, preview
from distgpu.runtime.output import Path
from distgpu.runtime.shelved_jobs import run_shelved
from distgpu.umap import inputs, jobs
from distgpu.umap.learnt import Learnt
from distgpu.umap.parameters import (
    METRICS,
    check_parameters,
    epochs_for,
    placing_schedule,
    schedule_for,
    weighting_for,
)


@dataclass(repr=False, eq=False)
class UMAP(TransformerMixin, Learnt):
    """A layout in few dimensions that keeps each row near its neighbours, as umap-learn's does.

    Parameters
    ----------
    n_neighbors : int
        It counts the row itself. More keep more of the whole shape, and less detail.
    n_components : int
    metric : str
        Any distance of `knn_graph`, or "precomputed" for a square matrix of them.
    n_epochs : int
        By default 500 for up to 10,000 rows, and else 200.
    learning_rate : float
    init : "auto", "spectral", "random" or array of shape (n, n_components)
        "auto" is spectral.
    min_dist, spread : float
        How close rows may be laid, and the scale of the layout.
    a, b : float
        The curve of likeness, 1 / (1 + a d^2b). By default fitted to `min_dist` and `spread`.
    set_op_mix_ratio : float
        From 0, which links rows that list each other, to 1, which links them if either does.
    local_connectivity : float
        How many of a row's neighbours have the full weight.
    disconnection_distance : float
        Rows that are so far apart are not linked. By default the most that the metric can give.
    repulsion_strength : float
    negative_sample_rate : int
        How many random rows push a row away, for each that pulls it.
    target_metric : str
        "categorical" for labels, with -1 for unknown. A distance makes `y` continuous.
    target_weight : float
        From 0 to 1: how much `y` counts beside `X`.
    target_n_neighbors : int
        For a continuous `y`. With -1, `n_neighbors`.
    precomputed_knn : (indices, distances)
        Each row's neighbours in place of a search, with itself first.
    random_state : int, numpy.random.RandomState or None
    transform_seed : int
    checkpoint : path or URL
        A folder from which a killed `fit` goes on.
    low_memory, n_jobs, verbose, tqdm_kwds, angular_rp_forest, force_approximation_algorithm
        Accepted for umap-learn's sake. They change nothing.
    nearest_neighbor_backend, transform_queue_size, dens_lambda, dens_frac, dens_var_shift
        Likewise.
    metric_kwds, target_metric_kwds, output_metric, output_metric_kwds, transform_mode
        Only the default is supported.
    unique, densmap, output_dens, compatibility_layout, optimizer
        Likewise.

    Attributes
    ----------
    embedding_ : array of shape (n, n_components)
        NumPy for a NumPy `X`, CuPy for a device array, and a Dask array for the rest.
    graph_ : scipy.sparse.csr_matrix of shape (n, n)
        The fuzzy simplicial set.
    a_, b_ : float

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(40, 3)) + np.repeat([[0], [50]], 20, axis=0)
    >>> model = UMAP(n_neighbors=5, n_epochs=20).fit(X)
    >>> model.embedding_.shape, model.graph_[:20, 20:].nnz
    ((40, 2), 0)
    """

    n_neighbors: int = 15
    n_components: int = 2
    metric: str = "euclidean"
    metric_kwds: Any = None
    output_metric: str = "euclidean"
    output_metric_kwds: Any = None
    n_epochs: int | None = None
    learning_rate: float = 1.0
    init: Any = "auto"
    min_dist: float = 0.1
    spread: float = 1.0
    low_memory: bool = True
    n_jobs: int | None = -1
    set_op_mix_ratio: float = 1.0
    local_connectivity: float = 1.0
    repulsion_strength: float = 1.0
    negative_sample_rate: int = 5
    transform_queue_size: float = 4.0
    a: float | None = None
    b: float | None = None
    random_state: Seed = 0
    angular_rp_forest: bool = False
    target_n_neighbors: int = -1
    target_metric: str = "categorical"
    target_metric_kwds: Any = None
    target_weight: float = 0.5
    transform_seed: int = 42
    transform_mode: str = "embedding"
    force_approximation_algorithm: bool = False
    verbose: bool = False
    tqdm_kwds: Any = None
    unique: bool = False
    densmap: bool = False
    dens_lambda: float = 2.0
    dens_frac: float = 0.3
    dens_var_shift: float = 0.1
    output_dens: bool = False
    disconnection_distance: float | None = None
    precomputed_knn: Any = (None, None, None)
    compatibility_layout: bool | None = None
    optimizer: str | None = None
    nearest_neighbor_backend: str = "auto"
    checkpoint: Path = None

    def check_parameters(self, n_rows: int | None = None) -> None:
        """Raise ValueError now for a parameter that no data could make right."""
        check_parameters(self.get_params(deep=False))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Lay out the rows of `X`: an array, sparse matrix, Dataset, path or `Graph`.

        Parameters
        ----------
        y : array of shape (n,)
            Labels or values that the layout is to follow too. See `target_metric`.
        """
        given, k = self._checked(X)
        n_rows, parameters = given.rows.shape[0], self.get_params(deep=False)
        if k + 1 < self.n_neighbors:
            warnings.warn(f"X has only {n_rows} rows, so n_neighbors is {k + 1}.", stacklevel=2)
        preview(self._planned_layout(given, k, y))  # refuses what is too large, before the search
        parameters["random_state"] = seed = seed_for(self.random_state)
        start = inputs.start_of(given, self.init, self.n_components)
        target = None if y is None else self._target(inputs.target_values(y, n_rows), seed)
        linked = inputs.with_precomputed_graph(given, parameters, k)
        linked.require_others(k, f"n_neighbors={self.n_neighbors}")
        metric = linked.graph.metric if linked.graph else self.metric
        is_dense = isinstance(linked.rows, Input)  # Sparse rows are searched with no checkpoint.
        lists = linked.neighbours(k, metric, seed, self.checkpoint if is_dense else None)

        weighting, schedule = weighting_for(parameters, metric), schedule_for(parameters, n_rows)
        order = jobs.Order(weighting, target, start, int(self.n_components), schedule)
        job = self._layout_job(lists, y)
        checkpoint = checkpoint_for(self.checkpoint, job, order._asdict())
        (embedding,) = run_shelved(job, jobs.layout_table, order, checkpoint=checkpoint)[1]

        self._keep_rows(given, are_distances=self.metric == "precomputed")
        self._hash_rows()
        self._keep_order(order, parameters)
        self.embedding_, self.graph_metric_ = embedding, metric
        self.knn_distances_, self.knn_indices_ = lists
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        return self.fit(X, y).embedding_

    def transform(self, X: Any) -> Any:
        """Place rows in the fitted layout, each by itself. Fitted rows get their `embedding_`."""
        given, fitted, parameters = self._new_rows(X), self._rows, self._fitted_parameters
        self._require_unchanged_rows()
        rows = inputs.kept_rows(given.rows)
        embedding = to_host(as_input(self.embedding_, "embedding_").in_memory())
        if inputs.are_same(rows, fitted):
            own = embedding.copy()
            return in_form_of(given.rows, own) if isinstance(given.rows, Input) else own
        k, metric = self.knn_indices_.shape[1] + 1, self.graph_metric_
        lists, schedule = Neighbours(*knn(rows, fitted, k, metric)), placing_schedule(parameters)
        job = jobs.placing_job(lists, embedding.shape, schedule.n_epochs)
        model = (
            embedding.astype(np.float32, copy=False),
            weighting_for(parameters, metric),
            schedule,
        )
        return run_shelved(job, jobs.placing_table, *model)[1][0]

    def jobs_for_fit(self, X: Any, y: Any = None) -> list[Job]:
        """The graph's job, if any, and the layout's, for a memory plan. This reads no rows."""
        given, k = self._checked(X)
        is_searched = self.metric != "precomputed" and self.precomputed_knn[0] is None
        searches = given.jobs(k, self.metric) if is_searched else []
        return [*searches, self._planned_layout(given, k, y)]

    def job_for_transform(self, X: Any) -> Job:
        """What `transform` would run once it has searched, for a memory plan."""
        lists = self._new_rows(X).planned_neighbours(self.knn_indices_.shape[1] + 1)
        return jobs.placing_job(lists, self.embedding_.shape, 0)

    def as_if_fitted(self, X: Any) -> Self:
        """A model of the shapes and types that `fit` would give, in zeros that take no memory."""
        (given, k), model = self._checked(X), type(self)(**self.get_params(deep=False))
        model._keep_rows(given, are_distances=self.metric == "precomputed")
        model.embedding_ = given.planned_neighbours(self.n_components).costs
        model.knn_indices_ = given.planned_neighbours(k).ids
        return model

    def _checked(self, X: Any) -> tuple[Given, int]:
        """The input, and how many neighbours each row is to have beside itself."""
        self.check_parameters()
        given = Given.of(X)
        if given.graph and given.graph.metric not in METRICS:
            raise ValueError(f"UMAP needs distances, and X's metric is {given.graph.metric}.")
        k = _others(self.n_neighbors, given.rows.shape[0])
        given.require_others(k, f"n_neighbors={self.n_neighbors}")
        return given, k

    def _target_others(self, n_rows: int) -> int:
        own = self.target_n_neighbors
        return _others(self.n_neighbors if own == -1 else own, n_rows)

    def _target(self, values: np.ndarray, seed: int) -> np.ndarray | Neighbours:
        if self.target_metric == "categorical":
            return inputs.classes_of(values)
        rows, k = as_input(values, "y"), self._target_others(len(values))
        rows.origin().require_finite(backend_holding(rows.data), rows.data.astype(float))
        return Given(rows.data, rows).neighbours(k, self.target_metric, seed, self.checkpoint)

    def _planned_layout(self, given: Given, k: int, y: Any) -> Job:
        return self._layout_job(given.planned_neighbours(k), y)

    def _layout_job(self, lists: Neighbours, y: Any) -> Job:
        n_rows = len(lists.ids)
        is_continuous = y is not None and self.target_metric != "categorical"
        n_epochs = epochs_for(self.get_params(deep=False), n_rows)
        target_k = self._target_others(n_rows) * is_continuous
        return jobs.layout_job(lists, target_k, int(self.n_components), n_epochs)

    def _new_rows(self, X: Any) -> Given:
        check_is_fitted(self)
        if (given := Given.of(X)).graph or self._rows is None:
            raise ValueError(
                "transform searches the fitted rows for new ones, so neither may be a graph or "
                "precomputed distances. Pass the rows themselves, to fit and to transform."
            )
        self._check_columns(X, given.rows, reset=False)
        return given

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.pairwise = True, self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _others(n_neighbors: int, n_rows: int) -> int:
    """As in umap-learn, a row lists at most all but one of the rows, itself included."""
    return max(1, min(int(n_neighbors), n_rows - 1) - 1)
