"""What a step can run. Its parameters are read from the Python call's signature."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from distgpu.distances.knn import knn
from distgpu.distances.pairwise import pairwise_distances, pairwise_kernels
from distgpu.formats.location import Location
from distgpu.index.graph.estimator import GraphIndex
from distgpu.index.ivf.estimators import IVFPQ, IVFFlat
from distgpu.kmeans.estimator import KMeans
from distgpu.kmeans.parameters import SEEDINGS
from distgpu.neighbors.duplicates import Duplicates, duplicates_request, find_duplicates
from distgpu.neighbors.graph import Graph, graph_request, knn_graph
from distgpu.neighbors.results import Request
from distgpu.runtime.job import Job
from distgpu.runtime.results import save_arrays
from distgpu.workflow.arguments import (
    Parameters,
    Shapes,
    call_with,
    fitted_model,
    function_arguments,
    function_parameters,
    method_parameters,
    promised,
    read_arguments,
    refuse_checkpoint,
    require_width,
)
from distgpu.workflow.index_steps import Add, BuildIndex, Evaluate, Search
from distgpu.workflow.inputs import Promise, Scope
from distgpu.workflow.matrix_jobs import (
    distances_job,
    kernels_job,
    matrix_shapes,
    neighbours_job,
    neighbours_shapes,
)


class Operation(Protocol):
    @property
    def by_chunk(self) -> bool:
        """Whether the job is not run as one, but by Dask tasks while its results are saved."""

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        """The step's arguments, with an `Input` for each array or model."""

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        """What later steps may refer to. Each `Input` is given as its stand-in."""

    def jobs(self, arguments: Mapping[str, Any]) -> Sequence[Job]:
        """Those that `run` would start, as far as is known. Each `Input` is its stand-in."""

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        """Save the result, and return it in a form that needs no cluster."""

    def figures(self, result: Any) -> dict[str, str]:
        """The result's lines in the closing summary."""


class _OneJob:
    def job(self, arguments: Mapping[str, Any]) -> Job:
        raise NotImplementedError

    def jobs(self, arguments: Mapping[str, Any]) -> Sequence[Job]:
        return [self.job(arguments)]


@dataclass(frozen=True)
class Fit(_OneJob):
    """Fit an estimator, and save it."""

    estimator: type
    arrays: Collection[str]
    figures: Callable[[Any], dict[str, str]]
    words: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For parameters that take either an array or a word, the words."""
    by_chunk = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        refuse_checkpoint(step)
        parameters = method_parameters(self.estimator, "fit") | self._own_parameters()
        arguments = read_arguments(step, parameters, scope, self.words)
        self._construct(arguments).check_parameters(len(arguments["data"].stand_in))
        return arguments

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        model = self._construct(arguments).as_if_fitted(arguments["data"])
        return Promise(target, {name: getattr(model, f"{name}_") for name in self.arrays}, model)

    def job(self, arguments: Mapping[str, Any]) -> Job:
        return call_with(self._construct(arguments).job_for_fit, arguments, self._own_parameters())

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        model = self._construct(arguments).set_params(checkpoint=checkpoints)
        call_with(model.fit, arguments, self._own_parameters())
        model.set_params(checkpoint=None).save(target.url, storage_options=target.options)
        return model

    def _own_parameters(self) -> Parameters:
        parameters = dict(inspect.signature(self.estimator).parameters)
        del parameters["checkpoint"]
        return parameters

    def _construct(self, arguments: Mapping[str, Any]) -> Any:
        own = self._own_parameters()
        return self.estimator(**{key: value for key, value in arguments.items() if key in own})


@dataclass(frozen=True)
class Apply(_OneJob):
    """Call a fitted model's method, and save the array that it returns."""

    method: str
    array: str
    by_chunk = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        model = fitted_model(step, scope, self.method)
        parameters = method_parameters(type(model.stand_in), self.method)
        rest = {key: value for key, value in step.items() if key != "model"}
        arguments = read_arguments(rest, parameters, scope, words={})
        require_width(arguments, "data", model.stand_in.n_features_in_)
        return {"model": model, **arguments}

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        return promised(target, [self.array], _per_row(self.job(arguments)))

    def job(self, arguments: Mapping[str, Any]) -> Job:
        return call_with(
            getattr(arguments["model"], f"job_for_{self.method}"), arguments, ["model"]
        )

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        result = call_with(getattr(arguments["model"], self.method), arguments, ["model"])
        return save_arrays(target, self.method, {}, {self.array: result})[0]

    def figures(self, result: Any) -> dict[str, str]:
        return {"rows": f"{len(result):,}"}


def _per_row(job: Job) -> Shapes:
    return [((job.rows.shape[0], *row.shape), row.base) for row in job.work.results]


