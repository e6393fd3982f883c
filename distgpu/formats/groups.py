"""Choose the arrays of a Zarr or HDF5 group that hold its rows and its ids."""

from collections.abc import Callable, Iterator
from typing import Any

from distgpu.formats.source import Opened, Request, Source, listed

_BY_CELL = ("X", "layers", "obsm", "obs")
"""The parts of an AnnData that have a row for each observation."""
_PACKING = {"scale_factor": 1, "add_offset": 0}


def open_group(
    root: Any, request: Request, place: object, source_of: Callable[[str, Any], Source]
) -> Opened:
    """`root` is a group of h5py or of zarr-python, which are alike in what is asked of them."""
    if isinstance(request.column, tuple):
        raise ValueError(f"{place} holds arrays, so `column` must be the name of one.")
    is_anndata = "obs" in root and "_index" in root["obs"].attrs
    column = (request.column or _plausible(root, place, is_anndata)).strip("/")
    rows = source_of(*_array(root, column, place))
    id_column = request.id_column
    if is_anndata and id_column is None and column.partition("/")[0] in _BY_CELL:
        id_column = f"obs/{root['obs'].attrs['_index']}"
    elif is_anndata and id_column is not None and id_column not in root:
        id_column = f"obs/{id_column}"
    if id_column is None:
        return Opened(rows, (column,))
    ids = source_of(*_array(root, id_column, place))
    if ids.shape != rows.shape[:1]:
        raise ValueError(
            f"{id_column} has shape {ids.shape}, and needs one id for each of the "
            f"{rows.shape[0]:,} rows of {column} in {place}."
        )
    name = id_column.rpartition("/")[2]
    return Opened(rows, (column,), ids, "obs_names" if name == "_index" else name)


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def _is_sparse(node: Any) -> bool:
    return not _is_array(node) and node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")


def _arrays(group: Any, prefix: str = "", depth: int = 8) -> Iterator[tuple[str, Any]]:
    """Sparse matrices count. The depth ends a loop of links."""
    for name in sorted(name for name in group if not name.startswith(".")):
        if (node := group.get(name)) is None:  # a broken link
            continue
        if _is_array(node) or _is_sparse(node):
            yield prefix + name, node
        elif depth:
            yield from _arrays(node, f"{prefix}{name}/", depth - 1)


def _plausible(root: Any, place: object, is_anndata: bool) -> str:
    arrays = dict(_arrays(root))
    names = [
        name
        for name, node in arrays.items()
        if _is_sparse(node)
        or (len(getattr(node, "shape", None) or ()) == 2 and node.dtype.kind in "biuf")
        if not is_anndata or name.partition("/")[0] in _BY_CELL
    ]
    # Of a result's arrays, one with two dimensions is no more likely to be meant than another.
    if "distgpu" in root.attrs or not names:
        names = list(arrays)
    if len(names) == 1:
        return names[0]
    raise ValueError(
        f"{place} is a group. Choose its array of rows with `column`, from: {listed(names)}."
    )


def _array(root: Any, name: str, place: object) -> tuple[str, Any]:
    if (node := root.get(name)) is None:
        names = [name for name, _ in _arrays(root)]
        raise ValueError(f"{place} has no array {name!r}. It has: {listed(names)}.")
    if _is_sparse(node):
        raise ValueError(
            f"{name} in {place} is sparse, and stored rows must be dense. Choose another array, "
            "such as obsm/X_pca, or load it and pass the SciPy matrix."
        )
    if not _is_array(node) and str(node.attrs.get("encoding-type")).startswith("nullable-"):
        if (mask := node["mask"][...]).any():
            raise ValueError(f"Row {mask.argmax():,} of {name} in {place} is null. Mend that row.")
        return _array(root, f"{name}/values", place)
    if not _is_array(node):
        names = [name for name, _ in _arrays(node, f"{name}/")]
        raise ValueError(f"{name} in {place} is a group, and no array. It has: {listed(names)}.")
    if len(node.shape or ()) not in (1, 2):
        raise ValueError(
            f"{name} in {place} has shape {node.shape}. Store it as (rows, width) or as (rows,)."
        )
    if any(node.attrs.get(key, neutral) != neutral for key, neutral in _PACKING.items()):
        raise ValueError(
            f"{name} in {place} is packed with a scale_factor or an add_offset. Write it without, "
            "or pass xarray's Dask array, which is unpacked."
        )
    return name, node
