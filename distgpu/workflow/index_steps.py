"""The steps that build, extend, search and evaluate an index."""

import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.saved import SavedResult
from distgpu.formats.selected import RowNumbers
from distgpu.index.base import Index
from distgpu.index.contents import SourceError
from distgpu.index.ids import ids_for
from distgpu.runtime import progress
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job
from distgpu.runtime.saving import save_arrays
from distgpu.workflow.arguments import (
    MODEL_KEY,
    PARQUET_KEY,
    Parameters,
    function_parameters,
    promised,
    require_method,
    require_width,
    step_key,
)
from distgpu.workflow.inputs import (
    EarlierModel,
    Input,
    Promise,
    Several,
    stand_ins,
)
from distgpu.workflow.operation import Arguments, Operation, Quality
from distgpu.workflow.scope import Scope
from distgpu.workflow.tables import require_new_columns

RECALL_K, INDEX_ID = 10, "index_id"
ENDING_KEYS = (
    step_key("queries", default=None)
    | step_key("faiss", default=None)
    | step_key("n_probes", int | None, None)
    | PARQUET_KEY
)
"""Of a step that ends with an index: what its recall is measured on, and how it is exported."""


class _Filling(Operation):
    """A step that ends with an index, which its workers save."""

    method: str

    def _begun(self, arguments: Arguments) -> Any:
        """The index to call `method` on."""
        raise NotImplementedError

    def _as_if_filled(self, arguments: Arguments) -> Index:
        raise NotImplementedError

    def _with_ending(self, arguments: dict[str, Any]) -> dict[str, Any]:
        index = self._as_if_filled(given := stand_ins(arguments))
        _given_ids(given)
        require_width(arguments, "queries", index.n_features_in_)
        index.search_options(1, arguments["n_probes"])
        if arguments["faiss"] is None and arguments["n_probes"] is not None:
            raise ValueError("n_probes is for the file that faiss names, which is not given.")
        if arguments["parquet"]:
            require_new_columns(given["data"], [INDEX_ID])
        return arguments

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        index = self._as_if_filled(arguments)
        names = (name for name in ("cluster_centers", "list_sizes") if hasattr(index, f"{name}_"))
        return Promise(target, {name: getattr(index, f"{name}_") for name in names}, index)

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        """The index is saved and exported before it is measured, so a fault there loses nothing."""
        index = self._begun(arguments).set_params(checkpoint=checkpoints)
        fill = getattr(index, self.method)
        fill(arguments["data"], arguments["ids"], out=target.url, storage_options=target.options)
        index.set_params(checkpoint=None)
        if file := arguments["faiss"]:
            index.to_faiss(file.url, arguments["n_probes"], storage_options=file.options)
        if folder := arguments["parquet"]:
            ids = {INDEX_ID: _ids_in(index, arguments)}
            arguments["data"].to_parquet(folder.url, storage_options=folder.options, **ids)
        index.recall_ = _measure(index, arguments["queries"], arguments.get("source"))
        return index

    def load(self, saved: SavedResult, quality: Quality) -> Any:
        index = super().load(saved, quality)
        index.recall_ = _recalls(quality)
        return index

    def figures(self, result: Any) -> dict[str, str]:
        return result.describe() | {"recall": _table(result.recall_) or "is not measured"}

    def quality(self, result: Any, saved: SavedResult) -> Quality:
        return _quality(result.recall_, min(RECALL_K, result.n_rows_ - 1))


class BuildIndex(_Filling):
    method = "fit"

    def __init__(self, kind: type[Index]) -> None:
        self.call = kind

    @property
    def parameters(self) -> Parameters:
        return function_parameters(Index.fit) | function_parameters(self.call) | ENDING_KEYS

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = super().check(step, scope)
        self._begun(arguments).check_parameters(arguments["data"].stand_in.shape)
        return self._with_ending(arguments)

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        return self._begun(arguments).jobs_for_fit(arguments["data"])

    def _begun(self, arguments: Arguments) -> Index:
        return self.call(**{key: arguments[key] for key in function_parameters(self.call)})

    def _as_if_filled(self, arguments: Arguments) -> Index:
        return self._begun(arguments).as_if_fitted(arguments["data"])


class Add(_Filling):
    """Save a new index, of another's rows and some more."""

    method, call = "add", Index.add

    @property
    def parameters(self) -> Parameters:
        return MODEL_KEY | function_parameters(Index.add) | ENDING_KEYS

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = _fitting_the_model(super().check(step, scope), self.method)
        return self._with_ending(arguments) | {"source": _added_rows(arguments)}

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        return arguments["model"].jobs_for_add(arguments["data"])

    def _begun(self, arguments: Arguments) -> Index:
        return copy(arguments["model"])

    def _as_if_filled(self, arguments: Arguments) -> Index:
        index = self._begun(arguments)
        index.n_rows_ += len(arguments["data"])
        return index


