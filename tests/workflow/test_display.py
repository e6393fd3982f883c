import io

from rich.console import Console

from distgpu.runtime.progress import Advanced, Placed
from distgpu.workflow.display import progress_bar, progress_lines
from distgpu.workflow.messages import one_line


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


def test_the_bar_shows_text_as_it_is():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    with progress_bar(console, "[/bold]") as show:
        show(Advanced("rounds", 3, 10))
    assert "[/bold]: rounds 3 of at most 10" in screen.getvalue()
    assert "━" in screen.getvalue()


def test_a_message_cannot_command_the_terminal():
    assert one_line("é\x1b[2J\nb") == r"é\x1b[2J b"
