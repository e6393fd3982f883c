"""A step's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from distgpu.runtime.progress import RESUMING, Advanced, Event, Listener, Placed, SetBack
from distgpu.workflow.execute import Display
from distgpu.workflow.messages import one_line

SECONDS_BETWEEN_LINES = 10


def choose_display() -> Display:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return partial(progress_bar, console) if console.is_interactive else progress_lines


@contextmanager
def progress_bar(console: Console, name: str) -> Iterator[Listener]:
    description = TextColumn("{task.description}", markup=False)

    def show(event: Event) -> None:
        if _is_milestone(event) and not isinstance(event, Placed):
            console.print(Text(_describe(name, event)), soft_wrap=True)
        # Without a total the bar pulses, and `update` cannot take a total away.
        bar.tasks[0].total = event.total if isinstance(event, Advanced) else None
        done = event.done if isinstance(event, Advanced) else 0
        bar.update(task, description=_describe(name, event), completed=done)

    bar = Progress(description, BarColumn(), TimeElapsedColumn(), console=console, transient=True)
    task = bar.add_task(name, total=None)
    with bar:
        yield show


@contextmanager
def progress_lines(name: str, clock: Callable[[], float] = time.monotonic) -> Iterator[Listener]:
    last_line = clock()
    milestone: Event | None = None

    def show(event: Event) -> None:
        nonlocal last_line, milestone
        if _is_milestone(event):
            if isinstance(event, Placed) and event == milestone:  # A step may run several jobs.
                return
            milestone = event
        elif clock() - last_line < SECONDS_BETWEEN_LINES:
            return
        last_line = clock()
        print(_describe(name, event), file=sys.stderr)

    yield show


def _is_milestone(event: Event) -> bool:
    """Whether an event is still worth knowing once the next has come."""
    return event == RESUMING or not isinstance(event, Advanced)


def _describe(name: str, event: Event) -> str:
    if isinstance(event, Placed):
        return f"{name}: running on {event.devices}"
    if isinstance(event, SetBack):
        return f"{name}: going on from the last snapshot, because {one_line(event.reason)}"
    count = f" {event.done} of at most {event.total}" if event.total else ""
    measure = ", {} {:.4g}".format(*event.measure) if event.measure else ""
    return f"{name}: {event.stage}{count}{measure}"
