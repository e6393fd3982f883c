"""Ordinary Dask tasks whose small results the client needs."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask.config
import numpy as np

from distgpu.runtime.inputs import current_client


@contextmanager
def local_threads() -> Iterator[dict[str, Any]]:
    """Options that have Dask compute in this process, on threads that end with the block.

    Dask raises at the first task that fails. On its own threads the others would go on, and
    write into a folder that has been cleaned up.
    """
    from dask.system import CPU_COUNT
    from dask.threaded import ContextAwareThreadPoolExecutor

    with ContextAwareThreadPoolExecutor(dask.config.get("num_workers", CPU_COUNT)) as pool:
        yield {"scheduler": "threads", "pool": pool}


def computed(array: Any, name: str) -> np.ndarray:
    """A Dask array's values, from the workers if there are any. The wait for them has an end."""
    if not (client := current_client()):
        with local_threads() as options:
            return array.compute(**options)
    from distgpu.runtime.watch import Watch

    with Watch(client) as watch:
        held = watch.compute(array, name)
    return held.compute(scheduler=client)


def mapped(
    function: Callable[[Any], Any], items: Sequence[Any], held: Sequence[Any] = ()
) -> list[Any]:
    """`function` of each item, in a task of its own. With `held`, items are keys of those."""
    calls = [
        (partial(_boxed, function), own) if held else (partial(_boxed, function, own),)
        for own in items
    ]
    return list(
        computed(from_calls(calls, ((1,) * len(items),), np.dtype(object), held), "an input")
    )


def from_calls(
    calls: Sequence[Any], chunks: tuple[Any, ...], dtype: np.dtype, held: Sequence[Any] = ()
) -> Any:
    """A Dask array from a task for each run of rows. The tasks may use the keys of `held`."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    name, rest = f"rows-{uuid.uuid4().hex}", (0,) * (len(chunks) - 1)
    tasks: dict[Any, Any] = {(name, index, *rest): call for index, call in enumerate(calls)}
    graph = HighLevelGraph.from_collections(name, tasks, held)
    return da.Array(graph, name, chunks, meta=np.empty((0, *rest), dtype))


def _boxed(function: Callable[[Any], Any], item: Any) -> np.ndarray:
    box = np.empty(1, object)
    box[0] = function(item)
    return box
