"""The rows and ids of a Zarr array or group, and the layout that `distgpu convert` writes."""

import zarr

from distgpu.formats.groups import open_group
from distgpu.formats.listing import is_zarr
from distgpu.formats.location import Location
from distgpu.formats.manifest import Manifest
from distgpu.formats.saved import SavedResult, read_result
from distgpu.formats.source import Opened, Request, Source
from distgpu.formats.zarr_source import open_node, rows_in, rows_of

CONVERTED, VECTORS, IDS = "rows", "vectors", "ids"
"""The kind of a converted result, and its arrays if it has ids."""


def open_store(location: Location, request: Request) -> Opened:
    def source_of(name: str, array: zarr.Array) -> Source:
        return rows_of(array, location / name, fill_missing=request.fill_missing, may_be_text=True)

    if isinstance(node := open_node(location), zarr.Array):
        return open_lone(rows_in(node, location, request.fill_missing), request)
    record = node.attrs.get("distgpu")
    if isinstance(record, dict) and record.get("kind") == CONVERTED and request.column is None:
        saved = read_result(location)
        if IDS in saved.names and request.id_column in (None, IDS, saved.values["id_name"]):
            return Opened(saved.source(VECTORS), (), saved.source(IDS), saved.values["id_name"])
    with location.hiding_credentials():
        return open_group(node, request, location, source_of)


def saved_result_at(location: Location) -> SavedResult | None:
    """The result that a model or a step saved there, if any. Converted rows do not count."""
    with location.hiding_credentials():
        manifest = Manifest.read(location) if is_zarr(location) else None
    if manifest is None or manifest.kind == CONVERTED:
        return None
    return read_result(location)


def open_lone(rows: Source, request: Request) -> Opened:
    if (name := request.column or request.id_column) is not None:
        raise ValueError(f"{rows!r} has no array {name!r} in it. Give its group's path.")
    return Opened(rows)
