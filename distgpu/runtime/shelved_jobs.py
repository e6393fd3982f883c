"""Run a job that keeps shelves, and return or save its per-row results."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from distgpu.runtime.job import Job
from distgpu.runtime.jobs import run
from distgpu.runtime.output import Path, StorageOptions
from distgpu.runtime.results import write_arrays

if TYPE_CHECKING:
    from distgpu.runtime.checkpoint import Checkpoint


class Output(NamedTuple):
    """A saved result that a job writes as it ends."""

    path: Path
    storage_options: StorageOptions
    kind: str
    parameters: Mapping[str, Any]
    names: Sequence[str]
    """Of the per-row results, in their order."""
    values: Callable[[Any], dict[str, Any]]
    """From the algorithm's value."""


def run_shelved(
    job: Job,
    algorithm: Callable[..., Any],
    *args: Any,
    checkpoint: "Checkpoint | None" = None,
    output: Output | None = None,
) -> tuple[Any, tuple[Any, ...]]:
    """The value, and results in the input's form: or with an output, Dask arrays that read it."""
    value, arrays = run(job, algorithm, *args, checkpoint=checkpoint)
    if output is None or output.path is None:
        return value, arrays
    from distgpu.formats.saved import write_result
    from distgpu.runtime.dataset import Dataset

    _, options, kind, parameters, names, values = output
    with write_result(
        output.path, kind, parameters, values(value), storage_options=options
    ) as writer:
        write_arrays(writer, dict(zip(names, arrays, strict=True)))
    return value, tuple(Dataset(writer.saved.source(name)).to_dask() for name in names)
