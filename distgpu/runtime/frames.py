"""A Dask dataframe or series as a Dask array. Only its partitions' lengths reach the client."""

import uuid
from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from distgpu.formats.frames import layouts_of, rows_of
from distgpu.formats.source import Request, listed
from distgpu.runtime.dask_rows import DaskRows, lone_source
from distgpu.runtime.dataset import Dataset, Keys
from distgpu.runtime.per_row import computed


def as_array(frame: Any, name: str) -> Any:
    return _as_arrays(frame, Request(), name)[0]


def open_frame(frame: Any, request: Request) -> Dataset:
    """A Dataset is read by any task on its own, so each partition must be computed on its own."""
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
    calls, ones = [partial(_survey, request, name)] * len(parts), ((1,) * len(parts),)
    surveys = computed(_from_parts(parts, calls, ones, np.dtype(object)), name)
    lengths, layouts = zip(*surveys, strict=True)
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
        calls = [partial(rows_of, layout=layout, place=name, first_row=first) for first in firsts]
        arrays.append(_from_parts(parts, calls, (lengths, *zip(layout.row_shape)), layout.dtype))
    return arrays


def _survey(request: Request, name: str, part: Any) -> np.ndarray:
    survey = np.empty(1, object)
    survey[0] = len(part), layouts_of(part, request, name) if len(part) else None
    return survey


def _from_parts(parts: list[Any], calls: list[Any], chunks: tuple[Any, ...], dtype: Any) -> Any:
    name, rest = f"frame-{uuid.uuid4().hex}", (0,) * (len(chunks) - 1)
    pairs = enumerate(zip(calls, parts, strict=True))
    tasks: dict[Any, Any] = {(name, i, *rest): (call, part.key) for i, (call, part) in pairs}
    # All the parts share one graph.
    graph = HighLevelGraph.from_collections(name, tasks, parts[:1])
    return da.Array(graph, name, chunks, meta=np.empty((0, *rest), dtype))
