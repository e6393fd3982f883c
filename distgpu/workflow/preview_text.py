"""A memory plan, as `distgpu plan` prints it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from distgpu.runtime.job import Job, Tier
from distgpu.runtime.jobs import HERE
from distgpu.runtime.memory import Plan
from distgpu.runtime.settings import memory_limit
from distgpu.workflow.messages import counted, paragraph
from distgpu.workflow.preview import Preview, task_place

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def describe_previews(previews: Iterable[Preview]) -> str:
    return "\n\n".join(paragraph(preview.name, _lines(preview)) for preview in previews)


def _lines(preview: Preview) -> Iterator[tuple[str, str]]:
    if preview.is_unchanged:
        yield "finished", "and nothing has changed, so a run skips it"
    if (job := preview.job) is None:
        yield "memory", "is planned when the step runs"
        return
    data = job.rows.data
    size = _size(math.prod(data.shape) * data.dtype.itemsize)
    yield "data", f"{data.shape[0]:,} rows of {data.shape[1]:,} {data.dtype}, {size}"
    if preview.refusal:
        yield "refused", str(preview.refusal)
        return
    yield from (_task_lines if preview.by_chunk else _worker_lines)(preview, job)
    least = max(plan.least_bytes for _, plan in preview.plans.values())
    yield "needs", f"a distgpu.memory-limit of at least {_size(least, math.ceil)}"


def _task_lines(preview: Preview, job: Job) -> Iterator[tuple[str, str]]:
    ((_, plan),) = preview.plans.values()
    n_rows, work = job.rows.shape[0], job.work
    columns = work.vectors + work.further_vectors
    tasks = math.ceil(n_rows / plan.rows) * math.ceil(columns / work.vectors)
    yield "device", task_place(preview.plans)
    yield "tasks", f"{tasks:,} of up to {plan.rows:,} rows"
    yield from _memory_lines([plan])
    whole = _size(n_rows * columns * job.precision.dtype.itemsize)
    chunk = _size(plan.rows * work.result_bytes)
    yield "results", f"{whole}, of which a task holds {chunk} beside its peak"


def _worker_lines(preview: Preview, job: Job) -> Iterator[tuple[str, str]]:
    # Free memory differs a little everywhere, so workers are alike if they use the same tiers.
    groups: dict[tuple[str, tuple[object, ...]], list[Plan]] = defaultdict(list)
    for device, plan in preview.plans.values():
        groups[device, (plan.keeps_results, plan.tier, *map(bool, _tiers(plan)))].append(plan)
    for (device, _), plans in groups.items():
        workers = HERE if HERE in preview.plans else counted(len(plans), "worker")
        yield "device", f"{workers}, {device}"
        yield from _group_lines(plans, is_repeated=job.work.rounds > 1)


def _group_lines(plans: list[Plan], is_repeated: bool) -> Iterator[tuple[str, str]]:
    on_gpu = any(plan.host_bytes for plan in plans)
    fates = (
        "stay on the device" if on_gpu else "stay in memory",
        "stay in pinned host memory",
        "are read again each round" if is_repeated else "are streamed once",
    )
    counts = map(sum, zip(*map(_tiers, plans), strict=True))
    yield "rows", ", ".join(f"{n:,} {fate}" for n, fate in zip(counts, fates, strict=True) if n)
    if plans[0].scratch_bytes:
        yield "shelves", _shelves(plans, on_gpu)
    yield from _memory_lines(plans)
    if not plans[0].keeps_results:
        yield "results", "do not fit, so saving them reads the rows once more"


def _shelves(plans: list[Plan], on_gpu: bool) -> str:
    places = {
        Tier.DEVICE: "on the device" if on_gpu else "in memory",
        Tier.HOST: "in host memory",
        Tier.DISK: "on local disk",
    }
    size, each = _span(_size, [plan.shelf_bytes for plan in plans]), " a worker" * (len(plans) > 1)
    return f"{size}{each} {places[plans[0].tier]}, for the rows and what is kept of each"


def _memory_lines(plans: list[Plan]) -> Iterator[tuple[str, str]]:
    on_gpu = any(plan.host_bytes for plan in plans)
    yield "blocks", _span("{:,}".format, [plan.block_rows for plan in plans]) + " rows"

    each, limit = " a worker" * (len(plans) > 1), memory_limit()
    peak = _span(_size, [plan.device_bytes for plan in plans])
    bound = "no limit is set" if limit == math.inf else f"the limit is {_size(limit)}"
    yield "peak", f"{peak} of {'device' if on_gpu else 'host'} memory{each} ({bound})"
    if on_gpu:
        yield "", f"{_span(_size, [plan.host_bytes for plan in plans])} of host memory{each}"


def _tiers(plan: Plan) -> tuple[int, int, int]:
    return plan.resident_rows, plan.pinned_rows, plan.rows - plan.resident_rows - plan.pinned_rows


def _span(show: Callable[[int], str], values: list[int]) -> str:
    return " to ".join(dict.fromkeys(map(show, (min(values), max(values)))))


def _size(count: float, rounding: Callable[[float], int] = round) -> str:
    """In a form that `distgpu.memory-limit` accepts."""
    power = sum(count >= 1024**power for power in range(1, len(_UNITS)))
    return f"{rounding(100 * count / 1024**power) / 100:g} {_UNITS[power]}"
