"""What a model of each row's neighbours is fitted to: the rows, or a graph that stands for them."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import on_gpu, placeholder
from distgpu.backend.precision import precision_for
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.graph import USUAL_RECALL, Graph, graph_request, knn_graph
from distgpu.runtime.fitted import Fitted
from distgpu.runtime.inputs import Home, Input, as_input
from distgpu.runtime.job import Job
from distgpu.runtime.output import Path
from distgpu.runtime.residence import lazy_zeros
from distgpu.runtime.sparse_inputs import SparseInput, as_sparse_input, is_sparse


class Given(NamedTuple):
    """`X` as it was given, and as checked rows or a graph. Making one reads no rows."""

    data: Any
    rows: Input | SparseInput
    """For a graph, its distances."""
    graph: Graph | None = None

    @classmethod
    def of(cls, X: Any, takes_sparse: bool = True) -> "Given":
        if graph := _as_graph(X):
            return cls(X, as_input(graph.distances, "X"), graph)
        return cls(
            X, as_sparse_input(X, "X") if takes_sparse and is_sparse(X) else as_input(X, "X")
        )

    @property
    def most_others(self) -> int:
        """How many neighbours a row can have, beside itself."""
        return self.rows.shape[1] if self.graph else self.rows.shape[0] - 1

    def require_others(self, k: int, setting: str) -> None:
        """Refuse rows that cannot have k neighbours. `setting` is the parameter that asks for k."""
        if k >= (n_rows := self.rows.shape[0]):
            raise ValueError(
                f"{setting} needs at least {k + 1} rows, and X has n_samples={n_rows}. Lower it."
            )
        if k > self.most_others:
            raise ValueError(
                f"{setting} needs a graph with k={k}, and this one has k={self.most_others}. Lower "
                "it, or build the graph anew."
            )

    def require_square(self, setting: str) -> None:
        """`setting` is the user's, which says that the rows are a matrix of pairs."""
        if not self.graph and (shape := self.rows.shape)[0] != shape[1]:
            raise ValueError(f"With {setting}, X must be square, but its shape is {shape}.")

    def checked_start(self, init: Any, n_components: int) -> Input:
        """A layout's first places, which the user gave."""
        start, shape = as_input(init, "init"), (self.rows.shape[0], n_components)
        if start.shape != shape:
            raise ValueError(f"init has shape {start.shape}, but X and n_components need {shape}.")
        return start

    def neighbours(self, k: int, metric: str, seed: int, checkpoint: Path) -> Neighbours:
        """Each row's nearest `k` others, in the input's form. It builds a graph if it has none."""
        graph = self.graph or knn_graph(self.data, k, metric, "auto", seed, checkpoint=checkpoint)
        return Neighbours(graph.distances[:, :k], graph.indices[:, :k])

    def least_entries(self, count: int) -> Neighbours:
        """The lowest in each row of a square matrix, on the host, perhaps with the diagonal."""
        from sklearn.neighbors import NearestNeighbors

        rows = self.rows
        distances = rows.in_memory() if isinstance(rows, Input) else self.data
        if on_gpu(rows.data if isinstance(rows, Input) else rows.values):
            distances = distances.get()
        search = NearestNeighbors(n_neighbors=count, metric="precomputed").fit(distances)
        return Neighbours(*search.kneighbors(distances))

    def jobs(self, k: int, metric: str) -> list[Job]:
        """What `neighbours` would run, for a memory plan."""
        if self.graph or not isinstance(self.rows, Input):
            return []
        return [graph_request(self.rows.data, k, metric, "auto", 0, USUAL_RECALL, 2).job]

    def planned_neighbours(self, k: int) -> Neighbours:
        """Shaped as `neighbours` would be, in zeros that take no memory."""
        types = precision_for(self.rows.dtype).dtype, np.int64
        zeros = (placeholder((self.rows.shape[0], k), dtype) for dtype in types)
        is_lazy = isinstance(self.rows, Input) and self.rows.home is Home.LAZY
        return Neighbours(*(map(lazy_zeros, zeros) if is_lazy else zeros))


class FittedToGraph(Fitted):
    def _note_columns(self, given: Given) -> None:
        """Note the width and the names of the columns. A graph has neither."""
        for name in "n_features_in_", "feature_names_in_":
            self.__dict__.pop(name, None)
        if not given.graph:
            self._check_columns(given.data, given.rows, reset=True)


def _as_graph(X: Any) -> Graph | None:
    if isinstance(X, str | os.PathLike):
        from distgpu.formats.saved import read_result

        with suppress(ValueError, OSError):  # Whatever else it is, opening it says what is wrong.
            if (saved := read_result(X)).kind == Graph.saved_kind:
                return Graph.from_saved(saved)
    return X if isinstance(X, Graph) else None
