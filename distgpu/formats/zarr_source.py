"""Open a Zarr array as a source of rows."""

import zarr
from zarr.storage import FsspecStore, LocalStore, StorePath

from distgpu.formats.location import Location
from distgpu.formats.ownership import is_staged
from distgpu.formats.source import Source
from distgpu.formats.zarr_local import LocalZarrRows, common_layout
from distgpu.formats.zarr_rows import TEXT_KINDS, ZarrRows, ZarrText

NUMERIC_KINDS = "biuf"


def rows_in(array: zarr.Array, location: Location, fill_missing: bool) -> Source:
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{location} has shape {array.shape}. Store it as (rows, width) or as (rows,)."
        )
    return rows_of(array, location, fill_missing=fill_missing)


def open_node(location: Location) -> zarr.Array | zarr.Group:
    """Open an array or a group for reading, or say what is there instead."""
    with location.hiding_credentials():
        store = location.store(read_only=True)
        try:
            return zarr.open(store, mode="r")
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


def open_array(location: Location) -> zarr.Array:
    """Open an array of any shape for reading, or say what is there instead."""
    if isinstance(node := open_node(location), zarr.Array):
        return node
    with location.hiding_credentials():
        members = node.members(max_depth=None)
        arrays = (name for name, member in members if isinstance(member, zarr.Array))
        names = sorted(name for name in arrays if not is_staged(name))
    raise ValueError(
        f"{location} is a Zarr group. Add the name of one of its arrays to the path: "
        f"{', '.join(names) or 'it has none'}."
    )


def rows_of(
    array: zarr.Array, location: Location, *, fill_missing: bool, may_be_text: bool = False
) -> Source:
    """The fastest source that can read an array."""
    is_text = may_be_text and array.ndim == 1 and array.dtype.kind in TEXT_KINDS
    if array.dtype.kind not in NUMERIC_KINDS and not is_text:
        raise ValueError(f"{location} holds {array.dtype} values. Store floats or integers.")
    codecs = (*array.filters, *array.compressors)
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
        raise ValueError(f"{location} holds pickles, which can run code. Store plain numbers.")
    if is_text:
        return ZarrText(array, location, fill_missing=fill_missing)
    if location.is_local and (layout := common_layout(array)):
        return LocalZarrRows(array, location, layout, fill_missing=fill_missing)
    return ZarrRows(array, location, fill_missing=fill_missing)


def adopt(array: zarr.Array) -> tuple[zarr.Array, Location]:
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
