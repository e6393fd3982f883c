"""The closing summary of a run."""

from collections.abc import Iterable

from distgpu.workflow.execute import Outcome
from distgpu.workflow.messages import one_line


def summarize(outcomes: Iterable[Outcome]) -> str:
    return "\n\n".join(map(_paragraph, outcomes))


def _paragraph(outcome: Outcome) -> str:
    figures = outcome.step.operation.figures(outcome.result) | {
        "time": f"{outcome.seconds:,.1f} s",
        "device": outcome.devices,
        "saved in": str(outcome.step.target),
    }
    lines = (f"  {label:<9} {one_line(value)}" for label, value in figures.items())
    return "\n".join([outcome.step.name, *lines])
