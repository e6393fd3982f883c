"""The steps that build, extend, search and evaluate an index."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgpu.formats.faiss_file import check_faiss_target
from distgpu.formats.location import Location
from distgpu.index.base import Index
from distgpu.index.contents import SourceError
from distgpu.index.ids import ids_for
from distgpu.runtime import progress
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job
from distgpu.runtime.results import save_arrays
from distgpu.workflow.arguments import (
    Parameters,
    fitted_model,
    function_parameters,
    promised,
    read_arguments,
    refuse_checkpoint,
    refuse_out,
    require_width,
)
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import Export, Promise, Scope, stand_ins
from distgpu.workflow.places import read_place

RECALL_K = 10
ENDING_KEYS = {
    key: inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None)
    for key in ("queries", "faiss", "n_probes")
}
"""Of a step that ends with an index: what its recall is measured on, and how it is exported."""


@dataclass(frozen=True)
class BuildIndex:
    """Fit an index, whose workers save it."""

    kind: type[Index]
    by_chunk = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        parameters = function_parameters(self.kind.fit) | function_parameters(self.kind)
        arguments = _read(step, parameters | ENDING_KEYS, scope)
        given = stand_ins(arguments)
        self._construct(given).check_parameters(given["data"].shape)
        return _with_ending(arguments, self._construct(given).as_if_fitted(given["data"]), scope)

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        return _promise(self._construct(arguments).as_if_fitted(arguments["data"]), target)

    def jobs(self, arguments: Mapping[str, Any]) -> Sequence[Job]:
        return self._construct(arguments).jobs_for_fit(arguments["data"])

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        return _fill(self._construct(arguments), "fit", arguments, target, checkpoints)

    def figures(self, result: Any) -> dict[str, str]:
        return _index_figures(result)

    def _construct(self, arguments: Mapping[str, Any]) -> Index:
        own = function_parameters(self.kind)
        return self.kind(**{key: value for key, value in arguments.items() if key in own})


class Add:
    """Save a new index, of another's rows and some more."""

    by_chunk = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = _read_for_model(
            step, "add", function_parameters(Index.add) | ENDING_KEYS, scope
        )
        return _with_ending(arguments, self._grown(stand_ins(arguments)), scope)

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        return _promise(self._grown(arguments), target)

    def jobs(self, arguments: Mapping[str, Any]) -> Sequence[Job]:
        return arguments["model"].jobs_for_add(arguments["data"])

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        return _fill(copy(arguments["model"]), "add", arguments, target, checkpoints)

    def figures(self, result: Any) -> dict[str, str]:
        return _index_figures(result)

    def _grown(self, arguments: Mapping[str, Any]) -> Index:
        index = copy(arguments["model"])
        index.n_rows_ += len(arguments["data"])
        return index


class _Query:
    """A step that puts queries to an index. They are its `queries`, or as in any step `data`."""

    method: str
    by_chunk = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        if "data" in step and "queries" in step:
            raise ValueError("data and queries are the same here. Give only one of them.")
        step = {"queries" if key == "data" else key: value for key, value in step.items()}
        parameters = function_parameters(getattr(Index, self.method))
        defaults = {key: parameter.default for key, parameter in parameters.items()}
        arguments = defaults | _read_for_model(step, self.method, parameters, scope)
        given = stand_ins(arguments)
        probes = given["n_probes"]
        for n_probes in (
            probes if self.method == "evaluate" and isinstance(probes, list) else [probes]
        ):
            given["model"].wish(given["k"], n_probes, given["refine"])
        return arguments

    def jobs(self, arguments: Mapping[str, Any]) -> Sequence[Job]:
        return []

    def _call(self, arguments: Mapping[str, Any], **more: Any) -> Any:
        rest = {key: value for key, value in arguments.items() if key != "model"}
        return getattr(arguments["model"], self.method)(**rest, **more)


