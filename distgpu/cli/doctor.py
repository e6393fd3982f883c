"""The subcommand that checks an installation."""

from collections import Counter
from typing import Annotated

import typer

from distgpu.cli.root import Debug, app

Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Check this Dask scheduler's workers, not this machine."),
]
Workers = Annotated[
    int | None,
    typer.Option(metavar="COUNT", min=1, help="First wait for this many workers to join."),
]


@app.command()
def doctor(scheduler: Scheduler = None, workers: Workers = None, debug: Debug = False) -> None:
    """Check this machine or a cluster, and name the cure for each fault.

    The exit code is 0 if there is no fault, and 1 if there is one.
    """
    if workers and scheduler is None:
        raise typer.BadParameter("it needs --scheduler.", param_hint="--workers")
    from distgpu.workflow.messages import FAILED, one_line, plain_messages

    with plain_messages(debug):
        from distgpu.backend.findings import Verdict
        from distgpu.runtime.checkup import check_cluster, check_machine

        counts: Counter[Verdict] = Counter()
        sections = check_machine() if scheduler is None else check_cluster(scheduler, workers)
        for title, findings in sections:
            typer.echo(one_line(title))
            for subject, text, verdict, cure in findings:
                counts[verdict] += 1
                typer.echo(f"  {verdict.value:<8} {subject:<10} {one_line(text)}")
                if cure:
                    typer.echo(f"  {'':<8} {'cure':<10} {one_line(cure)}")
        typer.echo(f"{counts[Verdict.FAULT]} fault(s), {counts[Verdict.WARNING]} warning(s).")
    if counts[Verdict.FAULT]:
        raise typer.Exit(FAILED)
