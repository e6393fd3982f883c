"""Arrays with an entry for each row of a Dataset, such as masks and results, in any form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distgpu.backend.arrays import on_gpu, to_gpu, to_host
from distgpu.runtime.dataset import Dataset, open
from distgpu.runtime.inputs import checked_dask, is_dask, is_dask_frame


def per_row(given: Any, name: str) -> Any:
    """As a NumPy array, a Dask array or a Dataset. Unlike a job's input, it keeps its type."""
    if isinstance(given, Dataset):
        return given
    if isinstance(given, str) or hasattr(given, "__fspath__") or hasattr(given, "store_path"):
        return open(given)
    if is_dask(given) or is_dask_frame(given):
        return checked_dask(given, name)
    kind = getattr(getattr(given, "dtype", None), "numpy_dtype", None)
    if kind is not None and kind.kind in "biu":  # NumPy makes floats of pandas's nullable types.
        return np.ma.MaskedArray(given.to_numpy(kind, na_value=kind.type()), given.isna())
    return to_host(to_gpu(given)) if on_gpu(given) else np.asanyarray(given)


def in_chunks(array: Any, runs: Sequence[range]) -> Any:
    """What `per_row` gave, as a Dask array with a NumPy chunk for each run of rows."""
    import dask.array as da

    if isinstance(array, Dataset):
        return array.in_chunks(runs)
    chunks = (tuple(map(len, runs)), *zip(array.shape[1:]))
    if not is_dask(array):
        return da.from_array(array, chunks, name=False, asarray=False)
    if on_gpu(array._meta):
        array = array.map_blocks(to_host, meta=np.empty((0,) * array.ndim, array.dtype))
    return array.rechunk(chunks)
