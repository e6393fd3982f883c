"""Check the ids that rows are given, and those that a search allows."""

from collections.abc import Set
from types import ModuleType
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import Input, as_input

LARGEST_ID = np.iinfo(np.int64).max
_CURE = "Number them, and keep a table from those numbers to your own ids."


def ids_for(given: Any, rows: Input, reads: bool = True) -> Input | None:
    """The given ids, or else a Dataset's integers. If it `reads`, it checks their range."""
    if given is None and isinstance(rows.data, Dataset):
        given = rows.data.ids
        if given is not None and given.dtype.hasobject:  # `Dataset.ids_of` finds strings by row
            return None
    if given is None:
        return None
    ids = _integers(given, "ids")
    if ids.shape[0] != rows.shape[0]:
        raise ValueError(
            f"ids has {ids.shape[0]:,} values, but {rows.name} has {rows.shape[0]:,} rows. "
            "Give one id for each row."
        )
    if reads:
        _require_in_range(ids)
    return ids


def _require_in_range(ids: Input) -> None:
    values = ids.data.to_dask() if isinstance(ids.data, Dataset) else ids.data
    is_bad = (values > LARGEST_ID) if values.dtype.kind == "u" else (values < 0)
    found = Input("ids", is_bad.argmax(keepdims=True), ids.home)
    row = int(found.in_memory()[0])
    if not 0 <= (value := int(ids.part(range(row, row + 1)).in_memory()[0])) <= LARGEST_ID:
        raise ValueError(
            f"ids has {value} in row {row:,}, and an id must be from 0 to 2**63 - 1, since -1 "
            f"ends a short list. {_CURE}"
        )


def allowed_ids(allow: Any) -> np.ndarray | None:
    """Distinct int64 ids, rising."""
    if allow is None:
        return None
    if isinstance(allow, Set | range):
        allow = list(allow)
    if getattr(allow, "shape", None) == (0,) or (isinstance(allow, list | tuple) and not allow):
        return np.empty(0, np.int64)
    ids = to_host(_integers(allow, "allow").in_memory()).astype(np.int64, copy=False)
    return ids if (ids[1:] > ids[:-1]).all() else np.unique(ids)


def is_among(xp: ModuleType, ids: Array, allowed: Array) -> Array:
    """As `isin`, without sorting `allowed` again."""
    if not len(allowed):
        return xp.zeros(ids.shape, bool)
    return allowed[xp.searchsorted(allowed[:-1], ids)] == ids


def _integers(given: Any, name: str) -> Input:
    if isinstance(given, list | tuple) or hasattr(given, "to_numpy"):
        given = np.asarray(given)
    kind = getattr(getattr(given, "dtype", None), "kind", "i")
    if kind in "iu":
        given = as_input(given, name, ndim=1)
        if given.data.dtype.kind in "iu":
            return given
        given = given.data
    cure = "For a mask, pass numpy.flatnonzero(mask)." if given.dtype.kind == "b" else _CURE
    raise ValueError(f"{name} must be integers of up to 64 bits, not {given.dtype}. {cure}")