class _Query(Operation):
    """A step that puts queries to an index. They are its `queries`, or as in any step `data`."""

    method: str
    rows_key, aliases = "queries", {"data": "queries"}

    @property
    def parameters(self) -> Parameters:
        return MODEL_KEY | function_parameters(getattr(Index, self.method))

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = _fitting_the_model(super().check(step, scope), self.method)
        model, probes = arguments["model"], arguments["n_probes"]
        has_several = self.method == "evaluate" and isinstance(probes, list)
        for n_probes in probes if has_several else [probes]:
            model.stand_in.search_options(arguments["k"], n_probes, arguments["refine"])
        if isinstance(model, EarlierModel) and not arguments["source"]:
            arguments["source"] = _added_rows(model.arguments)
        return arguments

    def _ask(self, arguments: Arguments, **more: Any) -> Any:
        rest = {key: value for key, value in arguments.items() if key != "model"}
        return getattr(arguments["model"], self.method)(**rest, **more)


class Search(_Query):
    method, call, per_row = "search", Index.search, ("distances", "ids")
    returns_arrays = True

    def numbered(self, arguments: Arguments) -> dict[str, Input | None]:
        """The rows that `ids` numbers. Unknown for a saved index, or one that steps added to."""
        model = arguments["model"]
        if not isinstance(model, EarlierModel):
            return {}
        if _given_ids(stand_ins(model.arguments)):
            return {"ids": None}
        return {} if "model" in model.arguments else {"ids": model.arguments["data"].origin}

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        shape = len(arguments["queries"]), arguments["k"]
        types = arguments["model"].dtype_, np.dtype(np.int64)
        return promised(target, self.per_row, [(shape, dtype) for dtype in types])

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        return self._ask(arguments, out=target.url, storage_options=target.options)

    def figures(self, result: Any) -> dict[str, str]:
        return {"queries": "{:,}, with k={:,}".format(*result[1].shape)}


class Evaluate(_Query):
    method, call = "evaluate", Index.evaluate

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        return Promise(target, {})

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        recalls = self._ask(arguments)
        arrays = {"n_probes": np.array(list(recalls)), "recall": np.array(list(recalls.values()))}
        save_arrays(target, self.method, {key: arguments[key] for key in ("k", "refine")}, arrays)
        return recalls

    def load(self, saved: SavedResult, quality: Quality) -> Any:
        return _recalls(quality)

    def figures(self, result: Any) -> dict[str, str]:
        return {"recall": _table(result)}

    def quality(self, result: Any, saved: SavedResult) -> Quality:
        return _quality(result, saved.parameters["k"])


def _fitting_the_model(arguments: dict[str, Any], method: str) -> dict[str, Any]:
    index = require_method(arguments["model"], method)
    for key in "data", "queries", "source":
        require_width(arguments, key, index.n_features_in_)
    return arguments


def _given_ids(arguments: Arguments) -> Any:
    """The checked ids of a step's rows, or None if the index numbers them."""
    return ids_for(arguments["ids"], as_input(arguments["data"], "data"), reads=False)


def _ids_in(index: Index, arguments: Arguments) -> Dataset:
    """The ids that an index has for the rows that were just added."""
    if given := _given_ids(arguments):
        return given.data
    return Dataset(RowNumbers(index.n_rows_))[-len(arguments["data"]) :]


def _added_rows(arguments: Arguments) -> Several | None:
    """All the rows of the index that a step makes, if this workflow gave it them all.

    A skipped step's index is loaded, and may not be able to open them by itself.
    """
    rows: list[Input] = [arguments["data"]]
    while isinstance(model := arguments.get("model"), EarlierModel):
        arguments = model.arguments
        rows.insert(0, arguments["data"])
    return None if model else Several.of(rows)


def _measure(index: Index, queries: Any, source: Any) -> dict[int, float]:
    outer = progress.listener.get()

    def listen(event: progress.Event) -> None:
        """The summary is to name where the index was built."""
        if outer and not isinstance(event, progress.Placed):
            outer(event)

    if k := min(RECALL_K, index.n_rows_ - 1):
        with progress.listening(listen):
            try:
                return index.evaluate(queries, k, source=source)
            except SourceError as error:
                # The rows of an earlier add may be long gone, and the new index is whole.
                warnings.warn(f"The index's recall is not measured: {error}", stacklevel=1)
    return {}


def _quality(recalls: Mapping[int, float], k: int) -> Quality:
    return {"k": k, "n_probes": list(recalls), "recall": list(recalls.values())}


def _recalls(quality: Quality) -> dict[int, float]:
    return dict(zip(quality["n_probes"], quality["recall"], strict=True))


def _table(recalls: Mapping[int, float]) -> str:
    width = len(f"{max(recalls, default=0):,}")
    return "\n".join(f"{recall:.4f} with n_probes {n:>{width},}" for n, recall in recalls.items())
