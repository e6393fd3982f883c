"""Turn what `fit` and `transform` are given into lists of neighbours, a target and a start."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from distgpu.backend.arrays import on_gpu, to_host
from distgpu.backend.select import backend_holding
from distgpu.backend.selection import Neighbours
from distgpu.distances.neighbours import without_own
from distgpu.neighbors.given import Given
from distgpu.neighbors.graph import Graph
from distgpu.runtime.inputs import Home, Input, as_input
from distgpu.runtime.per_row import per_row
from distgpu.runtime.residence import as_dask
from distgpu.runtime.sparse_inputs import SparseInput
from distgpu.umap.fuzzy import UNKNOWN


def with_precomputed_graph(given: Given, parameters: Mapping[str, Any], k: int) -> Given:
    """With a graph in place of the rows, if the parameters say that one has been computed."""
    ids, distances, *_ = parameters["precomputed_knn"]
    if ids is not None:
        lists = _checked_lists(ids, distances, given.rows.shape[0])
    elif parameters["metric"] == "precomputed" and not given.graph:
        given.require_square("metric='precomputed'")
        lists = given.least_entries(k + 1)
    else:
        return given
    lists = without_own(np, lists, np.arange(given.rows.shape[0]))
    return Given.of(Graph({"metric": parameters["metric"]}, {}, lists))


def _checked_lists(ids: Any, distances: Any, n_rows: int) -> Neighbours:
    costs, ids = (to_host(as_input(own, "precomputed_knn").in_memory()) for own in (distances, ids))
    if costs.shape != ids.shape or len(ids) != n_rows or ids.dtype.kind not in "iu":
        raise ValueError(
            f"precomputed_knn must be whole indices and distances of one shape, for {n_rows:,} "
            f"rows, not {ids.dtype} of {ids.shape} and {costs.dtype} of {costs.shape}."
        )
    if (is_falling := (costs[:, 1:] < costs[:, :-1]).any(axis=1)).any():
        raise ValueError(f"precomputed_knn's row {is_falling.argmax():,} is not nearest first.")
    return Neighbours(costs, ids)


def kept_rows(rows: Input | SparseInput) -> Any:
    """As `transform` searches them. Nothing dense is copied."""
    if isinstance(rows, Input):
        return rows.data
    return csr_array((to_host(rows.values), to_host(rows.columns), rows.offsets), rows.shape)


def are_same(rows: Any, others: Any) -> bool:
    """Whether two results of `kept_rows` are equal. The first row settles most that are not."""
    if rows is others:
        return True
    if rows.shape != others.shape or isinstance(rows, csr_array) != isinstance(others, csr_array):
        return False
    if isinstance(rows, csr_array):
        return not (rows != others).nnz
    parts = ((rows[:end], others[:end]) for end in (1, len(rows)))
    return all(_are_equal(*pair) for pair in parts)


def _are_equal(rows: Any, others: Any) -> bool:
    if on_gpu(rows) and on_gpu(others):
        return bool((rows == others).all())
    is_equal = (as_dask(rows) == as_dask(others)).all(keepdims=True)
    return bool(Input("X", is_equal, Home.LAZY).in_memory().item())


def target_values(y: Any, n_rows: int) -> np.ndarray:
    values = np.asanyarray(per_row(y, "y"))
    if values.ndim not in (1, 2) or len(values) != n_rows:
        raise ValueError(f"y has shape {values.shape}, and X has {n_rows:,} rows. Give one each.")
    gaps = per_row(y.isna(), "y") if hasattr(y, "isna") else np.ma.getmaskarray(values)
    if (is_missing := np.asarray(gaps).reshape(n_rows, -1).any(axis=1)).any():
        raise ValueError(f"y has no value in row {is_missing.argmax():,}. An unknown label is -1.")
    return np.asarray(values).reshape(n_rows, -1)


def classes_of(values: np.ndarray) -> np.ndarray:
    """A number for each row's label, which may be of any type."""
    if values.shape[1] != 1:
        raise ValueError("A categorical y has one column. Set target_metric for a continuous one.")
    labels, classes = values[:, 0], np.full(len(values), UNKNOWN, np.int32)
    if (is_missing := (labels != labels) | (labels == np.array(None))).any():
        raise ValueError(f"y has no label in row {is_missing.argmax():,}. Use -1 for unknown.")
    is_known = labels != UNKNOWN
    classes[is_known] = np.unique(labels[is_known], return_inverse=True)[1]
    return classes


def start_of(given: Given, init: Any, n_components: int) -> str | np.ndarray:
    if isinstance(init, str):
        return init
    start = given.checked_start(init, n_components)
    places = to_host(start.in_memory()).astype(float, order="C")
    start.origin().require_finite(backend_holding(places), places)
    return places
