"""The steps that fit an estimator, and that apply one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from sklearn.base import is_classifier

from distgpu.formats.location import Location
from distgpu.runtime.job import Job
from distgpu.runtime.saving import save_arrays
from distgpu.workflow.arguments import (
    MODEL_KEY,
    Parameters,
    call_with,
    function_parameters,
    method_parameters,
    per_row_shapes,
    promised,
    require_method,
    require_width,
)
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import Promise
from distgpu.workflow.operation import Arguments, Operation
from distgpu.workflow.scope import Scope


class Fit(Operation):
    """Fit an estimator, and save it. Each of its arrays is an attribute, with a last underscore."""

    def __init__(
        self,
        estimator: type,
        per_row: Sequence[str],
        figures: Callable[[Any], dict[str, str]],
        others: Sequence[str] = (),
        words: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self.call, self.per_row, self._others = estimator, per_row, others
        self._own, self._figures, self.words = function_parameters(estimator), figures, words or {}

    @property
    def parameters(self) -> Parameters:
        return method_parameters(self.call, "fit") | self._own

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = super().check(step, scope)
        self._construct(arguments).check_parameters(len(arguments["data"].stand_in))
        return arguments

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        model = self._construct(arguments).as_if_fitted(arguments["data"])
        names = [*self.per_row, *self._others]
        return Promise(target, {name: getattr(model, f"{name}_") for name in names}, model)

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        return [call_with(self._construct(arguments).job_for_fit, arguments, self._own)]

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        model = self._construct(arguments).set_params(checkpoint=checkpoints)
        call_with(model.fit, arguments, self._own)
        model.set_params(checkpoint=None).save(target.url, storage_options=target.options)
        return model

    def figures(self, result: Any) -> dict[str, str]:
        return self._figures(result)

    def _construct(self, arguments: Arguments) -> Any:
        return self.call(**{key: arguments[key] for key in self._own})


class FitToGraph(Fit):
    """Its `data` may also be a graph. Its last job's results are its per-row arrays."""

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        with within("data", "data"):
            graph = scope.graph(step.get("data"))
        return Operation.check(self, {**step, "data": graph} if graph else step, scope)

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        promise = promised(target, self.per_row, per_row_shapes(self.jobs(arguments)[-1]))
        if not hasattr(model := self._construct(arguments), "as_if_fitted"):
            return promise
        return promise._replace(model=model.as_if_fitted(arguments["data"]))

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        return call_with(self._construct(arguments).jobs_for_fit, arguments, self._own)


class FitToLabels(Fit):
    """The shapes of its model depend on its `y`, which a check therefore reads."""

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        model = self._construct(arguments).as_if_fitted(arguments["data"], arguments["y"])
        return Promise(target, {}, model)


class Apply(Operation):
    """Call a fitted model's method, and save the array that it returns."""

    returns_arrays = True

    def __init__(self, example: type, method: str, array: str) -> None:
        """Any model's method has the signature of the example's."""
        self._example, self._method, self.per_row = example, method, [array]
        self.call = getattr(example, method)

    @property
    def parameters(self) -> Parameters:
        return MODEL_KEY | method_parameters(self._example, self._method)

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        arguments = super().check(step, scope)
        model = require_method(arguments["model"], self._method)
        if hasattr(model, "n_features_in_"):  # One that was fitted to a graph refuses by itself.
            require_width(arguments, "data", model.n_features_in_)
        return arguments

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        return promised(target, self.per_row, per_row_shapes(*self.jobs(arguments)))

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        job_for = getattr(arguments["model"], f"job_for_{self._method}")
        return [call_with(job_for, arguments, ["model"])]

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        result = call_with(getattr(arguments["model"], self._method), arguments, ["model"])
        parameters = {"classifier": True} if is_classifier(arguments["model"]) else {}
        return save_arrays(target, self._method, parameters, {self.per_row[0]: result})[0]

    def figures(self, result: Any) -> dict[str, str]:
        return {"rows": f"{len(result):,}"}
