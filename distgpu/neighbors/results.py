"""What a graph and a list of duplicates share: how they are made, saved, loaded and pickled."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from distgpu.neighbors.jobs import Report
from distgpu.runtime.fitted import computed
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for
from distgpu.runtime.output import Path, StorageOptions, require_outside
from distgpu.runtime.saving import Saving, reopened, stored_rows
from distgpu.runtime.shelved_jobs import Output, run_shelved

if TYPE_CHECKING:
    from distgpu.formats.saved import SavedResult


class Request(NamedTuple):
    """A checked call. Making one reads no rows."""

    job: Job
    algorithm: Callable[..., Any]
    arguments: tuple[Any, ...]
    parameters: dict[str, Any]
    """All that the result depends on, beside the rows."""


class RowArrays:
    """Arrays with a part for each row, and a few values. Each is an attribute of its name."""

    saved_kind: ClassVar[str]
    array_names: ClassVar[tuple[str, ...]]
    """In the order of the job's results."""

    def __init__(
        self, parameters: dict[str, Any], values: dict[str, Any], arrays: Sequence[Any]
    ) -> None:
        self.parameters, self._values = parameters, values
        vars(self).update(values, **dict(zip(self.array_names, arrays, strict=True)))

    @staticmethod
    def _values_of(report: Report) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_request(
        cls, request: Request, out: Path, checkpoint: Path, storage_options: StorageOptions
    ) -> Self:
        require_outside(out, checkpoint)
        job, algorithm, arguments, parameters = request
        saving = Saving(out, storage_options, cls.saved_kind, parameters)
        report, arrays = run_shelved(
            job,
            algorithm,
            *arguments,
            checkpoint=checkpoint_for(checkpoint, job, parameters),
            output=None if out is None else Output(saving, cls.array_names, cls._values_of),
        )
        return cls(parameters, cls._values_of(report), arrays)

    @classmethod
    def from_saved(cls, saved: "SavedResult") -> Self:
        return cls(saved.parameters, saved.values, [stored_rows(saved, n) for n in cls.array_names])

    def save(self, path: str | os.PathLike[str], storage_options: StorageOptions = None) -> None:
        """Write one Zarr group, whole or not at all. Dask arrays are then read from there."""
        vars(self).update(reopened(self._write(path, storage_options), self._arrays))

    def __getstate__(self) -> dict[str, Any]:
        return computed(vars(self))

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.array_names}

    def _write(self, path: str | os.PathLike[str], options: StorageOptions) -> "SavedResult":
        saving = Saving(path, options, self.saved_kind, self.parameters)
        return saving.write(self._values, self._arrays)
