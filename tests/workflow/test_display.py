import io
import logging
import os
import signal
import warnings

import pytest
from rich.console import Console

from distgpu.runtime.keeper import GaveUpError
from distgpu.runtime.memory import NoRoomError
from distgpu.runtime.progress import RESUMING, Advanced, Placed, SetBack
from distgpu.workflow.display import progress_bar, progress_lines
from distgpu.workflow.execute import Outcome
from distgpu.workflow.messages import one_line, plain_messages
from distgpu.workflow.record import StepRecord
from distgpu.workflow.summary import summarize

TROUBLED = [
    Placed("3 workers, CPU"),
    RESUMING,
    SetBack("worker a was lost"),
    Placed("1 worker, CPU"),
    SetBack("worker [/b] was lost"),
    Placed("2 workers, CPU"),
]


def test_plain_lines_are_spaced_out(capsys):
    now = 0
    with progress_lines("clusters", clock=lambda: now) as show:
        show(Placed("1 worker, CPU"))
        for now in range(1, 26):
            show(Advanced("rounds", now, 100))
    assert capsys.readouterr().err.splitlines() == [
        "clusters: running on 1 worker, CPU",
        "clusters: rounds 10 of at most 100",
        "clusters: rounds 20 of at most 100",
    ]


def test_a_place_is_named_again_only_if_it_changes_or_after_a_setback(capsys):
    one, two = Placed("1 worker"), Placed("2 workers")
    with progress_lines("a", clock=lambda: 0) as show:
        for event in one, Advanced("rounds"), one, two, SetBack("it was full"), two:
            show(event)
    assert capsys.readouterr().err.splitlines() == [
        "a: running on 1 worker",
        "a: running on 2 workers",
        "a: going on from the last snapshot, because it was full",
        "a: running on 2 workers",
    ]


def test_the_bar_shows_text_as_it_is():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    with progress_bar(console, "[/bold]") as show:
        show(Advanced("rounds", 3, 10))
    assert "[/bold]: rounds 3 of at most 10" in screen.getvalue()
    assert "━" in screen.getvalue()


def test_resuming_and_setbacks_are_never_skipped(capsys):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    for display in (progress_lines("a", clock=lambda: 0), progress_bar(console, "a")):
        with display as show:
            for event in TROUBLED:
                show(event)
    for text in (capsys.readouterr().err, screen.getvalue()):
        assert "a: resuming from a checkpoint\n" in text
        assert "a: going on from the last snapshot, because worker [/b] was lost\n" in text


def test_the_summary_of_a_troubled_step():
    record = StepRecord("again", "predict", {}, "out/again", seconds=1)
    for event in TROUBLED:
        record.note(event)
    assert summarize([Outcome(None, record)]).splitlines()[2:5] == [
        "  resumed   from an earlier run's checkpoint",
        "  setbacks  2, the last because worker [/b] was lost",
        "  device    2 workers, CPU (at first 3 workers, CPU)",
    ]


@pytest.mark.parametrize("kind", [NoRoomError, TimeoutError, ConnectionError, GaveUpError])
def test_the_runtimes_errors_are_one_plain_line(kind, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "disable", lambda: None)
    monkeypatch.setattr(os, "environ", {})
    with warnings.catch_warnings(), pytest.raises(SystemExit, match="1"), plain_messages(False):
        raise kind("It failed.\nRun it again.")
    assert capsys.readouterr().err == "Error: It failed. Run it again.\n"


def test_a_message_cannot_command_the_terminal():
    assert one_line("é\x1b[2J\nb") == r"é\x1b[2J b"
