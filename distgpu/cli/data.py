"""The subcommands that take stored rows or a saved result."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distgpu.cli.root import Debug, app

if TYPE_CHECKING:
    from distgpu.formats.location import Location
    from distgpu.formats.saved import SavedResult
    from distgpu.runtime.dataset import Dataset

Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="NAME",
        help="The column or array of the rows. For a column a dimension, repeat it or give a "
        "pattern such as 'x*'.",
    ),
]
IdColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column or array of ids.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="TYPE", help="Read the rows as float16, float32 or float64.")
]
MissingChunks = Annotated[
    str, typer.Option(metavar="error|fill", help="What to make of a chunk that was never written.")
]
SOURCE_HELP = "Files, folders, patterns or URLs."
_LONGEST_VALUE = 100


@app.command()
def convert(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=SOURCE_HELP)],
    target: Annotated[str, typer.Argument(metavar="TARGET.zarr", help="A new path or URL.")],
    column: Columns = None,
    id_column: IdColumn = None,
    dtype: Dtype = None,
    missing_chunks: MissingChunks = "error",
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Let this Dask cluster do the work.")
    ] = None,
    debug: Debug = False,
) -> None:
    """Copy rows and their ids to Zarr, in the layout that is fastest to read."""
    from distgpu.workflow.messages import plain_messages

    with plain_messages(debug, "Interrupted. Nothing was saved."):
        from distgpu.formats.location import Location
        from distgpu.formats.saved import check_target
        from distgpu.runtime.exporting import write_zarr

        location = Location.of(target)
        if not target.partition("::")[0].rstrip("/").endswith(".zarr"):
            raise ValueError(f"The last argument is the target, and must end in .zarr: {location}")
        check_target(target)
        _require_no_source(location, sources, target)
        rows = _open(sources, column, id_column, dtype, missing_chunks)
        write_zarr(rows, location, scheduler)
        typer.echo(_describe_rows(str(location), _open([target])))


@app.command()
def info(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help=f"{SOURCE_HELP} Or a saved result.")
    ],
    column: Columns = None,
    id_column: IdColumn = None,
    debug: Debug = False,
) -> None:
    """Describe stored rows or a saved result."""
    from distgpu.workflow.messages import plain_messages

    with plain_messages(debug):
        from distgpu.formats.location import Location
        from distgpu.formats.zarr_store import saved_result_at

        location = Location.of(paths[0])
        if not (paths[1:] or column or id_column) and (saved := saved_result_at(location)):
            typer.echo(_describe_result(saved))
        else:
            title = f"{location}{f' and {len(paths) - 1:,} more' if paths[1:] else ''}"
            typer.echo(_describe_rows(title, _open(paths, column, id_column)))


def _require_no_source(location: "Location", sources: list[str], target: str) -> None:
    """An earlier conversion may be replaced, and may also be the only copy of its rows."""
    from distgpu.formats.location import Location
    from distgpu.formats.patterns import would_change

    with location.hiding_credentials():
        if not location.exists():
            return
    if any(would_change(location, Location.of(source)) for source in sources):
        raise ValueError(f"{location} is one of the sources. Choose another target.")
    if _are_a_series([*sources, target]):
        raise ValueError(
            f"{location} exists and is named like the sources, as when a shell expands a pattern "
            "with no target after it. Add a target, or remove this one first."
        )


def _are_a_series(paths: list[str]) -> bool:
    return len({re.sub("[0-9]+", "", path) for path in paths}) == 1


def _open(
    paths: list[str],
    columns: list[str] | None = None,
    id_column: str | None = None,
    dtype: str | None = None,
    missing_chunks: Any = "error",
) -> "Dataset":
    from distgpu.formats.listing import by_numbers
    from distgpu.runtime.dataset import open

    column = columns[0] if columns and len(columns) == 1 else columns or None
    # A shell expands a pattern with part_10 before part_2.
    ordered = sorted(paths, key=by_numbers) if _are_a_series(paths) else paths
    return open(ordered, column, id_column, dtype=dtype, missing_chunks=missing_chunks)


def _describe_array(array: Any) -> str:
    kind = "strings" if array.dtype.hasobject else array.dtype
    return f"{' x '.join(f'{size:,}' for size in array.shape)} {kind}"


def _describe_rows(title: str, rows: "Dataset") -> str:
    from rich.filesize import decimal

    from distgpu.formats.source import listed, row_bytes
    from distgpu.workflow.messages import one_line, paragraph

    size, (id_name, ids) = row_bytes(rows.shape, rows.dtype), rows.identity()
    lines = [("rows", f"{_describe_array(rows)}, {decimal(len(rows) * size)}")]
    if rows.summary:
        formats, n_files, columns = rows.summary
        lines.append(
            ("format", f"{', '.join(formats)}{f', {n_files:,} files' if n_files > 1 else ''}")
        )
        lines += [("column", listed(columns))] if columns else []
    lines.append(("ids", "none" if rows.ids is None else f"{id_name}: {_describe_array(ids)}"))
    if len(rows):
        piece_rows, overhead, _ = rows.reading()
        beside = f", with {decimal(overhead)} beside them" if overhead else ""
        lines.append(("a read", f"up to {piece_rows:,} rows{beside}"))
    return paragraph(one_line(title), lines)


def _describe_result(saved: "SavedResult") -> str:
    from textwrap import shorten

    from distgpu.workflow.messages import one_line, paragraph

    lines = [("kind", saved.kind)]
    lines += [("array", f"{name}: {_describe_array(saved.source(name))}") for name in saved.names]
    for label, record in ("parameter", saved.parameters), ("value", saved.values):
        lines += [(label, shorten(f"{k}: {v}", _LONGEST_VALUE)) for k, v in record.items()]
    return paragraph(one_line(str(saved.location)), lines)
