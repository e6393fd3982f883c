"""`knn_graph` and its `Graph`: parameters, checks and results, over `build`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import INNER_PRODUCT, METRICS, View
from distgpu.backend.select import backend_holding
from distgpu.backend.selection import Neighbours
from distgpu.checks import Seed, checked_share, require_choice, seed_for
from distgpu.distances.choices import distance_for
from distgpu.distances.knn import refuse_checkpoint, require_neighbours
from distgpu.distances.neighbours import without_own
from distgpu.distances.sparse import sparse_knn
from distgpu.neighbors.book import Goal
from distgpu.neighbors.jobs import Report, build_graph, graph_job
from distgpu.neighbors.results import Request, RowArrays
from distgpu.runtime.inputs import as_input
from distgpu.runtime.output import Path, StorageOptions, check_output
from distgpu.runtime.sparse_inputs import SparseInput, as_sparse_input, is_sparse

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

METHODS = ("auto", "exact", "nn_descent")
MOST_DESCENT_NEIGHBOURS, USUAL_RECALL = 256, 0.99


class Graph(RowArrays):
    """Each row's nearest other rows, as `knn_graph` returns them.

    Attributes
    ----------
    indices : int64 array of shape (n, k)
    distances : float32 or float64 array of shape (n, k)
        Best first, and then the lowest index. NumPy for a NumPy `X`, CuPy for a device array, and
        Dask arrays for the rest, with `out`, or once loaded.
    recall : float
        The share of the true neighbours that a sample of the rows has. 1 for an exact graph.
    method : {"exact", "nn_descent"}
        The way that the build ended, whichever was asked for.
    n_iter : int
        The rounds of NN-descent.
    metric : str
    parameters : dict
        Those of the call, with the seed that it used.
    """

    saved_kind, array_names = "knn_graph", ("distances", "indices")
    distances: Any
    indices: Any
    recall: float
    method: str
    n_iter: int

    @staticmethod
    def _values_of(report: Report) -> dict[str, Any]:
        method = "exact" if report.is_exact else "nn_descent"
        return {"recall": float(report.recall), "method": method, "n_iter": int(report.rounds)}

    @property
    def metric(self) -> str:
        return self.parameters["metric"]

    def __repr__(self) -> str:
        n_rows, k = self.indices.shape
        return (
            f"<Graph of {n_rows:,} rows, k={k}, metric={self.metric}, method={self.method}, "
            f"recall={self.recall:.4f}>"
        )

    def to_csr(self) -> "csr_matrix":
        """The n x n SciPy matrix that scikit-learn and scanpy take as a precomputed graph.

        Each row has k + 1 entries, nearest first: itself as a stored 0, and then its neighbours.

        >>> knn_graph([[0.0], [1.0], [5.0]], 1).to_csr().toarray().tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 4.0, 0.0]]
        """
        from scipy.sparse import csr_matrix  # scanpy calls `getnnz`, which a csr_array lacks

        if self.metric == INNER_PRODUCT.name:
            raise ValueError(
                "to_csr() gives distances, and this graph's metric is inner_product. Build it with "
                "metric='cosine', or take the products from its indices and distances."
            )
        distances, indices = (
            to_host(as_input(a, "graph").in_memory()) for a in (self.distances, self.indices)
        )
        n_rows, k = indices.shape
        # Rounding can take a KL divergence below 0, which scikit-learn refuses.
        values = np.pad(distances, ((0, 0), (1, 0))).clip(0)
        columns = np.column_stack([np.arange(n_rows), indices])
        offsets = np.arange(0, columns.size + 1, k + 1)
        return csr_matrix((values.ravel(), columns.ravel(), offsets), shape=(n_rows, n_rows))


def knn_graph(
    X: Any,
    k: int,
    metric: str = "euclidean",
    method: str = "auto",
    random_state: Seed = 0,
    *,
    recall: float = USUAL_RECALL,
    p: float = 2,
    out: Path = None,
    checkpoint: Path = None,
    storage_options: StorageOptions = None,
) -> Graph:
    """Find the `k` nearest other rows of each row. Their distances are exact by any method.

    Parameters
    ----------
    X : array, sparse matrix, Dataset or path of shape (n, d)
    k : int
        From 1 to n - 1.
    metric, p
        As for `pairwise_distances`. With "inner_product", the largest products come first.
    method : {"auto", "exact", "nn_descent"}
        "auto" takes the cheaper. NN-descent serves dense rows under euclidean, sqeuclidean, cosine
        and inner_product, with `k` up to 256. All else goes the exact way, as do rows that are too
        few for it or give it no grip.
    random_state : int, numpy.random.RandomState or None
    recall : float
        The share of the true neighbours to find, above 0. With 1, the graph is exact.
    out : path or URL
        Where the workers write what `Graph.save` would.
    checkpoint : path or URL
        A folder from which a killed run goes on.
    storage_options : dict
        For the file system of `out`, as fsspec takes them.

    Examples
    --------
    >>> graph = knn_graph([[0.0], [1.0], [5.0]], 1)
    >>> graph.indices.tolist(), graph.distances.tolist()
    ([[1], [0], [1]], [[1.0], [1.0], [4.0]])
    >>> graph
    <Graph of 3 rows, k=1, metric=euclidean, method=exact, recall=1.0000>
    """
    check_output(out, storage_options)
    given = k, metric, method, random_state, recall, p
    if not is_sparse(X):
        return Graph.from_request(graph_request(X, *given), out, checkpoint, storage_options)
    refuse_checkpoint(checkpoint)
    rows = as_sparse_input(X, "X")
    graph = _sparse_graph(rows, *_checked(rows.shape[0], *given))
    return graph if out is None else Graph.from_saved(graph._write(out, storage_options))


def graph_request(
    data: Any, k: int, metric: str, method: str, random_state: Seed, recall: float, p: float
) -> Request:
    rows = as_input(data, "X")
    goal, parameters = _checked(rows.shape[0], k, metric, method, random_state, recall, p)
    return Request(graph_job(rows, goal), build_graph, (goal,), parameters)


def _checked(
    n_rows: int, k: int, metric: str, method: str, random_state: Seed, recall: float, p: float
) -> tuple[Goal, dict[str, Any]]:
    require_neighbours(k, n_rows - 1, f"other rows among the {n_rows:,} of X")
    require_choice("method", method, METHODS)
    distance, recall = distance_for(metric, p), checked_share("recall", recall)
    is_served = distance.view is View.AS_IS and distance.measure in METRICS.values()
    may_descend = is_served and k <= MOST_DESCENT_NEIGHBOURS and recall < 1
    seed, order = seed_for(random_state), {"p": float(p)} if metric == "minkowski" else {}
    return (
        Goal(distance, int(k), method if may_descend else "exact", recall, seed),
        dict(k=int(k), metric=metric, method=method, random_state=seed, recall=recall, **order),
    )


def _sparse_graph(rows: SparseInput, goal: Goal, parameters: dict[str, Any]) -> Graph:
    found = Neighbours(*sparse_knn(rows, rows, goal.k + 1, goal.distance))
    xp = backend_holding(found.ids).xp
    others = without_own(xp, found, xp.arange(rows.shape[0]))
    return Graph(parameters, Graph._values_of(Report(1.0, is_exact=True, rounds=0)), others)
