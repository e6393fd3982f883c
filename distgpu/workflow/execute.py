"""Run a checked workflow."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from distgpu.runtime import progress
from distgpu.workflow.checks import within
from distgpu.workflow.inputs import Input
from distgpu.workflow.plan import Step, Workflow

Display: TypeAlias = Callable[[str], AbstractContextManager[progress.Listener | None]]
"""Given a step's name, shows its progress for the length of a `with` block."""


@dataclass(frozen=True)
class Outcome:
    step: Step
    result: Any
    seconds: float
    devices: str


def _callers_listener(name: str) -> AbstractContextManager[progress.Listener | None]:
    return nullcontext(progress.listener.get())


def execute(workflow: Workflow, display: Display = _callers_listener) -> list[Outcome]:
    with workflow.cluster.connect() if workflow.cluster else nullcontext():
        return [_run_step(step, display) for step in workflow.steps]


def _run_step(step: Step, display: Display) -> Outcome:
    start, devices = time.perf_counter(), []

    def listen(event: progress.Event) -> None:
        if isinstance(event, progress.Placed):
            devices.append(event.devices)
        if show:
            show(event)

    with within(f"step {step.name}"), display(step.name) as show, progress.listening(listen):
        arguments = {
            key: value.open() if isinstance(value, Input) else value
            for key, value in step.arguments.items()
        }
        result = step.operation.run(arguments, step.target)
    return Outcome(step, result, time.perf_counter() - start, "; ".join(dict.fromkeys(devices)))