class Search(_Query):
    method = "search"

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        shape = len(arguments["queries"]), arguments["k"]
        types = arguments["model"].dtype_, np.dtype(np.int64)
        return promised(target, ["distances", "ids"], [(shape, dtype) for dtype in types])

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        return self._call(arguments, out=target.url, storage_options=target.options)

    def figures(self, result: Any) -> dict[str, str]:
        return {"queries": "{:,}, with k={:,}".format(*result[1].shape)}


class Evaluate(_Query):
    method = "evaluate"

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        return Promise(target, {})

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        recalls = self._call(arguments)
        arrays = {"n_probes": np.array(list(recalls)), "recall": np.array(list(recalls.values()))}
        save_arrays(target, self.method, {key: arguments[key] for key in ("k", "refine")}, arrays)
        return recalls

    def figures(self, result: Any) -> dict[str, str]:
        return {"recall": _table(result)}


def _read(step: Mapping[str, Any], parameters: Parameters, scope: Scope) -> dict[str, Any]:
    refuse_checkpoint(step)
    refuse_out(step)
    return read_arguments(step, parameters, scope, words={})


def _read_for_model(
    step: Mapping[str, Any], method: str, parameters: Parameters, scope: Scope
) -> dict[str, Any]:
    model = fitted_model(step, scope, method)
    arguments = _read({key: v for key, v in step.items() if key != "model"}, parameters, scope)
    for key in "data", "queries", "source":
        require_width(arguments, key, model.stand_in.n_features_in_)
    return {"model": model, **arguments}


def _with_ending(arguments: dict[str, Any], index: Index, scope: Scope) -> dict[str, Any]:
    given = stand_ins(arguments)
    ids_for(given.get("ids"), as_input(given["data"], "data"), reads=False)
    require_width(arguments, "queries", index.n_features_in_)
    index.wish(1, arguments.get("n_probes"))
    if arguments.get("faiss") is None:
        if arguments.get("n_probes") is not None:
            raise ValueError("n_probes is for the file that faiss names, which is not given.")
        return arguments
    with within("faiss"):
        check_faiss_target(file := read_place(arguments["faiss"], scope.folder)[0])
    return arguments | {"faiss": Export(file)}


def _promise(index: Index, target: Location) -> Promise:
    names = (name for name in ("cluster_centers", "list_sizes") if hasattr(index, f"{name}_"))
    return Promise(target, {name: getattr(index, f"{name}_") for name in names}, index)


def _fill(
    index: Any, method: str, arguments: Mapping[str, Any], target: Location, checkpoints: Location
) -> Index:
    """The index is saved and exported before it is measured, so a fault there loses nothing."""
    fill = getattr(index.set_params(checkpoint=checkpoints), method)
    fill(arguments["data"], arguments.get("ids"), out=target.url, storage_options=target.options)
    index.set_params(checkpoint=None)
    if file := arguments.get("faiss"):
        index.to_faiss(file.url, arguments.get("n_probes"), storage_options=file.options)
    index.faiss_, index.recall_, outer = file and str(file), {}, progress.listener.get()

    def listen(event: progress.Event) -> None:
        """The summary is to name where the index was built."""
        if outer and not isinstance(event, progress.Placed):
            outer(event)

    if k := min(RECALL_K, index.n_rows_ - 1):
        with progress.listening(listen):
            try:
                index.recall_ = index.evaluate(arguments.get("queries"), k)
            except SourceError as error:
                # The rows of an earlier add may be long gone, and the new index is whole.
                warnings.warn(f"The index's recall is not measured: {error}", stacklevel=1)
    return index


def _index_figures(index: Any) -> dict[str, str]:
    recall = _table(index.recall_) or "is not measured"
    return index.describe() | {"recall": recall} | ({"faiss": index.faiss_} if index.faiss_ else {})


def _table(recalls: Mapping[int, float]) -> str:
    width = len(f"{max(recalls, default=0):,}")
    return "\n".join(f"{recall:.4f} with n_probes {n:>{width},}" for n, recall in recalls.items())
