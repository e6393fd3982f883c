"""The closing summary of a run."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from distgpu.runtime.progress import RESUMING, Placed, SetBack
from distgpu.workflow.execute import Outcome
from distgpu.workflow.messages import paragraph


def summarize(outcomes: Iterable[Outcome]) -> str:
    return "\n\n".join(paragraph(outcome.step.name, _lines(outcome)) for outcome in outcomes)


def _lines(outcome: Outcome) -> Iterator[tuple[str, str]]:
    for label, text in outcome.step.operation.figures(outcome.result).items():
        yield from zip_longest([label], text.splitlines(), fillvalue="")
    yield "time", f"{outcome.seconds:,.1f} s"
    if RESUMING in outcome.milestones:
        yield "resumed", "from an earlier run's checkpoint"
    if reasons := [event.reason for event in outcome.milestones if isinstance(event, SetBack)]:
        yield "setbacks", f"{len(reasons)}, {'the last ' * (len(reasons) > 1)}because {reasons[-1]}"
    if places := [event.devices for event in outcome.milestones if isinstance(event, Placed)]:
        yield "device", places[-1] + f" (at first {places[0]})" * (places[0] != places[-1])
    yield "saved in", str(outcome.step.target)
