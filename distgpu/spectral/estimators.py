"""`SpectralEmbedding` and `SpectralClustering`: their parameters, and what each does."""

import warnings
from typing import Any, Self

from sklearn.base import ClusterMixin

from distgpu.checks import Seed, require_choice, require_integer
from distgpu.runtime.output import Path
from distgpu.spectral.base import Embedded, Spectral
from distgpu.spectral.labels import by_kmeans, by_pivots, sample_size

_CURE = "A higher n_neighbors or a lower gamma links more of them."


class SpectralEmbedding(Spectral):
    """Coordinates from the lowest eigenvectors of a graph's normalised Laplacian, but the first.

    Parameters
    ----------
    n_components : int
    affinity : {"nearest_neighbors", "rbf", "precomputed", "precomputed_nearest_neighbors"}
        With the first or the last, `X` may be a `Graph` or the path of a saved one.
    n_neighbors : int
        It counts the row itself. By default a tenth of the rows, but at most 100.
    metric : str
        By which neighbours are nearest, as for `knn_graph`.
    gamma : float
        Of "rbf". By default 1 over the width.
    eigen_tol : float or "auto"
        The most that a residual may be, as a share of its eigenvalue's gap. "auto" is 0.001.
    random_state : int, numpy.random.RandomState or None
    checkpoint : path or URL
        A folder from which a killed `fit` goes on.
    eigen_solver, n_jobs
        Accepted for scikit-learn's sake. They change nothing.

    Attributes
    ----------
    embedding_ : array of shape (n, n_components)
        NumPy for a NumPy `X`, CuPy for a device array, and a Dask array for the rest.
    eigenvalues_, residuals_ : float64 ndarrays of shape (n_components,)
    n_connected_components_, n_iter_ : int
    converged_ : bool
        If not, `fit` has also warned.

    Examples
    --------
    >>> path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    >>> SpectralEmbedding(2, affinity="precomputed").fit(path).eigenvalues_.round(9).tolist()
    [1.0, 2.0]
    """

    saved_kind, per_row, dropped = "spectral_embedding", ("embedding",), 1

    def __init__(
        self,
        n_components: int = 2,
        *,
        affinity: str = "nearest_neighbors",
        n_neighbors: int | None = None,
        metric: str = "euclidean",
        gamma: float | None = None,
        eigen_tol: float | str = "auto",
        random_state: Seed = 0,
        checkpoint: Path = None,
        eigen_solver: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.affinity = affinity
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.gamma = gamma
        self.eigen_tol = eigen_tol
        self.random_state = random_state
        self.checkpoint = checkpoint
        self.eigen_solver = eigen_solver
        self.n_jobs = n_jobs

    def check_parameters(self, n_rows: int | None = None) -> None:
        super().check_parameters(n_rows)
        self._require_count("n_components", self.n_components, n_rows)

    def fit(self, X: Any, y: None = None) -> Self:
        """Embed `X`: a `Graph`, or data of shape (n, d), or (n, n) if it is precomputed."""
        given = self._checked(X)
        self._keep(given, self._embed(given))
        if (count := self.n_connected_components_) > 1:
            flat = min(count - 1, self.n_components)
            message = f"The graph has {count:,} connected components, so the first {flat} "
            warnings.warn(f"{message}coordinate(s) only tell those apart. {_CURE}", stacklevel=2)
        return self

    def fit_transform(self, X: Any, y: None = None) -> Any:
        """`embedding_`, of shape (n, n_components)."""
        return self.fit(X).embedding_

    def _sizes(self, n_rows: int) -> tuple[int, int]:
        return self.n_components, 0


class SpectralClustering(ClusterMixin, Spectral):
    """Clusters that cut few of a graph's links, found in its spectral embedding.

    Parameters
    ----------
    n_clusters : int
    n_components : int
        The eigenvectors to use, the constant one included. By default `n_clusters`.
    assign_labels : {"kmeans", "cluster_qr"}
    n_init : int
        How many times k-means starts.
    affinity, n_neighbors, metric, gamma, eigen_tol, random_state, checkpoint
        As for `SpectralEmbedding`, except that `n_neighbors` is 10 by default, and `gamma` 1.
    eigen_solver, n_jobs, verbose
        Accepted for scikit-learn's sake. They change nothing.

    Attributes
    ----------
    labels_ : int32 array of shape (n,)
        In the form that `embedding_` has.
    embedding_, eigenvalues_, residuals_, n_connected_components_, n_iter_, converged_
        As for `SpectralEmbedding`, with the constant eigenvector.

    Examples
    --------
    >>> X = [[0.0], [1.0], [2.0], [10.0], [11.0]]
    >>> SpectralClustering(2, n_neighbors=2).fit_predict(X).tolist()
    [0, 0, 0, 1, 1]
    """

    saved_kind, per_row, dropped = "spectral_clustering", ("embedding", "labels"), 0
    labels_: Any

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_components: int | None = None,
        assign_labels: str = "kmeans",
        n_init: int = 10,
        affinity: str = "nearest_neighbors",
        n_neighbors: int = 10,
        metric: str = "euclidean",
        gamma: float = 1.0,
        eigen_tol: float | str = "auto",
        random_state: Seed = 0,
        checkpoint: Path = None,
        eigen_solver: str | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_components = n_components
        self.assign_labels = assign_labels
        self.n_init = n_init
        self.affinity = affinity
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.gamma = gamma
        self.eigen_tol = eigen_tol
        self.random_state = random_state
        self.checkpoint = checkpoint
        self.eigen_solver = eigen_solver
        self.n_jobs = n_jobs
        self.verbose = verbose

    def check_parameters(self, n_rows: int | None = None) -> None:
        super().check_parameters(n_rows)
        require_choice("assign_labels", self.assign_labels, ("kmeans", "cluster_qr"))
        require_integer("n_init", self.n_init, 1)
        self._require_count("n_clusters", self.n_clusters, n_rows)
        if self.n_components is not None:
            self._require_count("n_components", self.n_components, n_rows)
            if self.assign_labels == "cluster_qr" and self.n_components != self.n_clusters:
                raise ValueError(
                    "cluster_qr makes one cluster for each eigenvector. Leave n_components out."
                )

    def fit(self, X: Any, y: None = None) -> Self:
        """Cluster `X`: a `Graph`, or data of shape (n, d), or (n, n) if it is precomputed."""
        given = self._checked(X)
        embedded = self._embed(given)
        self.labels_ = self._labels(embedded)
        self._keep(given, embedded)
        if not self.n_iter_:
            self._warn_of_components()
        return self

    def _warn_of_components(self) -> None:
        """No eigenvector was solved for, so the clusters are whole components."""
        count, wanted = self.n_connected_components_, self.n_clusters
        if (found := len(self.eigenvalues_)) < wanted:
            cause = f"So n_components={found} finds only {found:,} of the {wanted:,} clusters."
            problem = f"{cause} Raise n_components, or leave it out."
        elif count > wanted > 1:
            problem = f"All but the {wanted - 1:,} largest share one cluster. {_CURE}"
        else:
            return
        warnings.warn(
            f"The graph has {count:,} connected component{'s' * (count > 1)}. {problem}",
            stacklevel=3,
        )

    def _sizes(self, n_rows: int) -> tuple[int, int]:
        return self.n_components or self.n_clusters, sample_size(n_rows, self.n_clusters)

    def _labels(self, embedded: Embedded) -> Any:
        _, sample, embedding, groups, parameters = embedded
        if sample is None:
            return groups.clip(0, self.n_clusters - 1)
        if self.assign_labels == "cluster_qr":
            return by_pivots(embedding, sample)
        restarts = self.n_clusters, self.n_init, parameters["random_state"]
        return by_kmeans(embedding, sample, *restarts, self.checkpoint)
