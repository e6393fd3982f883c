"""The steps that call a function of the rows."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from distgpu.formats.location import Location
from distgpu.neighbors.results import Request
from distgpu.runtime.job import Job
from distgpu.runtime.saving import save_arrays
from distgpu.workflow.arguments import (
    ARRAY_DIMENSIONS,
    Shapes,
    call_with,
    per_row_shapes,
    promised,
)
from distgpu.workflow.inputs import Promise
from distgpu.workflow.operation import Arguments, Operation


class Compute(Operation):
    """Call a function, and save the array or the tuple of arrays that it returns."""

    returns_arrays = True

    def __init__(
        self,
        function: Callable[..., Any],
        job_for: Callable[..., Job],
        arrays: Sequence[str],
        shapes: Callable[[Job, Arguments], Shapes],
        by_chunk: bool = False,
        row_numbers: str | None = None,
    ) -> None:
        """`job_for` takes all of a step's arguments, checks them, and reads no rows."""
        self.call, self.per_row, self.by_chunk = function, arrays, by_chunk
        self.rows_key = next(iter(self.parameters))
        self._job_for, self._shapes, self.row_numbers = job_for, shapes, row_numbers

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        return promised(target, self.per_row, self._shapes(self._job_for(**arguments), arguments))

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        return [self._job_for(**arguments)]

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        given = {parameter.name: arguments[key] for key, parameter in self.parameters.items()}
        if "checkpoint" in inspect.signature(self.call).parameters:
            given["checkpoint"] = checkpoints
        arrays = self._named(self.call(**given))
        parameters = {key: v for key, v in arguments.items() if key not in ARRAY_DIMENSIONS}
        saved = save_arrays(target, self.call.__name__, parameters, arrays)
        return saved if len(saved) > 1 else saved[0]

    def figures(self, result: Any) -> dict[str, str]:
        return {
            name: f"{' by '.join(map('{:,}'.format, array.shape))} {array.dtype}"
            for name, array in self._named(result).items()
        }

    def _named(self, result: Any) -> dict[str, Any]:
        return dict(zip(self.per_row, result if len(self.per_row) > 1 else [result], strict=True))


class Build(Operation):
    """Call a function whose workers save its result."""

    def __init__(
        self,
        function: Callable[..., Any],
        request_for: Callable[..., Request],
        arrays: Sequence[str],
        figures: Callable[[Any], dict[str, str]],
        row_numbers: str | None = None,
    ) -> None:
        """`request_for` takes all of a step's arguments."""
        self.call, self.per_row, self.row_numbers = function, arrays, row_numbers
        self._request_for, self._figures = request_for, figures

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        return promised(target, self.per_row, per_row_shapes(*self.jobs(arguments)))

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        return [self._request_for(**arguments).job]

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        places = {"out": target.url, "storage_options": target.options, "checkpoint": checkpoints}
        return call_with(self.call, {**arguments, **places})

    def figures(self, result: Any) -> dict[str, str]:
        return self._figures(result)
