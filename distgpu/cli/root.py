"""The command itself, and the options that its subcommands share."""

from typing import Annotated

import typer

from distgpu import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can print local variables, which can hold credentials
)

Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks and Dask's own log.")]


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
