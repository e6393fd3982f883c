"""Open a Zarr array as a source of rows."""

import os
from typing import Any, Literal

import zarr
from zarr.storage import FsspecStore, LocalStore, StorePath

from distgpu.formats.location import Location
from distgpu.formats.ownership import is_staged
from distgpu.formats.source import Source
from distgpu.formats.zarr_local import LocalZarrRows, common_layout
from distgpu.formats.zarr_rows import ZarrRows

NUMERIC_KINDS = "biuf"


def open_zarr(
    source: str | os.PathLike[str] | zarr.Array,
    member: str | None = None,
    *,
    storage_options: dict[str, Any] | None = None,
    missing_chunks: Literal["error", "fill"] = "error",
) -> Source:
    """Open a 1-D or 2-D numeric array, given as a path, an fsspec URL or a `zarr.Array`.

    With `member`, the path is that of a group which has the array.
    Only metadata is read here. A chunk that later turns out to be missing is an error, or reads
    as the array's fill value with `missing_chunks="fill"`.
    """
    if missing_chunks not in ("error", "fill"):
        raise ValueError(f'missing_chunks must be "error" or "fill", not {missing_chunks!r}.')
    if isinstance(source, zarr.Array):
        if member is not None:
            raise ValueError(f"A Zarr array has no array {member!r} in it. Give its group's path.")
        array, location = _adopt(source)
    else:
        location = Location.of(source, storage_options)
        location = location if member is None else location / member
        array = open_array(location)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{location} has shape {array.shape}. Store it as (rows, width) or as (rows,)."
        )
    return rows_of(array, location, fill_missing=missing_chunks == "fill")


def open_array(location: Location) -> zarr.Array:
    """Open an array of any shape for reading, or say what is there instead."""
    with location.hiding_credentials():
        store = location.store(read_only=True)
        try:
            node = zarr.open(store, mode="r")
        except (FileNotFoundError, NotADirectoryError):
            if not location.exists():
                raise FileNotFoundError(f"{location} does not exist. Check the path.") from None
            raise ValueError(
                f"{location} is not a Zarr array. Give the folder that holds zarr.json or .zarray."
            ) from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"The Zarr metadata of {location} is damaged or unsupported: "
                f"{location.redact(str(error))}. Write the array again with zarr-python."
            ) from None
        if isinstance(node, zarr.Array):
            return node
        members = node.members(max_depth=None)
        arrays = (name for name, member in members if isinstance(member, zarr.Array))
        names = sorted(name for name in arrays if not is_staged(name))
    raise ValueError(
        f"{location} is a Zarr group. Add the name of one of its arrays to the path: "
        f"{', '.join(names) or 'it has none'}."
    )


def rows_of(array: zarr.Array, location: Location, *, fill_missing: bool) -> Source:
    """The fastest source that can read an array."""
    if array.dtype.kind not in NUMERIC_KINDS:
        raise ValueError(f"{location} holds {array.dtype} values. Store floats or integers.")
    codecs = (*array.filters, *array.compressors)
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
        raise ValueError(f"{location} holds pickles, which can run code. Store plain numbers.")
    if location.is_local and (layout := common_layout(array)):
        return LocalZarrRows(array, location, layout, fill_missing=fill_missing)
    return ZarrRows(array, location, fill_missing=fill_missing)


def _adopt(array: zarr.Array) -> tuple[zarr.Array, Location]:
    """A copy of the caller's handle that works from any working folder, and where it points."""
    store, store_path = array.store, array.store_path
    if isinstance(store, LocalStore):
        location = Location.of(store.root.absolute() / array.path)
        store_path = StorePath(location.store(read_only=True))
    elif isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        url = fs.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/"))
        location = Location.of(url, fs.storage_options)
    else:
        location = Location(f"{type(store).__name__}://{array.path}")
    return zarr.Array(zarr.AsyncArray(array.metadata, store_path)), location
