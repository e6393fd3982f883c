"""`HDBSCAN`: its parameters, and what each call runs."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from distgpu.backend.arrays import to_host
from distgpu.backend.density import Exits
from distgpu.backend.metrics import Distance
from distgpu.backend.precision import precision_for
from distgpu.checks import require_choice, require_integer, require_not_negative
from distgpu.hdbscan import prediction
from distgpu.hdbscan.centres import CENTRES, centroids, medoids
from distgpu.hdbscan.hierarchy import Hierarchy, as_records, cut
from distgpu.hdbscan.jobs import RESULTS, Fitting, Order, cluster_table, fitting_graph, fitting_rows
from distgpu.hdbscan.membership import exemplars, partings_of
from distgpu.hdbscan.parameters import order_for, require_distance
from distgpu.hdbscan.prediction import Blending, Placing, Space
from distgpu.hdbscan.selection import Selection
from distgpu.neighbors.given import Given
from distgpu.neighbors.graph import Graph
from distgpu.neighbors.kept_rows import KeepsRows
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import Home, Input, as_input, is_dask
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, in_form_of, map_rows, map_rows_lazily
from distgpu.runtime.output import Path
from distgpu.runtime.shelved_jobs import run_shelved
from distgpu.runtime.sparse_inputs import is_sparse

TREE = tuple(f"tree_{name}" for name in Hierarchy._fields)


@dataclass(repr=False, eq=False)
class HDBSCAN(ClusterMixin, KeepsRows):
    """Clusters of any shape and density, with the rows between them as noise.

    Parameters
    ----------
    min_cluster_size : int
    min_samples : int
        How many rows lie within a row's core distance, itself included. By default
        `min_cluster_size`.
    cluster_selection_epsilon : float
        Clusters that part below this distance stay together.
    max_cluster_size : int
        Of those that "eom" chooses.
    metric : str
        As for `pairwise_distances`, but for inner_product and kl_divergence. With "precomputed",
        `X` is a symmetric matrix of distances. A graph has its own metric.
    metric_params : dict
        The `p` of "minkowski".
    alpha : float
        Divides the distances between rows, and not their core distances.
    cluster_selection_method : {"eom", "leaf"}
    allow_single_cluster : bool
    store_centers : {"centroid", "medoid", "both"} or None
    checkpoint : path or URL
        A folder from which a killed `fit` goes on.
    algorithm, leaf_size, n_jobs, copy, prediction_data, gen_min_span_tree, core_dist_n_jobs
        Accepted for the sake of scikit-learn and the hdbscan package. They change nothing.

    Attributes
    ----------
    labels_ : int32 array of shape (n,)
        -1 is noise. NumPy for a NumPy `X`, CuPy for a device array, and a Dask array for the rest.
    probabilities_, outlier_scores_, core_distances_ : arrays of shape (n,)
    minimum_spanning_tree_ : float64 array of shape (n - 1, 3)
        Two rows and their mutual reachability, lightest first.
    centroids_, medoids_ : ndarrays of shape (n_clusters_, d), if `store_centers` asks for them
    n_clusters_ : int
    n_unproven_edges_ : int
        How many of the tree's edges may be too heavy. 0 unless `X` was a graph.

    Examples
    --------
    >>> model = HDBSCAN(3).fit([[0.0], [1.0], [2.0], [10.0], [11.0], [12.0], [40.0]])
    >>> model.labels_.tolist(), model.predict([[11.5], [25.0]]).tolist()
    ([0, 0, 0, 1, 1, 1, -1], [1, -1])
    """

    saved_kind, per_row = "hdbscan", (*RESULTS, "rows")
    model_arrays = *TREE, "tree_labels", "centroids", "medoids"
    model_values = "n_clusters", "n_unproven_edges"

    labels_: Any = field(init=False)
    probabilities_: Any = field(init=False)
    inner_distances_: Any = field(init=False)
    exit_clusters_: Any = field(init=False)
    exit_levels_: Any = field(init=False)
    minimum_spanning_tree_: Any = field(init=False)

    min_cluster_size: int = 5
    min_samples: int | None = None
    cluster_selection_epsilon: float = 0.0
    max_cluster_size: int | None = None
    metric: str = "euclidean"
    metric_params: dict[str, float] | None = None
    alpha: float = 1.0
    algorithm: str = "auto"
    leaf_size: int = 40
    n_jobs: int | None = None
    cluster_selection_method: str = "eom"
    allow_single_cluster: bool = False
    store_centers: str | None = None
    copy: bool = True
    _: KW_ONLY
    checkpoint: Path = None
    prediction_data: bool = True
    gen_min_span_tree: bool = True
    core_dist_n_jobs: int | None = None

    def fit(self, X: Any, y: None = None) -> Self:
        """Cluster the rows of `X`: an array, Dataset, path or `Graph`."""
        given, order, (job, *source) = self._request(X)
        parameters = self.get_params(deep=False)
        identity = {"min_samples": order.min_samples, "alpha": order.alpha}
        identity |= {name: parameters[name] for name in ("metric", "metric_params")}
        checkpoint = checkpoint_for(parameters.pop("checkpoint"), job, identity)
        learnt, results = run_shelved(job, cluster_table, order, *source, checkpoint=checkpoint)
        arrays = zip((*RESULTS, *TREE), (*results, *learnt.tree), strict=True)
        self.__dict__.update({f"{name}_": array for name, array in arrays})
        self.minimum_spanning_tree_ = self.minimum_spanning_tree_[:-1]
        self.tree_labels_, self.n_clusters_ = learnt.labels, int(learnt.labels.max()) + 1
        self.n_unproven_edges_ = _unproven(given.graph, learnt.unproven) if given.graph else 0
        self._remember(given, parameters)
        self._hash_rows()
        self._find_centres()
        return self

    def predict(self, X: Any) -> Any:
        """The label of each new row, or -1. The clusters stay as they are."""
        return self.approximate_predict(X)[0]

    def approximate_predict(self, X: Any) -> tuple[Any, Any]:
        """The label of each new row, and its probability."""
        job, fitted = self.job_for_predict(X), self._unchanged_rows()
        placing = self._placing(Space.of(self._distance, job.rows, fitted))
        selection = Selection.of(self._tree, self.tree_labels_, self._order.rule.epsilon)
        label = partial(prediction.label_new, placing, selection)
        labels, probabilities = map_rows(job, label, placing.space.whole(fitted))
        return labels, probabilities

    def membership_vector(self, X: Any) -> Any:
        """For each new row, its share in each cluster. What they lack of 1 is its share in none."""
        rows, fitted = self._new_rows(X), self._unchanged_rows()
        if not self.n_clusters_:
            return _no_memberships(rows)
        placing = self._placing(space := Space.of(self._distance, rows, fitted))
        ids, offsets = exemplars(self._tree, self.tree_labels_, placing.exits)
        blending = Blending(space, partings_of(self._tree, self.tree_labels_), offsets)
        job = blending.job(rows, fitted, self._order.min_samples)
        blend = partial(prediction.blend_new, placing, blending, ids)
        return map_rows_lazily(job, blend, space.whole(fitted))[0]

    def all_points_membership_vectors(self) -> Any:
        """The same for the fitted rows."""
        rows, exits = self._unchanged_rows(), self._exits()
        if not self.n_clusters_:
            return _no_memberships(rows)
        ids, offsets = exemplars(self._tree, self.tree_labels_, exits)
        chosen = as_input(rows.data[ids], "the exemplars")
        space = Space.of(self._distance, rows, chosen)
        blending = Blending(space, partings_of(self._tree, self.tree_labels_), offsets)
        blend = partial(prediction.blend_fitted, exits, blending)
        return map_rows_lazily(blending.job(rows, chosen, 0), blend, space.whole(chosen))[0]

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> Any:
        """The labels that the tree gives when it is cut at one distance, as in DBSCAN*."""
        check_is_fitted(self)
        require_integer("min_cluster_size", min_cluster_size, 1)
        require_not_negative("cut_distance", cut_distance)
        labels = cut(_on_host(self.minimum_spanning_tree_), float(cut_distance), min_cluster_size)
        return in_form_of(as_input(self.labels_, "labels_", ndim=1), labels)

    @property
    def condensed_tree_(self) -> np.ndarray:
        """Records of `parent`, `child`, `lambda_val` and `child_size`, on the host."""
        check_is_fitted(self)
        return as_records(self._tree, self._exits())

    def jobs_for_fit(self, X: Any) -> list[Job]:
        """What `fit` would run, for a memory plan. This reads no rows."""
        return [self._request(X)[2].job]

    def job_for_predict(self, X: Any) -> Job:
        """What `predict` would run, for a memory plan."""
        rows, fitted = self._new_rows(X), self._fitted_rows()
        space = Space.of(self._distance, rows, fitted)
        results = np.dtype(np.int32), space.precision.dtype
        return space.job(rows, fitted, self._order.min_samples, results)

    def as_if_fitted(self, X: Any) -> Self:
        """A model that can plan `predict` as the fitted one would."""
        model = type(self)(**self.get_params(deep=False))
        model._remember(self._request(X)[0], self.get_params(deep=False))
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags

    def _request(self, X: Any) -> tuple[Given, Order, Fitting]:
        order = order_for(self.get_params(deep=False))
        if self.store_centers is not None:
            require_choice("store_centers", self.store_centers, CENTRES)
        if is_sparse(X):
            raise ValueError(
                "X is sparse, and HDBSCAN takes dense rows. Make it dense, or pass its knn_graph."
            )
        given = Given.of(X, takes_sparse=False)
        assert isinstance(given.rows, Input)
        given.require_others(max(order.min_samples - 1, 1), f"min_samples={order.min_samples}")
        if self.store_centers and (given.graph or not order.distance):
            raise ValueError("store_centers needs the rows, and X has only distances.")
        if not order.distance:
            given.require_square("metric='precomputed'")
        if not given.graph:
            return given, order, fitting_rows(given.rows, order)
        require_distance(given.graph.metric, "The metric of X's graph")
        return given, order, fitting_graph(given.rows, as_input(given.graph.indices, "X's graph"))

    def _remember(self, given: Given, parameters: dict[str, Any]) -> None:
        self._fitted_parameters, self.rows_ = parameters, None
        self._note_columns(given)
        if not given.graph and self._order.distance:
            assert isinstance(given.rows, Input)
            data = given.rows.data
            self.rows_ = data.to_dask() if isinstance(data, Dataset) else data

    def _find_centres(self) -> None:
        self.centroids_ = self.medoids_ = None
        if self.store_centers:
            members = self._fitted_rows(), _on_host(self.labels_), _on_host(self.probabilities_)
            if self.store_centers != "medoid":
                self.centroids_ = centroids(*members)
            if self.store_centers != "centroid":
                p = (self.metric_params or {}).get("p", 2)
                self.medoids_ = medoids(*members, self.metric, p)

    def _fitted_rows(self) -> Input:
        check_is_fitted(self)
        if self.rows_ is None:
            raise ValueError(
                "This HDBSCAN was fitted to a graph or to distances, so it has no rows to measure "
                "from. Fit it to the rows."
            )
        return as_input(self.rows_, "the fitted data")

    def _unchanged_rows(self) -> Input:
        self._require_unchanged_rows()
        return self._fitted_rows()

    def _new_rows(self, X: Any) -> Input:
        self._fitted_rows()
        rows = as_input(X, "X")
        self._check_columns(X, rows.data, reset=False)
        return rows

    @property
    def _order(self) -> Order:
        return order_for(self._fitted_parameters)

    @property
    def _distance(self) -> Distance:
        distance = self._order.distance
        assert distance
        return distance

    @property
    def _tree(self) -> Hierarchy:
        return Hierarchy(*(getattr(self, f"{name}_") for name in TREE))

    def _exits(self) -> Exits:
        return Exits(_on_host(self.exit_clusters_), _on_host(self.exit_levels_))

    def _placing(self, space: Space) -> Placing:
        inner = _on_host(self.inner_distances_)
        return Placing(space, self._order.min_samples, inner, self._exits())


def _no_memberships(rows: Input) -> Any:
    return in_form_of(rows, np.empty((rows.shape[0], 0), precision_for(rows.dtype).dtype))


def _on_host(array: Any) -> np.ndarray:
    return to_host(Input("a result", array, Home.LAZY).in_memory() if is_dask(array) else array)


def _unproven(graph: Graph, count: int) -> int:
    """An approximate graph may lack any neighbour, and so proves no edge."""
    return count if getattr(graph, "method", None) == "exact" else len(graph.indices) - 1
