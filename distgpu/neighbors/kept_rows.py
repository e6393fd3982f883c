"""A model that refers to its fitted rows, which may be too large to copy."""

import os
from typing import Any

from distgpu.backend.arrays import pieces_of
from distgpu.backend.select import backend_holding
from distgpu.neighbors.given import FittedToGraph
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.fitted import storable_type
from distgpu.runtime.inputs import Home, as_input, widened
from distgpu.runtime.output import StorageOptions
from distgpu.runtime.residence import as_dask


class KeepsRows(FittedToGraph):
    rows_: Any
    """None if it has no dense ones."""
    _rows_digest: int | None = None

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write one Zarr group, whole or not at all, with a copy of the fitted rows."""
        self._require_unchanged_rows()
        super().save(path, storage_options=storage_options)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(rows := state.get("rows_"), Dataset):
            state["rows_"] = as_input(rows, "X").for_pickle()
        return state

    def _hash_rows(self) -> None:
        self._rows_digest = _digest(self.rows_)

    def _require_unchanged_rows(self) -> None:
        if self._rows_digest is not None and self._rows_digest != _digest(self.rows_):
            raise ValueError(
                f"The rows that this {type(self).__name__} was fitted to have been changed in "
                "place, and it needs them as they were. Restore them, or fit it to a copy."
            )

    def _learnt(self, *names: str) -> dict[str, Any]:
        arrays = super()._learnt(*names)
        if "rows" in arrays:
            rows = as_dask(self.rows_) if isinstance(self.rows_, Dataset) else self.rows_
            dtype = storable_type(rows.dtype)
            arrays["rows"] = rows if dtype == rows.dtype else rows.astype(dtype)
        return arrays


def _digest(data: Any) -> int | None:
    """A hash of rows in memory, or else None. Any that need converting go a piece at a time."""
    if data is None or (rows := as_input(data, "X")).home is Home.LAZY:
        return None
    backend, (count, width) = backend_holding(data), rows.shape
    pieces = [(0, count)] if rows.is_ready else pieces_of(0, count, width * rows.dtype.itemsize)
    return sum(
        backend.digest(backend.xp.ascontiguousarray(widened(data[start:stop])), start * width)
        for start, stop in pieces
    )
