"""Run a job that keeps shelves, and return or save its per-row results."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from distgpu.runtime.chunk_writes import whole_chunks
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.gathering import Gathering
from distgpu.runtime.inputs import Home, current_client
from distgpu.runtime.job import Job
from distgpu.runtime.jobs import checkpoint_for, in_form_of, run_kept
from distgpu.runtime.memory import chunk_rows
from distgpu.runtime.saving import Saving, write_arrays
from distgpu.runtime.settings import memory_limit
from distgpu.runtime.shelf_keeper import ShelfKeeper
from distgpu.runtime.shelves import RowResults, results_on_host, runs
from distgpu.runtime.table import ShelvedCall, Table

if TYPE_CHECKING:
    from distgpu.formats.saved import RowTarget
    from distgpu.runtime.checkpoint import Checkpoint

RESULT_COPIES = 4
"""How many copies of some rows' results exist while they are made and sent."""
MESSAGE_BYTES = 32 << 20


class Output(NamedTuple):
    """A saved result that a job writes as it ends."""

    saving: Saving
    names: Sequence[str]
    """Of the per-row results, in their order."""
    values: Callable[[Any], dict[str, Any]]
    """Gives the values to save, from the algorithm's value."""
    arrays: Callable[[Any], dict[str, Any]] = lambda value: {}
    """Gives any further arrays to save, from the algorithm's value."""
    form: Callable[[Dataset], Any] = Dataset.to_dask
    """Turns each saved per-row result into what the call returns."""


def run_shelved(
    job: Job,
    algorithm: Callable[..., tuple[Any, RowResults]],
    *args: Any,
    checkpoint: "Checkpoint | None" = None,
    output: Output | None = None,
) -> tuple[Any, tuple[Any, ...]]:
    """The value, and results in the input's form: or with an output, Dask arrays that read it.

    `algorithm(table, *args)` returns its value, and what gives the results of a worker's own rows.
    """
    call = partial(_call, algorithm, args)
    if output is not None:
        return _save(job, call, checkpoint, output)
    job = job._replace(work=job.work._replace(needs_results=True))
    if job.rows.home is Home.LAZY and (client := current_client()):
        from distgpu.runtime.shelved_on_cluster import run_lazily

        return run_lazily(client, job, call, checkpoint)
    gathering = Gathering(job.rows)
    gathering.require_room(job.rows.shape[0] * job.work.result_bytes)
    with closing(ShelfKeeper(job, checkpoint, gathering)) as keeper:
        value, _ = run_kept(job, keeper, _send, call, gathering.on_device)
    return value, tuple(in_form_of(job.rows, array) for array in gathering.arrays)


def _save(
    job: Job, call: ShelvedCall, checkpoint: "Checkpoint | None", output: Output
) -> tuple[Any, tuple[Any, ...]]:
    from dask.base import tokenize

    from distgpu.formats.location import Location
    from distgpu.formats.saved import write_result
    from distgpu.runtime.checkpoint import folder_beside

    (path, options, kind, parameters), names, values_of, arrays_of, form = output
    n_rows, step = job.rows.shape[0], chunk_rows(1, job.work, memory_limit())
    values: dict[str, Any] = {}
    with ExitStack() as stack:
        if checkpoint is None:
            folder = stack.enter_context(folder_beside(Location.of(path, options), "snapshots"))
            checkpoint = checkpoint_for(folder, job, {"call": tokenize(call)})
        writing = write_result(path, kind, parameters, values, storage_options=options)
        writer = stack.enter_context(writing)
        targets = [
            writer.target(name, (n_rows, *dtype.shape), dtype.base, step)
            for name, dtype in zip(names, job.work.results, strict=True)
        ]
        keeper = stack.enter_context(closing(ShelfKeeper(job, checkpoint)))
        value, _ = run_kept(job, keeper, _write, call, targets)
        values |= values_of(value)
        write_arrays(writer, arrays_of(value))
    return value, tuple(form(Dataset(writer.saved.source(name))) for name in names)


def _call(algorithm: Callable[..., Any], args: tuple[Any, ...], table: Table) -> Any:
    return algorithm(table, *args)


def _send(table: Table, call: ShelvedCall, on_device: bool) -> tuple[Any, None]:
    value, function = call(table)
    own, size = table.shelves.own, table.work.result_bytes
    room = table.shelves.room / RESULT_COPIES
    # Results that are made in one go need no copying together.
    is_whole = table.is_in_process and len(own) * size <= room
    for rows in runs(own, len(own) if is_whole else max(1, int(min(room, MESSAGE_BYTES) / size))):
        table.ask("put", rows, function(rows) if on_device else results_on_host(function, rows))
    return value, None


def _write(table: Table, call: ShelvedCall, targets: "list[RowTarget]") -> tuple[Any, None]:
    value, function = call(table)
    # The longest chunk is a multiple of the others, or has all the rows.
    step, read = max(target.chunk_rows for target in targets), partial(results_on_host, function)
    for rows, arrays in whole_chunks(table.peers, table.shelves.edges, step, read):
        for target, array in zip(targets, arrays, strict=True):
            target.write(rows, array)
    return value, None
