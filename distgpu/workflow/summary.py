"""The closing summary of a run."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from distgpu.workflow.execute import Outcome
from distgpu.workflow.messages import paragraph
from distgpu.workflow.record import StepRecord, moment


def summarize(outcomes: Iterable[Outcome]) -> str:
    return "\n\n".join(paragraph(one.record.name, _lines(one.record)) for one in outcomes)


def _lines(step: StepRecord) -> Iterator[tuple[str, str]]:
    for label, text in step.summary.items():
        yield from zip_longest([label], text.splitlines(), fillvalue="")
    if step.status == "skipped":
        yield "skipped", f"nothing has changed since it ran, at {moment(step)}"
    else:
        yield "time", f"{step.seconds:,.1f} s"
        yield from step.course().items()
    yield "saved in", step.saved_in
