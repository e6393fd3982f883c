"""The subcommands that take a workflow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from distgpu.cli.root import Debug, app

if TYPE_CHECKING:
    from distgpu.workflow.steps import Workflow

File = Annotated[Path, typer.Argument(metavar="FILE", help="A workflow, in YAML.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a value of the file, as in clusters.n_clusters=512. May be repeated.",
    ),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Use this Dask scheduler, not the file's cluster."),
]
Rerun = Annotated[
    bool, typer.Option("--rerun", help="Also run the finished steps for which nothing has changed.")
]


@app.command()
def run(
    file: File,
    settings: Settings = None,
    scheduler: Scheduler = None,
    rerun: Rerun = False,
    debug: Debug = False,
) -> None:
    """Check a workflow, run its steps, and save their results."""
    from distgpu.workflow.messages import one_line, plain_messages

    with plain_messages(debug, "Interrupted. Any finished steps are saved. Run again to resume."):
        with _importing():
            from distgpu.workflow.display import choose_display
            from distgpu.workflow.execute import execute
            from distgpu.workflow.steps import REPORT
            from distgpu.workflow.summary import summarize

        workflow = _read(file, settings, scheduler)
        typer.echo(summarize(execute(workflow, choose_display(), rerun)))
        typer.echo(f"\nThe report is {one_line(str(workflow.output / REPORT))}")


@app.command()
def plan(
    file: File, settings: Settings = None, scheduler: Scheduler = None, debug: Debug = False
) -> None:
    """Show each step's memory plan, and run nothing."""
    from distgpu.workflow.messages import plain_messages

    with plain_messages(debug):
        with _importing():
            from distgpu.runtime.progress import listening
            from distgpu.workflow.display import progress_lines
            from distgpu.workflow.preview import preview_workflow
            from distgpu.workflow.preview_text import describe_previews

        # As a run does, it waits for memory that other jobs hold.
        with progress_lines("plan") as show, listening(show):
            previews = preview_workflow(_read(file, settings, scheduler))
        typer.echo(describe_previews(previews))
        if refused := [one.name for one in previews if one.refusal and not one.is_unchanged]:
            raise ValueError(f"There is too little memory for {', '.join(refused)}.")


@app.command()
def schema() -> None:
    """Print a JSON Schema of workflow files, for an editor."""
    import json

    from distgpu.workflow.schema import workflow_schema

    typer.echo(json.dumps(workflow_schema(), indent=2))


@contextmanager
def _importing() -> Iterator[None]:
    """Modules leave no garbage, and searching them for some takes a third of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _read(file: Path, settings: list[str] | None, scheduler: str | None) -> "Workflow":
    from distgpu.workflow.overrides import parse_override
    from distgpu.workflow.reading import read_workflow

    return read_workflow(file, dict(map(parse_override, settings or [])), scheduler)
