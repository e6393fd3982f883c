"""What a fitted `UMAP` keeps: its layout, what `graph_` is built from, and the rows to search."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from scipy.sparse import csr_array, csr_matrix

from distgpu.backend.arrays import to_host
from distgpu.backend.select import backend_holding
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.given import Given
from distgpu.neighbors.kept_rows import KeepsRows
from distgpu.runtime.inputs import as_input
from distgpu.umap.fuzzy import fuzzy_set
from distgpu.umap.inputs import kept_rows
from distgpu.umap.jobs import Order, on_device
from distgpu.umap.parameters import weighting_for

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult

UNSAVED = "checkpoint", "precomputed_knn", "tqdm_kwds"


class Learnt(KeepsRows):
    saved_kind = "umap"
    per_row = "embedding", "knn_distances", "knn_indices", "rows"
    model_arrays = (
        *("start", "target_classes", "target_distances", "target_indices"),
        *("sparse_values", "sparse_columns", "sparse_offsets"),
    )
    model_values = "a", "b", "graph_metric"

    init: Any
    embedding_: Any
    knn_distances_: Any
    knn_indices_: Any
    graph_metric_: str

    @cached_property
    def graph_(self) -> csr_matrix:
        """A fit leaves it on its device, so it is built anew here when it is first read."""
        arrays = self.knn_distances_, self.knn_indices_
        lists = Neighbours(*(as_input(own, "graph_").in_memory() for own in arrays))
        backend, target = backend_holding(lists.ids), self.target_classes_
        if self.target_indices_ is not None:
            target = Neighbours(self.target_distances_, self.target_indices_)
        weighting = weighting_for(self._fitted_parameters, self.graph_metric_)
        rows, columns, weights = map(
            to_host, fuzzy_set(backend, lists, weighting, on_device(backend, target))
        )
        graph = csr_matrix((weights, (rows, columns)))
        graph.eliminate_zeros()
        return graph

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        model = super().from_saved(saved)
        if model.start_ is not None:
            model.init = model.start_
        return model

    @property
    def _rows(self) -> Any:
        if self.sparse_offsets_ is None:
            return self.rows_
        parts = self.sparse_values_, self.sparse_columns_, self.sparse_offsets_
        return csr_array(parts, (len(self.embedding_), self.n_features_in_))

    def _keep_rows(self, given: Given, are_distances: bool) -> None:
        self.__dict__.pop("graph_", None)
        self._note_columns(given)
        rows: Any = None if given.graph or are_distances else kept_rows(given.rows)
        is_sparse = isinstance(rows, csr_array)
        rows = rows.copy() if is_sparse else rows
        parts: Any = (rows.data, rows.indices, rows.indptr) if is_sparse else [None] * 3
        self.sparse_values_, self.sparse_columns_, self.sparse_offsets_ = parts
        self.rows_ = None if is_sparse else rows

    def _keep_order(self, order: Order, parameters: dict[str, Any]) -> None:
        target: Any = order.target
        is_continuous = isinstance(target, Neighbours)
        self.target_classes_: Any = None if is_continuous else target
        self.target_distances_ = target.costs if is_continuous else None
        self.target_indices_ = target.ids if is_continuous else None
        self.start_ = None if isinstance(order.start, str) else order.start
        self.a_, self.b_ = order.schedule.a, order.schedule.b
        unsaved = UNSAVED if self.start_ is None else (*UNSAVED, "init")
        self._fitted_parameters = {n: v for n, v in parameters.items() if n not in unsaved}
