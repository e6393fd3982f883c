"""Run a checked workflow."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from distgpu.runtime import progress
from distgpu.runtime.results import preview_chunk
from distgpu.workflow.checkpoints import remove_checkpoints
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import opened
from distgpu.workflow.preview import require_within_limit, task_place
from distgpu.workflow.steps import Step, Workflow

Display: TypeAlias = Callable[[str], AbstractContextManager[progress.Listener | None]]
"""Given a step's name, shows its progress for the length of a `with` block."""


@dataclass(frozen=True)
class Outcome:
    step: Step
    result: Any
    seconds: float
    milestones: list[progress.Event]


def is_milestone(event: progress.Event) -> bool:
    """Whether an event is still worth knowing once the next has come."""
    return event == progress.RESUMING or not isinstance(event, progress.Advanced)


def _callers_listener(name: str) -> AbstractContextManager[progress.Listener | None]:
    return nullcontext(progress.listener.get())


def execute(workflow: Workflow, display: Display = _callers_listener) -> list[Outcome]:
    outcomes: list[Outcome] = []
    with workflow.connect():
        require_within_limit(workflow.steps[1:])  # The first is planned at once anyway.
        for step in workflow.steps:
            results = {outcome.step.name: outcome.result for outcome in outcomes}
            outcomes.append(_run_step(step, results, display))
    # Not sooner, since a run that fails in a later step is run again from the first.
    remove_checkpoints(step.checkpoints for step in workflow.steps)
    return outcomes


def _run_step(step: Step, results: Mapping[str, Any], display: Display) -> Outcome:
    start, milestones = time.perf_counter(), []

    def listen(event: progress.Event) -> None:
        if is_milestone(event):
            milestones.append(event)
        if show:
            show(event)

    with within(f"step {step.name}"), display(step.name) as show, progress.listening(listen):
        operation, arguments = step.operation, opened(step.arguments, results)
        if operation.by_chunk:
            # Dask's tasks report nothing, and would find too little memory only once Y is read.
            (job,) = operation.jobs(arguments)
            progress.report(progress.Placed(task_place(preview_chunk(job))))
        result = operation.run(arguments, step.target, step.checkpoints)
    return Outcome(step, result, time.perf_counter() - start, milestones)
