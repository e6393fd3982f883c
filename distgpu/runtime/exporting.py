"""Have the workers write a Dataset's ids beside results as Parquet, or its rows as Zarr."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from distgpu.backend.precision import STORED_TYPES
from distgpu.formats.location import Location
from distgpu.formats.source import row_bytes
from distgpu.runtime.computing import computed
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.per_row import in_chunks, per_row
from distgpu.runtime.saving import Saving

if TYPE_CHECKING:
    from distgpu.formats.parquet_folder import PartWriter

PART_BYTES = 128 << 20


def write_parquet(
    rows: Dataset,
    folder: str | os.PathLike[str],
    given: Mapping[str, Any],
    storage_options: dict[str, Any] | None,
) -> None:
    import dask.array as da

    from distgpu.formats.parquet_folder import write_folder

    id_name, ids = rows.identity()
    if id_name in given:
        raise ValueError(f"The ids are written as {id_name!r}. Give that column another name.")
    columns = {id_name: ids} | {n: _column(n, array, len(rows)) for n, array in given.items()}
    target = Location.of(folder, storage_options)
    _require_apart(target, [own for own in (rows, *columns.values()) if isinstance(own, Dataset)])
    sizes = {name: row_bytes(array.shape, array.dtype) for name, array in columns.items()}
    stored = [name for name, array in columns.items() if isinstance(array, Dataset)]
    runs = columns[max(stored, key=sizes.__getitem__)].runs(PART_BYTES, sum(sizes.values()))
    arrays = [in_chunks(array, runs) for array in columns.values()]
    with write_folder(target, len(runs)) as writer:
        written = da.blockwise(
            partial(_write_part, writer, list(columns)),
            "i",
            *(da.arange(len(runs), chunks=1), "i"),
            *(
                part
                for n, array in enumerate(arrays)
                for part in (array, ("i", f"j{n}")[: array.ndim])
            ),
            adjust_chunks={"i": 1},
            align_arrays=False,
            concatenate=False,
            meta=np.empty(0, np.int64),
        )
        computed(written, "a column")


def _require_apart(target: Location, inputs: list[Dataset]) -> None:
    """It would replace their files, or be taken for more of them."""
    from distgpu.formats.parquet_folder import would_disturb

    for folder in (folder for rows in inputs for folder in rows.folders()):
        if would_disturb(Location(str(target)), folder):
            raise ValueError(
                f"Writing {target} would change {folder}, from which these rows are read. "
                "Choose a folder outside it."
            )


def _column(name: str, given: Any, n_rows: int) -> Any:
    array = per_row(given, name)
    if array.ndim not in (1, 2) or array.shape[0] != n_rows or 0 in array.shape[1:]:
        raise ValueError(
            f"{name} has shape {array.shape}, and needs a value or a list of values for each of "
            f"the Dataset's {n_rows:,} rows."
        )
    if array.dtype.kind not in "biufOTU" and array.dtype not in STORED_TYPES:
        raise ValueError(f"{name} must hold numbers or strings, not {array.dtype}.")
    return array


def _write_part(writer: "PartWriter", names: list[str], index: np.ndarray, *chunks: Any) -> Any:
    """The chunk of a 2-D array comes in a list."""
    arrays = (chunk[0] if isinstance(chunk, list) else chunk for chunk in chunks)
    writer.write(int(index[0]), dict(zip(names, arrays, strict=True)))
    return index


def write_zarr(rows: Dataset, target: Location, scheduler: str | None = None) -> None:
    """As one array, or with ids as a group of two. `open` finds both again."""
    from distgpu.formats.manifest import ROOT
    from distgpu.formats.zarr_store import CONVERTED, IDS, VECTORS
    from distgpu.runtime.local_cluster import ClusterChoice

    if not rows.shape[0] or rows.dtype.hasobject:
        raise ValueError(f"{rows!r} has no rows of numbers to convert.")
    arrays = {ROOT: rows} if rows.ids is None else {VECTORS: rows, IDS: rows.ids}
    values = {} if rows.ids is None else {"id_name": rows.identity()[0]}
    with ClusterChoice(scheduler).connect() if scheduler else nullcontext():
        lazy = {name: array.to_dask() for name, array in arrays.items()}
        Saving(target, None, CONVERTED, {}).write(values, lazy)
