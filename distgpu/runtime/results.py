"""Per-row results that are too large to hold: computed on demand, or written by the workers."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array
from distgpu.backend.select import resolve_backend
from distgpu.runtime.inputs import Home, Input, current_client, is_dask, require_reachable
from distgpu.runtime.placement import lazy_backend
from distgpu.runtime.settings import backend_setting
from distgpu.runtime.shard import Job, load_shard

if TYPE_CHECKING:
    from distgpu.formats.saved import ResultWriter

LAZY_BLOCK_VALUES = 1 << 24
CHUNKS_A_WRITE = 16


def map_matrix(
    function: Callable[..., Array],
    rows: Input,
    metric: Metric,
    precision: Precision,
    model: np.ndarray,
) -> Any:
    """`function(shard, model)`, which has a column for each row of the model.

    That is larger than the rows, so it never pays to send them; for lazy rows it stays lazy.
    """
    lazy, origin = rows.home is Home.LAZY, rows.origin()
    job = Job(lazy_backend() if lazy else resolve_backend(backend_setting()), metric, precision)
    step = max(1, LAZY_BLOCK_VALUES // max(len(model), rows.shape[1]))

    def compute(block: Array, model: np.ndarray, index: int) -> Array:
        shard = load_shard(job, origin._replace(first_row=index * step), block)
        return shard.run(function, shard.backend.asarray(model))

    if not lazy:
        return rows.like(compute(rows.data, model, 0))
    from dask import delayed

    blocks = rows.data.rechunk((step, -1)) if is_dask(rows.data) else rows.data.to_dask(step)
    return blocks.map_blocks(
        lambda block, model, block_id: to_host(compute(block, model, block_id[0])),
        delayed(model),
        chunks=(blocks.chunks[0], (len(model),)),
        meta=np.empty((0, 0), precision.dtype),
    )


def write_arrays(writer: "ResultWriter", arrays: Mapping[str, Any]) -> None:
    """Add arrays to a result. The workers write Dask arrays, each chunk from one task."""
    sources: list[Any] = []
    targets: list[Any] = []
    for name, array in arrays.items():
        if is_dask(array):
            require_reachable(array, name)
            target = writer.create(name, array.shape, array.dtype)
            sources.append(array.rechunk((target.chunks[0] * CHUNKS_A_WRITE, *array.shape[1:])))
            targets.append(target)
        else:
            writer.put(name, to_host(array))
    if sources:
        import dask.array as da

        da.store(sources, targets, lock=False, scheduler=None if current_client() else "threads")
