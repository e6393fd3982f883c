"""A Dask dataframe or series as a Dask array. Only its partitions' lengths reach the client."""

import uuid
from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from distgpu.formats.frames import layout_of, rows_of
from distgpu.runtime.per_row import computed


def as_array(frame: Any, name: str) -> Any:
    parts = frame.to_delayed()
    ones = ((1,) * len(parts),)
    surveys = _from_parts(parts, [partial(_survey, name)] * len(parts), ones, np.dtype(object))
    lengths, layouts = zip(*computed(surveys, name), strict=True)
    if not (found := [layout for layout in layouts if layout]):
        return np.empty((0, 1))
    layout = found[0]._replace(dtype=np.result_type(*{own.dtype for own in found}))
    if other := next((own for own in found if own.names != layout.names), None):
        raise ValueError(
            f"Partitions of {name} have different columns of numbers: {layout.names} and "
            f"{other.names}. Select those of the rows first."
        )
    firsts = [0, *accumulate(lengths)][:-1]
    calls = [partial(rows_of, layout=layout, place=name, first_row=first) for first in firsts]
    return _from_parts(parts, calls, (lengths, *zip(layout.row_shape)), layout.dtype)


def _survey(name: str, part: Any) -> np.ndarray:
    survey = np.empty(1, object)
    survey[0] = len(part), layout_of(part, name) if len(part) else None
    return survey


def _from_parts(parts: list[Any], calls: list[Any], chunks: tuple[Any, ...], dtype: Any) -> Any:
    name, rest = f"frame-{uuid.uuid4().hex}", (0,) * (len(chunks) - 1)
    pairs = enumerate(zip(calls, parts, strict=True))
    tasks: dict[Any, Any] = {(name, i, *rest): (call, part.key) for i, (call, part) in pairs}
    # All the parts share one graph.
    graph = HighLevelGraph.from_collections(name, tasks, parts[:1])
    return da.Array(graph, name, chunks, meta=np.empty((0, *rest), dtype))
