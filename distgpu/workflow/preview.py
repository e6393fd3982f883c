"""The memory plan of a workflow's steps, before any has run."""

import math
from typing import NamedTuple

from distgpu.runtime import jobs
from distgpu.runtime.job import Job
from distgpu.runtime.memory import NoRoomError, OverLimitError, Plan
from distgpu.runtime.results import preview_chunk
from distgpu.runtime.settings import memory_limit
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import stand_ins
from distgpu.workflow.receipts import find_unchanged
from distgpu.workflow.steps import Step, Workflow


class Preview(NamedTuple):
    name: str
    job: Job | None
    plans: dict[str, tuple[str, Plan]]
    """By worker, the name of its device and its plan."""
    refusal: NoRoomError | None = None
    by_chunk: bool = False
    """Whether the only plan is that of one Dask task, which any worker may get."""
    is_unchanged: bool = False


def task_place(plans: dict[str, tuple[str, Plan]]) -> str:
    """Where the tasks of a step that is computed by chunk would run."""
    ((worker, (device, _)),) = plans.items()
    return f"{worker if worker == jobs.HERE else 'any worker'}, {device}"


def preview_workflow(workflow: Workflow) -> list[Preview]:
    unchanged = find_unchanged(workflow.steps)
    with workflow.connect():
        return [
            preview._replace(is_unchanged=step.name in unchanged)
            for step in workflow.steps
            for preview in _previews(step)
        ]


def require_within_limit(steps: list[Step]) -> None:
    """Only the limit is judged now, since memory that is in use may be free by a step's turn."""
    if memory_limit() == math.inf:
        return
    for step in steps:
        for preview in _previews(step):
            if isinstance(preview.refusal, OverLimitError):
                with within(f"step {step.name}"):
                    raise preview.refusal


def _previews(step: Step) -> list[Preview]:
    with within(f"step {step.name}"):
        own = step.operation.jobs(stand_ins(step.arguments))
        parts = (f" ({n} of {len(own)})" * (len(own) > 1) for n in range(1, len(own) + 1))
        by_chunk = step.operation.by_chunk
        previews = [_preview(step.name + next(parts), job, by_chunk) for job in own]
    return previews or [Preview(step.name, None, {})]


def _preview(name: str, job: Job, by_chunk: bool) -> Preview:
    try:
        return Preview(
            name, job, preview_chunk(job) if by_chunk else jobs.preview(job), None, by_chunk
        )
    except NoRoomError as refusal:
        return Preview(name, job, {}, refusal)
