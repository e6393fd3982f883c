"""`TSNE`: its parameters, and the jobs of a fit."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from distgpu.backend.precision import precision_for
from distgpu.backend.selection import Neighbours
from distgpu.checks import Seed, seed_for
from distgpu.distances.neighbours import without_own
from distgpu.neighbors.given import FittedToGraph, Given
from distgpu.runtime.inputs import Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, preview
from distgpu.runtime.output import Path
from distgpu.runtime.shelved_jobs import run_shelved
from distgpu.tsne.jobs import Order, lay_out, layout_job
from distgpu.tsne.parameters import check_parameters, require_distances, schedule_for
from distgpu.tsne.principal import principal_components, principal_job


@dataclass(repr=False, eq=False)
class TSNE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, FittedToGraph):
    """A layout in which each row stays near its neighbours, by t-distributed neighbour embedding.

    Parameters
    ----------
    n_components : int
        Up to 3, or with "exact" up to 32.
    perplexity : float
        About how many neighbours count for each row. Three times as many are searched for.
    early_exaggeration : float
        The factor on the attraction in the first 250 steps.
    learning_rate : float or "auto"
        "auto" is the rows over 4 times `early_exaggeration`, but at least 50.
    max_iter : int
        The most steps, and 250 or more.
    n_iter_without_progress : int
        It stops once the divergence has not fallen for more steps than this.
    min_grad_norm : float
        It stops once the gradient is no longer than this.
    metric : str
        Any of `knn_graph`'s distances, or "precomputed" for a square matrix of them.
    init : {"pca", "random"} or array of shape (n, n_components)
        With only a graph or distances to go by, "pca" starts as "random" does.
    method : {"fft", "barnes_hut", "exact"}
        How the repulsion is summed. "exact" also takes all other rows as neighbours, or all that a
        graph has.
    angle : float
        A tree's cell stands for its points where its width is at most this share of its distance.
    random_state : int, numpy.random.RandomState or None
    checkpoint : path or URL
        A folder from which a killed `fit` goes on.
    metric_params : None
    verbose, n_jobs
        Accepted for scikit-learn's sake. They change nothing.

    Attributes
    ----------
    embedding_ : array of shape (n, n_components)
        NumPy for a NumPy `X`, CuPy for a device array, and a Dask array for the rest.
    kl_divergence_, learning_rate_ : float
    n_iter_ : int
        The last step's number, from 0.

    Examples
    --------
    >>> from distgpu import knn_graph
    >>> X = np.float32([[0, 0], [0, 1], [2, 0], [9, 9], [9, 7], [6, 8]])
    >>> layout = TSNE(perplexity=2, learning_rate=1).fit_transform(X)
    >>> (knn_graph(layout, 1).indices[:, 0] < 3).tolist()
    [True, True, True, False, False, False]
    """

    saved_kind, per_row = "tsne", ("embedding",)
    model_values = "kl_divergence", "learning_rate", "n_iter"
    embedding_: Any = field(init=False)

    n_components: int = 2
    _: KW_ONLY
    perplexity: float = 30.0
    early_exaggeration: float = 12.0
    learning_rate: float | str = "auto"
    max_iter: int = 1000
    n_iter_without_progress: int = 300
    min_grad_norm: float = 1e-7
    metric: str = "euclidean"
    metric_params: dict[str, Any] | None = None
    init: Any = "pca"
    method: str = "fft"
    angle: float = 0.5
    random_state: Seed = 0
    checkpoint: Path = None
    verbose: int = 0
    n_jobs: int | None = None

    def fit(self, X: Any, y: None = None) -> Self:
        """Lay out the rows of `X`: an array, sparse matrix, Dataset, path or `Graph`."""
        given = self._checked(X)
        order = self._order(given, seed_for(self.random_state))
        preview(self._planned_layout(given, order))  # refuses what is too large, before the search
        start = self._start(given, order)
        job = layout_job(self._neighbours(given, order.seed), start, order)
        identity = order._asdict() | {"schedule": vars(order.schedule)}
        checkpoint = checkpoint_for(self.checkpoint, job, identity)
        (divergence, steps), (embedding,) = run_shelved(job, lay_out, order, checkpoint=checkpoint)

        self._note_columns(given)
        self.embedding_, self.kl_divergence_, self.n_iter_ = embedding, divergence, steps - 1
        self.learning_rate_ = order.schedule.learning_rate
        used = {"random_state": order.seed, "checkpoint": None}
        used |= {"init": None} if order.init == "given" else {}
        self._fitted_parameters = self.get_params(deep=False) | used
        return self

    def fit_transform(self, X: Any, y: None = None) -> Any:
        return self.fit(X).embedding_

    def jobs_for_fit(self, X: Any) -> list[Job]:
        """Those that `fit` would run, for a memory plan. This reads no rows."""
        given = self._checked(X)
        order, jobs = self._order(given, 0), []
        if order.init == "pca" and isinstance(given.rows, Input):
            jobs += [principal_job(given.rows, order.n_components)]
        if self.metric != "precomputed":
            jobs += given.jobs(self._n_neighbours(given), self.metric)
        return [*jobs, self._planned_layout(given, order)]

    def _checked(self, X: Any) -> Given:
        check_parameters(self.get_params(deep=False))
        given = Given.of(X)
        if max(self.perplexity, 1) >= (n_rows := given.rows.shape[0]):
            raise ValueError(
                f"perplexity={self.perplexity} needs more rows than that, and at least 2, and X "
                f"has n_samples={n_rows}. Lower it."
            )
        if given.graph:
            require_distances(given.graph.metric)
        elif self.metric == "precomputed":
            given.require_square("metric='precomputed'")
        return given

    def _n_neighbours(self, given: Given) -> int:
        count = min(int(3 * self.perplexity + 1), given.rows.shape[0] - 1)
        given.require_others(count, f"perplexity={self.perplexity}")
        return given.most_others if self.method == "exact" else count

    def _neighbours(self, given: Given, seed: int) -> Neighbours:
        count = self._n_neighbours(given)
        if given.graph or self.metric != "precomputed":
            return given.neighbours(count, self.metric, seed, self.checkpoint)
        costs, ids = without_own(np, given.least_entries(count + 1), np.arange(given.rows.shape[0]))
        return Neighbours(costs.astype(precision_for(given.rows.dtype).dtype), ids)

    def _order(self, given: Given, seed: int) -> Order:
        init, (n_rows, width) = self.init, given.rows.shape
        if not isinstance(init, str):
            init = "given"
        elif given.graph or self.metric == "precomputed":
            init = "random"
        elif init == "pca" and self.n_components > min(n_rows, width):
            raise ValueError(
                f"init='pca' cannot find n_components={self.n_components} in X, which has "
                f"n_samples={n_rows} and n_features={width}. Pass init='random'."
            )
        schedule = schedule_for(self.get_params(deep=False), n_rows)
        return Order(int(self.n_components), float(self.perplexity), init, seed, schedule)

    def _start(self, given: Given, order: Order) -> Input | None:
        if order.init != "pca":
            return self._given_start(given, order)
        return as_input(principal_components(given.rows, order.n_components, order.seed), "init")

    def _given_start(self, given: Given, order: Order) -> Input | None:
        return given.checked_start(self.init, self.n_components) if order.init == "given" else None

    def _planned_layout(self, given: Given, order: Order) -> Job:
        lists = given.planned_neighbours(self._n_neighbours(given))
        return layout_job(lists, self._given_start(given, order), order)

    @property
    def _n_features_out(self) -> int:
        return self.embedding_.shape[1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.pairwise = True, self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
