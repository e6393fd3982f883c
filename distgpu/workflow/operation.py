"""What every kind of step provides."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.saved import SavedResult
from distgpu.loading import from_saved
from distgpu.runtime.job import Job
from distgpu.workflow.arguments import PARQUET_KEY, Parameters, function_parameters, read_arguments
from distgpu.workflow.inputs import Input, Promise, saved_arrays
from distgpu.workflow.scope import Scope

Arguments = Mapping[str, Any]
Quality = dict[str, Any]
"""Plain values for `run.json`."""


class Operation:
    by_chunk = False
    """Whether the job is not run as one, but by Dask tasks while its results are saved."""
    per_row: Sequence[str] = ()
    """The saved arrays that have a part for each row of `rows_key`."""
    returns_arrays = False
    """Whether those arrays are all that the step returns, and not a model or a graph."""
    rows_key = "data"
    row_numbers: str | None = None
    """Which of those arrays, if any, holds numbers of the rows of `data`."""
    aliases: Mapping[str, str] = {}
    """Other names for some of its keys."""
    words: Mapping[str, Collection[str]] = {}
    """For keys that take either an array or a word, the words."""
    call: Callable[..., Any]
    """The Python call or class whose docstring describes the step."""

    @property
    def parameters(self) -> Parameters:
        """By key, the parameters whose values its methods get as `arguments`."""
        return function_parameters(self.call)

    @property
    def keys(self) -> Parameters:
        """Its `parameters` and `parquet`, which the run itself writes from the saved result."""
        return (self.parameters | PARQUET_KEY) if self.per_row else self.parameters

    def check(self, step: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
        """All the step's arguments, with an `Input` for each array or model."""
        for alias, key in self.aliases.items():
            if alias in step and key in step:
                raise ValueError(f"{alias} and {key} are the same here. Give only one of them.")
        step = {self.aliases.get(key, key): value for key, value in step.items()}
        return read_arguments(step, self.keys, scope, self.words)

    def numbered(self, arguments: Arguments) -> dict[str, Input | None]:
        """For each array of row numbers, the rows that it numbers. None if they are ids already."""
        return {self.row_numbers: arguments["data"].origin} if self.row_numbers else {}

    def promise(self, arguments: Arguments, target: Location) -> Promise:
        """What later steps may refer to. Each `Input` is given as its stand-in."""
        raise NotImplementedError

    def jobs(self, arguments: Arguments) -> Sequence[Job]:
        """The jobs that `run` would start, as far as is known. Each `Input` is its stand-in."""
        return []

    def run(self, arguments: Arguments, target: Location, checkpoints: Location) -> Any:
        """Save the result, and return it in a form that needs no cluster."""
        raise NotImplementedError

    def load(self, saved: SavedResult, quality: Quality) -> Any:
        """What `run` returned, for a step that is skipped."""
        return saved_arrays(saved, self.per_row) if self.returns_arrays else from_saved(saved)

    def figures(self, result: Any) -> dict[str, str]:
        """The result's lines in the closing summary and the report."""
        raise NotImplementedError

    def quality(self, result: Any, saved: SavedResult) -> Quality:
        return {name: value for name, value in saved.values.items() if not isinstance(value, list)}
