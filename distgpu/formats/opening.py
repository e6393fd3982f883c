"""Open any stored rows: one file or store, or many end to end."""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import zarr

from distgpu.formats.file import File
from distgpu.formats.joined import joined
from distgpu.formats.listing import (
    SUFFIXES,
    Entry,
    entries_at,
    folders_of,
    is_named_as_file,
    is_zarr,
    place_of,
    suffix_of,
)
from distgpu.formats.location import Location
from distgpu.formats.source import TEXT, Opened, Request, Source, Summary
from distgpu.formats.zarr_source import adopt, open_array, rows_in
from distgpu.formats.zarr_store import open_lone, open_store

PARALLEL_OPENS = 32
MOST_TEXT_HERE = 64 << 20
_OPENERS = {
    "parquet": "parquet:open_parquet",
    "arrow": "arrow:open_arrow",
    "npy": "raw:open_npy",
    "bin": "raw:open_bin",
    "vecs": "raw:open_vecs",
    "hdf5": "hdf5:open_hdf5",
    "csv": "csv_rows:open_csv",
}
"""By name, so that a format's library is imported only when it is needed."""

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def request_for(column: Any, id_column: Any, dtype: Any, missing_chunks: str) -> Request:
    if not (column is None or isinstance(column, str)):
        names = tuple(column) if np.iterable(column) else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"column must be a name or a list of names, not {column!r}.")
        column = names
    if not (id_column is None or isinstance(id_column, str)):
        raise ValueError(f"id_column must be a name, not {id_column!r}.")
    if dtype is not None:
        floats = (np.float16, np.float32, np.float64)
        if not (found := [t for t in floats if dtype in (t, t.__name__, np.dtype(t).str[1:])]):
            raise ValueError(f"dtype must be float16, float32 or float64, not {dtype!r}.")
        dtype = np.dtype(found[0])
    if missing_chunks not in ("error", "fill"):
        raise ValueError(f'missing_chunks must be "error" or "fill", not {missing_chunks!r}.')
    return Request(column, id_column, dtype, missing_chunks == "fill")


def open_rows(
    given: Any, request: Request, options: dict[str, Any] | None, on_workers: Mapper | None
) -> tuple[Opened, Summary, str | list[str] | None]:
    """The rows, a summary, and the paths that open them again, without credentials.

    Text must be read to count its rows, which for large files is left to any workers.
    """
    if isinstance(given, zarr.Array):
        rows = rows_in(*adopt(given), request.fill_missing)
        return *_end_to_end([open_lone(rows, request)], request, ""), rows.path
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) and path != "" for path in paths):
        raise ValueError(
            f"Give a path, a URL, a list of them or a Zarr array, not this {type(given).__name__}."
        )
    places = [place_of(path, options) for path in paths]
    name = str(places[0]) + (" and others" if places[1:] else "")
    if len(places) == 1 and (opened := _in_plain_folder(places[0], request)):
        return *_end_to_end([opened], request, name), name
    entries = [entry for found in _each(entries_at, places) for entry in found]
    texts = (own.size or 0 for own in entries if suffix_of(own.location) in SUFFIXES["csv"])
    each = on_workers if on_workers and sum(texts) > MOST_TEXT_HERE else _each
    parts = [part for part in each(partial(_open_entry, request), entries) if part]
    if not parts:
        raise ValueError(f"{name} has no rows.")
    _warn_of_null_ids(parts)
    whole, summary = _end_to_end(parts, request, name)
    whole = whole._replace(folders=folders_of(places, entries))
    return whole, summary, list(map(str, places)) if places[1:] else name


def _warn_of_null_ids(parts: list[Opened]) -> None:
    """It is no error yet, since a selection may leave those rows out."""
    if faulty := [part for part in parts if part.null_ids]:
        count = sum(part.null_ids for part in faulty)
        warnings.warn(
            f"{count:,} id(s) are null, the first in {faulty[0].ids!r}. Mend those rows or leave "
            "them out, or their results cannot be written.",
            stacklevel=4,
        )


def _each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`function` of each item, on threads. The earliest error is raised, and stops the rest."""
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(PARALLEL_OPENS, "distgpu-open") as pool:
        return list(pool.map(function, items))


def _open_entry(request: Request, entry: Entry) -> Opened | None:
    with entry.location.hiding_credentials():
        if (kind := entry.format()) == "zarr":
            return open_store(entry.location, request)
        opener = resolve_name(f"distgpu.formats.{_OPENERS[kind]}")
        opened = opener(File.as_it_is(entry.location), request)
    label = suffix_of(entry.location)[1:] if kind in ("bin", "vecs") else kind
    return opened and opened._replace(format=label)


def _in_plain_folder(folder: Location, request: Request) -> Opened | None:
    """Zarr arrays that are named like a group's, in a folder with no metadata of its own."""
    column, id_column = request.column, request.id_column
    if not isinstance(column, str) or is_named_as_file(folder):
        return None
    with folder.hiding_credentials():
        if not is_zarr(folder / column) or is_zarr(folder):
            return None
    rows, ids = (
        rows_in(open_array(folder / name), folder / name, request.fill_missing) if name else None
        for name in (column, id_column)
    )
    assert rows is not None
    if ids and ids.shape != rows.shape[:1]:
        raise ValueError(f"{ids!r} needs one id for each row of {rows!r}.")
    return Opened(rows, (column,), ids, id_column)


def _end_to_end(parts: list[Opened], request: Request, name: str) -> tuple[Opened, Summary]:
    parts = [part for part in parts if part.rows.shape[0]] or parts[:1]
    first = parts[0]
    named = next((part for part in parts if part.columns), first)
    for part in parts:
        if part.rows.shape[1:] != first.rows.shape[1:]:
            raise _unlike(first, part, "widths. All must be as wide.")
        if part.rows.dtype != first.rows.dtype and request.dtype is None:
            raise _unlike(first, part, 'types. Choose one for all, as with dtype="float32".')
        if part.columns not in ((), named.columns):
            raise _unlike(named, part, "columns, or another order. Name them with `column`.")
        if (part.ids is None) != (first.ids is None):
            raise _unlike(first, part, "ids: one has none.")
    is_cast = request.dtype is not None and first.rows.dtype != TEXT
    dtype = np.dtype(request.dtype) if is_cast else first.rows.dtype
    ids = [part.ids for part in parts if part.ids]
    whole = first._replace(
        rows=joined([part.rows for part in parts], dtype, name),
        ids=joined(ids, _id_type(ids), name) if ids else None,
    )
    return whole, Summary(tuple(sorted({part.format for part in parts})), len(parts), named.columns)


def _unlike(first: Opened, other: Opened, how: str) -> ValueError:
    return ValueError(f"{first.rows!r} and {other.rows!r} have different {how}")


def _id_type(parts: list[Source]) -> np.dtype:
    """A type that holds every id exactly."""
    types = {part.dtype for part in parts}
    common = np.result_type(*types)
    return common if len(types) == 1 or common.kind in "iu" else TEXT
