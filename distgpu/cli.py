"""The `distgpu` command. Each subcommand imports what it needs, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated

import typer

from distgpu import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can print local variables, which can hold credentials
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"distgpu {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Exact, repeatable vector clustering on one GPU or a Dask cluster of them."""


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow, in YAML.")],
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a value of the file, as in clusters.n_clusters=512. May be repeated.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Use this Dask scheduler, not the file's cluster."),
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks and Dask's own log.")
    ] = False,
) -> None:
    """Check a workflow, run its steps, and save their results."""
    from distgpu.workflow.messages import plain_messages

    with plain_messages(debug):
        from distgpu.workflow.display import choose_display
        from distgpu.workflow.execute import execute
        from distgpu.workflow.overrides import parse_override
        from distgpu.workflow.plan import read_workflow
        from distgpu.workflow.summary import summarize

        workflow = read_workflow(file, dict(map(parse_override, settings or [])), scheduler)
        typer.echo(summarize(execute(workflow, choose_display())))
