"""Rows of a pandas frame, taken from its columns by the rules for a stored table."""

from typing import Any

import numpy as np
import pyarrow as pa

from distgpu.formats.column_rows import RowFaultError, fill, list_length, with_length
from distgpu.formats.columns import Layout, choose
from distgpu.formats.source import Request, bad_row

_SAMPLE_ROWS = 256


def layouts_of(frame: Any, request: Request, place: str) -> list[Layout]:
    """The layouts of the rows and of any ids, in a DataFrame or a Series that is not empty."""
    batch = _batch(frame.head(_SAMPLE_ROWS), None, place)
    layout, ids = choose(batch.schema, request, place)
    if layout.row_shape is None:
        layout = with_length(layout, list_length(batch[layout.names[0]]), place)
    elif frame.ndim == 2 and layout.row_shape == () and request.column is None:
        layout = layout._replace(row_shape=(1,))
    return [layout, ids] if ids else [layout]


def rows_of(frame: Any, layout: Layout, place: str, first_row: int) -> np.ndarray:
    out = np.empty((len(frame), *(layout.row_shape or ())), layout.dtype)
    try:
        fill(out, _batch(frame, layout.names, place), layout)
    except RowFaultError as error:
        row, fault = error.args
        raise bad_row(first_row + row, place, fault) from None
    return out


def _batch(frame: Any, names: tuple[str, ...] | None, place: str) -> pa.RecordBatch:
    items = frame.items() if frame.ndim == 2 else [(frame.name or "values", frame)]
    arrays, found = [], []
    for name, column in items:
        if names is None or str(name) in names:
            try:
                array = pa.array(column, from_pandas=True)
            except pa.ArrowException as error:
                if names is None:  # It may be none of those that are needed.
                    continue
                raise ValueError(f"Column {name!r} of {place} has mixed values: {error}") from None
            arrays.append(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
            found.append(str(name))
    return pa.record_batch(arrays, found)
