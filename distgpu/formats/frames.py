"""Rows of a pandas frame, taken from its columns by the rules for a stored table."""

from typing import Any

import numpy as np
import pyarrow as pa

from distgpu.formats.column_rows import RowFaultError, fill, list_length, with_length
from distgpu.formats.columns import Layout, choose
from distgpu.formats.source import Request

_SAMPLE_ROWS = 256


def layout_of(frame: Any, place: str) -> Layout:
    """Of a DataFrame or a Series that has some rows."""
    batch = _batch(frame.head(_SAMPLE_ROWS), None, place)
    layout, _ = choose(batch.schema, Request(), place)
    if layout.row_shape is None:
        return with_length(layout, list_length(batch[layout.names[0]]), place)
    is_narrow = frame.ndim == 2 and layout.row_shape == ()
    return layout._replace(row_shape=(1,)) if is_narrow else layout


def rows_of(frame: Any, layout: Layout, place: str, first_row: int) -> np.ndarray:
    out = np.empty((len(frame), *(layout.row_shape or ())), layout.dtype)
    try:
        fill(out, _batch(frame, layout.names, place), layout)
    except RowFaultError as error:
        row, fault = error.args
        raise ValueError(
            f"Row {first_row + row:,} of {place} has {fault}. Mend that row or leave it out."
        ) from None
    return out


def _batch(frame: Any, names: tuple[str, ...] | None, place: str) -> pa.RecordBatch:
    items = frame.items() if frame.ndim == 2 else [(frame.name or "values", frame)]
    arrays, found = [], []
    for name, column in items:
        if names is None or str(name) in names:
            try:
                array = pa.array(column, from_pandas=True)
            except pa.ArrowException as error:
                raise ValueError(f"Column {name!r} of {place} has mixed values: {error}") from None
            arrays.append(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
            found.append(str(name))
    return pa.record_batch(arrays, found)
