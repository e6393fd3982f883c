"""Run a job wherever that is best, and return its results in the form that suits its input."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distgpu.backend.arrays import to_gpu, to_host
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend, resolve_backend
from distgpu.runtime import progress
from distgpu.runtime.alone import Outcome, run_alone
from distgpu.runtime.block import Block
from distgpu.runtime.columns import RowFunction
from distgpu.runtime.inputs import Home, Input, current_client, is_dask, load
from distgpu.runtime.job import Job
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.memory import Plan, chunk_rows
from distgpu.runtime.placement import may_travel
from distgpu.runtime.results import Holder, lazy_results, map_table
from distgpu.runtime.room import plan_here, small_plan
from distgpu.runtime.settings import backend_setting, memory_limit
from distgpu.runtime.table import Algorithm

if TYPE_CHECKING:
    from distgpu.runtime.checkpoint import Checkpoint

HERE = "this process"
"""In place of a worker's name."""
AT_ONCE_BYTES = 8 << 30
"""A job that needs less is first tried as one block, since failing to allocate costs little."""


def run(
    job: Job,
    algorithm: Algorithm,
    *args: Any,
    checkpoint: "Checkpoint | None" = None,
    caller: Any = None,
) -> tuple[Any, tuple[Any, ...]]:
    """Call `algorithm(table, *args)`, and return its value and its per-row results."""
    return run_kept(job, JobKeeper(job, checkpoint, caller), algorithm, *args)


def run_kept(
    job: Job, keeper: JobKeeper, algorithm: Algorithm, *args: Any
) -> tuple[Any, tuple[Any, ...]]:
    if client := _client_for(job):
        from distgpu.runtime.coordinator import run_on_cluster

        if done := run_on_cluster(client, job, keeper, algorithm, args):
            return done
    job, backend = readable(job), resolve_backend(backend_setting())
    report_here(get_backend(backend))
    outcome = run_alone(job, backend, memory_limit(), keeper, algorithm, *args)
    return outcome.value, _present(job, outcome)


def report_here(backend: Backend) -> None:
    if progress.listener.get():
        progress.report(progress.Placed(f"{HERE}, {backend.device_name()}"))


def checkpoint_for(folder: Any, job: Job, parameters: Mapping[str, Any]) -> "Checkpoint | None":
    """`parameters` are all that the result depends on, beside the job's rows and metric."""
    if folder is None:
        return None
    from distgpu.runtime.checkpoint import Checkpoint

    return Checkpoint(folder, job, parameters)


def map_rows(job: Job, function: RowFunction, model: Array) -> tuple[Any, ...]:
    """`function(block, model)` for all the rows."""
    if job.rows.home is Home.LAZY and (client := current_client()):
        from distgpu.runtime.coordinator import map_on_cluster

        return map_on_cluster(client, job, function, model)
    return _map_at_once(job, function, model) or run(job, map_table, function, model)[1]


def _map_at_once(job: Job, function: RowFunction, model: Array) -> tuple[Any, ...] | None:
    """Compute a small job on a GPU's own rows as one block, or return None. It skips the table."""
    rows = job.rows
    if rows.home is not Home.DEVICE or backend_setting() == "cpu" or progress.listener.get():
        return None
    if not small_plan(job, "gpu", memory_limit(), AT_ONCE_BYTES):
        return None
    backend = get_backend("gpu")
    try:
        block = Block.of(job, backend, rows.origin(), load(rows.data, backend))
        return tuple(block.run(function, load(model, backend)))
    except MemoryError:
        return None


def map_rows_lazily(
    job: Job, function: RowFunction, model: Array, always: bool = False
) -> tuple[Any, ...]:
    """As `map_rows`, for results larger than the rows: lazy if the rows are, or `always`."""
    if job.rows.home is not Home.LAZY and not always:
        if results := _map_at_once(job, function, model):
            return results
        backend, keeper = resolve_backend(backend_setting()), JobKeeper(job)
        outcome = run_alone(job, backend, memory_limit(), keeper, map_table, function, model)
        return _present(job, outcome)
    job = job._replace(rows=job.rows.on_host())
    held = job.rows.checked() if is_dask(job.rows.data) else None
    step = chunk_rows(job.rows.shape[1] * job.rows.dtype.itemsize, job.work, memory_limit())
    return lazy_results(
        job, function, to_host(model), [Holder(range(job.rows.shape[0]), step)], held
    )


def preview(job: Job) -> dict[str, tuple[str, Plan]]:
    """By worker, the name of its device and the plan that the job would have now."""
    if client := _client_for(job):
        from distgpu.runtime.coordinator import preview_on_cluster

        if plans := preview_on_cluster(client, job):
            return plans
    backend = resolve_backend(backend_setting())
    plan = plan_here(readable(job), backend, memory_limit())
    return {HERE: (get_backend(backend).device_name(), plan)}


def _client_for(job: Job) -> Any:
    client = job.rows.home is not Home.DEVICE and current_client()
    return client if client and may_travel(job) else None


def readable(job: Job) -> Job:
    return job.with_inputs(_readable)


def _readable(source: Input) -> Input:
    if not is_dask(source.data):
        return source
    from distgpu.runtime.dask_rows import as_source

    return as_source(source, None)[0]


def _present(job: Job, outcome: Outcome) -> tuple[Any, ...]:
    if outcome.function is None:
        return ()
    if outcome.arrays is None:
        everything = [Holder(range(job.rows.shape[0]), outcome.chunk_rows, outcome.digests)]
        return lazy_results(job, outcome.function, to_host(outcome.model), everything)
    return tuple(in_form_of(job.rows, array) for array in outcome.arrays)


def in_form_of(rows: Input, result: Array) -> Any:
    """A per-row result in the form that suits this input."""
    if rows.home is not Home.LAZY:
        return to_gpu(result) if rows.home is Home.DEVICE else to_host(result)
    import dask.array as da

    return da.from_array(to_host(result), name=False)
