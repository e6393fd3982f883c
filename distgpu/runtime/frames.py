"""A Dask dataframe or series as a Dask array. Only its partitions' lengths reach the client."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from distgpu.formats.frames import layouts_of, rows_of
from distgpu.formats.source import Request, listed
from distgpu.runtime.computing import from_calls, mapped
from distgpu.runtime.dask_rows import DaskRows, lone_source
from distgpu.runtime.dataset import Dataset, Keys


def as_array(frame: Any, name: str) -> Any:
    return _as_arrays(frame, Request(), name)[0]


def open_frame(frame: Any, request: Request) -> Dataset:
    """A dataframe as a Dataset. Any task may read it, so no partition may depend on another."""
    name = "the dataframe"
    rows, *ids = (lone_source(array, name) for array in _as_arrays(frame, request, name))
    if rows is None:
        raise ValueError(
            "This dataframe is persisted or shuffled, so its ids cannot travel with its rows. "
            "Pass it as X itself, or write it to Parquet and open that."
        )
    keys = Keys(ids[0], request.id_column or "id", are_ids=True) if ids and ids[0] else None
    return DaskRows(rows, None, keys)


def _as_arrays(frame: Any, request: Request, name: str) -> list[Any]:
    """The rows, and any ids."""
    parts = frame.to_delayed()
    keys, held = [part.key for part in parts], parts[:1]  # All the parts share one graph.
    lengths, layouts = zip(*mapped(partial(_survey, request, name), keys, held), strict=True)
    if not any(lengths):
        raise ValueError(f"{name} has no rows.")
    firsts, arrays = [0, *accumulate(lengths)][:-1], []
    for found in zip(*filter(None, layouts), strict=True):
        layout = found[0]._replace(dtype=np.result_type(*{own.dtype for own in found}))
        if other := next((own for own in found if own.names != layout.names), None):
            raise ValueError(
                f"Partitions of {name} have different columns of numbers: {listed(layout.names)}, "
                f"and {listed(other.names)}. Select those of the rows first."
            )
        calls = [
            (partial(rows_of, layout=layout, place=name, first_row=first), key)
            for first, key in zip(firsts, keys, strict=True)
        ]
        arrays.append(from_calls(calls, (lengths, *zip(layout.row_shape)), layout.dtype, held))
    return arrays


def _survey(request: Request, name: str, part: Any) -> tuple[int, list[Any] | None]:
    return len(part), layouts_of(part, request, name) if len(part) else None
