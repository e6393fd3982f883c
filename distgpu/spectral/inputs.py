"""Turn what `fit` is given into the source of a graph's weights."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import on_gpu
from distgpu.backend.precision import FLOAT64, precision_for
from distgpu.distances.choices import gram_kernel_for
from distgpu.neighbors.graph import Graph, knn_graph
from distgpu.runtime.inputs import Home, Input, as_input
from distgpu.runtime.output import Path
from distgpu.runtime.residence import lazy_zeros
from distgpu.runtime.sparse_inputs import SparseInput, as_sparse_input, is_sparse
from distgpu.spectral import sources
from distgpu.spectral.sources import Source

AFFINITIES = "nearest_neighbors", "rbf", "precomputed", "precomputed_nearest_neighbors"
USUAL_NEIGHBOURS = 2, 100
"""The range of the default, which is a tenth of the rows."""


class Given(NamedTuple):
    """A checked `X`. Making one reads no rows."""

    rows: Input | SparseInput
    graph: Graph | None = None

    @classmethod
    def of(cls, X: Any, affinity: str) -> "Given":
        if graph := _as_graph(X):
            if not affinity.endswith("nearest_neighbors"):
                raise ValueError(f"X is a graph, which cannot serve for affinity={affinity!r}.")
            return cls(as_input(graph.distances, "X"), graph)
        takes_sparse = is_sparse(X) and affinity != "rbf"
        rows = as_sparse_input(X, "X") if takes_sparse else as_input(X, "X")
        if affinity.startswith("precomputed") and rows.shape[0] != rows.shape[1]:
            raise ValueError(
                f"With affinity={affinity!r}, X must be square, but its shape is {rows.shape}."
            )
        return cls(rows)

    def others(self, n_neighbors: int | None) -> int:
        """How many neighbours a row has, beside itself."""
        (n_rows, width), usual = (
            self.rows.shape,
            int(np.clip(self.rows.shape[0] // 10, *USUAL_NEIGHBOURS)),
        )
        if n_neighbors is None:
            return min(usual - 1, width if self.graph else n_rows)
        if n_neighbors > n_rows:
            raise ValueError(
                f"n_neighbors={n_neighbors} is more than the rows of X (n_samples={n_rows}). Ask "
                "for fewer."
            )
        if self.graph and n_neighbors > width + 1:
            raise ValueError(
                f"n_neighbors={n_neighbors} needs a graph with k={n_neighbors - 1}, since it "
                f"counts the row itself, and this one has k={width}. Ask for fewer."
            )
        return int(n_neighbors) - 1


def source_for(X: Any, given: Given, parameters: Mapping[str, Any], checkpoint: Path) -> Source:
    """This builds the graph of nearest neighbours, if that is needed."""
    (rows, graph), source = given, planned_source(given, parameters)
    if not parameters["affinity"].endswith("nearest_neighbors"):
        return source
    k, seed = source.rows.shape[1], parameters["random_state"]
    if not graph and parameters["affinity"] == "precomputed_nearest_neighbors":
        return sources.from_lists(_nearest_entries(X, rows, k + 1), source.precision)
    graph = graph or knn_graph(X, k, parameters["metric"], "auto", seed, checkpoint=checkpoint)
    return sources.from_lists(graph.indices[:, :k], source.precision)


def planned_source(given: Given, parameters: Mapping[str, Any]) -> Source:
    """Lists of neighbours are only shaped like the real ones."""
    rows, affinity = given.rows, parameters["affinity"]
    if affinity == "precomputed":
        return sources.from_square(rows) if isinstance(rows, Input) else sources.from_sparse(rows)
    if isinstance(rows, Input) and affinity == "rbf":
        _, finish = gram_kernel_for("rbf", rows.shape[1], parameters["gamma"], 0, 0, FLOAT64.dtype)
        assert finish is not None
        return sources.from_kernel(rows, finish.gamma)
    lists = np.broadcast_to(np.int64(0), (rows.shape[0], given.others(parameters["n_neighbors"])))
    is_lazy = isinstance(rows, Input) and rows.home is Home.LAZY
    return sources.from_lists(lazy_zeros(lists) if is_lazy else lists, precision_for(rows.dtype))


def _as_graph(X: Any) -> Graph | None:
    if isinstance(X, str | os.PathLike):
        from distgpu.formats.saved import read_result

        with suppress(ValueError, OSError):  # Whatever else it is, opening it says what is wrong.
            if (saved := read_result(X)).kind == Graph.saved_kind:
                return Graph.from_saved(saved)
    return X if isinstance(X, Graph) else None


def _nearest_entries(X: Any, rows: Input | SparseInput, count: int) -> np.ndarray:
    from sklearn.neighbors import NearestNeighbors

    distances = rows.in_memory() if isinstance(rows, Input) else X
    if on_gpu(rows.data if isinstance(rows, Input) else rows.values):
        distances = distances.get()
    search = NearestNeighbors(n_neighbors=count, metric="precomputed").fit(distances)
    return search.kneighbors(distances, return_distance=False)