@dataclass(frozen=True)
class Compute(_OneJob):
    """Call a function of the rows, and save the array or the tuple of arrays that it returns."""

    function: Callable[..., Any]
    job_for: Callable[..., Job]
    """Takes all of a step's arguments, checks them, and reads no rows."""
    inputs: Collection[str]
    """The keys that take a matrix."""
    arrays: Sequence[str]
    shapes: Callable[[Job, Mapping[str, Any]], Shapes]
    by_chunk: bool = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        return function_arguments(self.function, self.inputs, step, scope)

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        return promised(target, self.arrays, self.shapes(self.job(arguments), arguments))

    def job(self, arguments: Mapping[str, Any]) -> Job:
        return self.job_for(**arguments)

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        own = function_parameters(self.function)
        given = {parameter.name: arguments[key] for key, parameter in own.items()}
        if "checkpoint" in inspect.signature(self.function).parameters:
            given["checkpoint"] = checkpoints
        returned = self.function(**given)
        has_several = len(self.arrays) > 1
        arrays = dict(zip(self.arrays, returned if has_several else [returned], strict=True))
        parameters = {key: v for key, v in arguments.items() if key not in self.inputs}
        saved = save_arrays(target, self.function.__name__, parameters, arrays)
        return saved if has_several else saved[0]

    def figures(self, result: Any) -> dict[str, str]:
        arrays = zip(self.arrays, result if len(self.arrays) > 1 else [result], strict=True)
        return {
            name: f"{' by '.join(map('{:,}'.format, array.shape))} {array.dtype}"
            for name, array in arrays
        }


@dataclass(frozen=True)
class Build(_OneJob):
    """Call a function of the rows whose workers save its result."""

    function: Callable[..., Any]
    request_for: Callable[..., Request]
    """Takes all of a step's arguments."""
    arrays: Sequence[str]
    figures: Callable[[Any], dict[str, str]]
    by_chunk = False

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        return function_arguments(self.function, ["data"], step, scope)

    def promise(self, arguments: Mapping[str, Any], target: Location) -> Promise:
        return promised(target, self.arrays, _per_row(self.job(arguments)))

    def job(self, arguments: Mapping[str, Any]) -> Job:
        return self.request_for(**arguments).job

    def run(self, arguments: Mapping[str, Any], target: Location, checkpoints: Location) -> Any:
        places = {"out": target.url, "storage_options": target.options, "checkpoint": checkpoints}
        return call_with(self.function, {**arguments, **places}, omit=())


def _kmeans_figures(model: KMeans) -> dict[str, str]:
    sizes, rows = model.cluster_sizes_, len(model.labels_)
    median = f"{np.median(sizes):,.1f}".removesuffix(".0")
    return {
        "rows": f"{rows:,} of {model.n_features_in_:,} columns, in {len(sizes):,} clusters",
        "sizes": f"smallest {sizes.min():,}, median {median}, largest {sizes.max():,}",
        "inertia": f"{model.inertia_:.7g} ({model.inertia_ / rows:.7g} a row)",
        "rounds": f"{model.n_iter_}" + " (max_iter)" * (model.n_iter_ == model.max_iter),
    }


def _graph_figures(graph: Graph) -> dict[str, str]:
    n_rows, k = graph.indices.shape
    rounds = f", {graph.n_iter} round{'s' * (graph.n_iter != 1)}" * (graph.method != "exact")
    return {
        "rows": f"{n_rows:,}, with k={k} by {graph.metric}",
        "recall": f"{graph.recall:.4f} ({graph.method}{rounds})",
    }


def _duplicates_figures(found: Duplicates) -> dict[str, str]:
    n_rows, kept = len(found.keep), int(found.keep.sum())
    return {
        "rows": f"{n_rows:,}, with {kept:,} to keep and {n_rows - kept:,} to drop",
        "recall": f"{found.recall:.4f} ({found.method})",
    }


OPERATIONS: dict[str, Operation] = {
    "kmeans": Fit(
        KMeans,
        arrays=("labels", "distances", "cluster_centers", "cluster_sizes"),
        figures=_kmeans_figures,
        words={"init": SEEDINGS},
    ),
    "predict": Apply("predict", array="labels"),
    "pairwise_distances": Compute(
        pairwise_distances, distances_job, ["data", "Y"], ["matrix"], matrix_shapes, by_chunk=True
    ),
    "pairwise_kernels": Compute(
        pairwise_kernels, kernels_job, ["data", "Y"], ["matrix"], matrix_shapes, by_chunk=True
    ),
    "knn": Compute(
        knn, neighbours_job, ["queries", "data"], ["distances", "indices"], neighbours_shapes
    ),
    "knn_graph": Build(knn_graph, graph_request, Graph.array_names, _graph_figures),
    "find_duplicates": Build(
        find_duplicates, duplicates_request, Duplicates.array_names, _duplicates_figures
    ),
    "ivf_pq": BuildIndex(IVFPQ),
    "ivf_flat": BuildIndex(IVFFlat),
    "graph_index": BuildIndex(GraphIndex),
    "add": Add(),
    "search": Search(),
    "evaluate": Evaluate(),
}
