"""Turn whatever a user passes as rows into one of a few forms, or say what is wrong with it."""

import math
import mmap
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import PIECE_BYTES, on_gpu, to_gpu, to_host
from distgpu.backend.precision import MAX_WIDTH, STORED_TYPES
from distgpu.backend.protocol import Array, Backend, NonFiniteError
from distgpu.runtime.dataset import Dataset, Reading, open
from distgpu.runtime.threads import current_worker


class Home(Enum):
    """Where an input lives, which is also where its per-row results go."""

    HOST = auto()
    DEVICE = auto()
    LAZY = auto()


class BadRowError(ValueError):
    """A row holds a value that cannot be used."""


class Origin(NamedTuple):
    """Where some rows came from, for error messages."""

    name: str
    dataset: Dataset | None = None
    first_row: int = 0
    dataset_row: int = 0
    """The number of the dataset's own first row."""
    numbering: Callable[[int], int] = int
    """From a row's number among these, the one that the user knows it by."""

    def require_finite(self, backend: Backend, values: Array) -> None:
        if (place := backend.find_non_finite(values)) is not None:
            self.refuse(place * len(values) // values.size, "NaN or infinity")

    def naming(self, backend: Backend, values: Array) -> "_Naming":
        """In this `with` block, if an operation meets NaN or infinity in these rows, say where."""
        return _Naming(self, backend, values)

    def refuse(self, row: int, fault: str) -> None:
        row += self.first_row
        file = "" if self.dataset is None else self.dataset.locate(row - self.dataset_row)
        raise BadRowError(
            f"{self.name} has {fault} in row {self.numbering(row):,}{file and f' ({file})'}. "
            "Mend that row or leave it out."
        ) from None


class _Naming(NamedTuple):
    """The context of `Origin.naming`. A small call would notice the cost of `contextmanager`."""

    origin: Origin
    backend: Backend
    values: Array

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, NonFiniteError):
            self.origin.require_finite(self.backend, self.values)


class Input(NamedTuple):
    """A NumPy, CuPy or Dask array, or a Dataset, with the name of its parameter."""

    name: str
    data: Any
    home: Home
    first_row: int = 0
    numbering: Callable[[int], int] = int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return stored_type(self.data.dtype)

    @property
    def is_ready(self) -> bool:
        """Whether a backend on the same device can use these rows as they are."""
        in_memory = self.home is not Home.LAZY
        return in_memory and self.data.flags.c_contiguous and self.data.dtype in STORED_TYPES

    @property
    def can_lock(self) -> bool:
        """Whether the rows can be pinned in place. Pinning a mapped file would read it all."""
        if self.home is not Home.HOST or not self.is_ready:
            return False
        owner = self.data
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return not isinstance(owner, mmap.mmap)

    def reading(self) -> Reading:
        if isinstance(self.data, Dataset):
            return self.data.reading()
        fitting = PIECE_BYTES // (self.dtype.itemsize * math.prod(self.shape[1:]))
        return Reading(min(max(1, fitting), self.shape[0]))

    def part(self, own: range) -> "Input":
        data = self.data[own.start : own.stop]
        return self._replace(data=data, first_row=self.first_row + own.start)

    def on_host(self) -> "Input":
        """Rows on a device as a NumPy array, which can be sent. Any others as they are."""
        if self.home is not Home.DEVICE:
            return self
        return self._replace(data=to_host(self.data), home=Home.HOST)

    def origin(self, row: int = 0) -> Origin:
        dataset = self.data if isinstance(self.data, Dataset) else None
        return Origin(self.name, dataset, self.first_row + row, self.first_row, self.numbering)

    def checked(self) -> Any:
        """A Dask array whose chunks have the shapes that it declares, or fail."""
        return self.data.map_blocks(partial(_checked_chunk, self.name), meta=self.data._meta)

    def on(self, backend: Backend) -> Array:
        """All the rows on a device, in the type that they have."""
        is_read = isinstance(self.data, Dataset)
        return self.data.read(backend) if is_read else backend.asarray(self.in_memory())

    def in_memory(self) -> Array:
        """All the rows, as a NumPy or CuPy array: for inputs of a model's size."""
        if is_dask(self.data):
            return self.checked().compute(scheduler=None if current_client() else "threads")
        return np.asarray(self.data) if self.home is Home.LAZY else self.data

    def for_pickle(self) -> Any:
        """The rows as a NumPy array, since a pickle may outlive a cluster or a file.

        When Dask itself pickles them they stay lazy, as it holds locks that computing would need.
        """
        if self.home is Home.LAZY and current_client() and _is_called_by_dask():
            return self.data
        return to_host(self.in_memory())


def _is_called_by_dask() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.partition(".")[0] in ("dask", "distributed") for name in modules)


def stored_type(dtype: np.dtype) -> np.dtype:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    return native if native in STORED_TYPES else np.dtype(np.float64)


def load(values: Array, backend: Backend) -> Array:
    """Bring a NumPy or CuPy array to a backend's device, in its stored type."""
    return backend.asarray(widened(values))


def widened(values: Array) -> Array:
    if values.dtype in STORED_TYPES:
        return values
    return values.astype(stored_type(values.dtype), order="C")


def current_client() -> Any:
    """The user's client. A task gets none, since waiting on its own cluster could deadlock."""
    if (distributed := sys.modules.get("distributed")) and current_worker() is None:
        with suppress(ValueError):
            return distributed.Client.current()
    return None


def is_dask(data: Any) -> bool:
    return _is_instance(data, "dask.array", "Array")


def is_dask_frame(data: Any) -> bool:
    return any(_is_instance(data, "dask.dataframe", name) for name in ("DataFrame", "Series"))


def is_stored(data: Any) -> bool:
    """Whether it is for `open`: a path, a list of paths or a Zarr array."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    is_path = all(isinstance(path, str | os.PathLike) for path in paths)
    return is_path or _is_instance(data, "zarr", "Array")


def _is_instance(data: Any, module: str, name: str) -> bool:
    """Check a type without importing its library, which an instance would have done."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def as_input(data: Any, name: str, ndim: int = 2, widest: int = MAX_WIDTH) -> Input:
    """Check an input's type and shape. Its values are checked where they are first read."""
    data, home = _convert(data, name)
    if data.dtype.kind not in "biuf" and data.dtype not in STORED_TYPES:
        hint = " Complex data not supported." if data.dtype.kind == "c" else ""
        raise ValueError(f"{name} must hold real numbers, not {data.dtype}.{hint}")
    if data.ndim != ndim:
        raise ValueError(
            f"{name} must have {ndim} dimension(s), but its shape is {data.shape}. Reshape your "
            f"data to hold one {'vector' if ndim == 2 else 'number'} for each row."
        )
    if 0 in data.shape:
        missing = "sample" if data.shape[0] == 0 else "feature"
        raise ValueError(
            f"{name} has 0 {missing}(s) (shape={data.shape}) while a minimum of 1 is required."
        )
    if ndim == 2 and data.shape[1] > widest:
        raise ValueError(
            f"{name} has {data.shape[1]:,} columns, and the limit is {widest:,}. "
            "Check that each row is one vector, or reduce the width first."
        )
    return Input(name, data, home)


def _convert(data: Any, name: str) -> tuple[Any, Home]:
    if _is_instance(data, "cupy", "ndarray"):
        return data, Home.DEVICE
    if isinstance(data, np.ndarray) and data.dtype.kind not in "OSU":
        if np.ma.is_masked(data):
            raise ValueError(f"{name} has masked values. Fill them in or leave those rows out.")
        return np.asarray(data), Home.HOST
    if is_stored(data):
        return open(data), Home.LAZY
    if isinstance(data, Dataset):
        return data, Home.LAZY
    if is_dask(data) or is_dask_frame(data):
        data = checked_dask(data, name)
        _require_dense_chunk(name, data._meta)
        return data, Home.LAZY
    if on_gpu(data):
        return to_gpu(data), Home.DEVICE
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return np.from_dlpack(data), Home.HOST
    return _as_numbers(data, name), Home.HOST


def _as_numbers(data: Any, name: str) -> np.ndarray:
    from scipy.sparse import issparse
    from sklearn.utils import check_array

    if issparse(data):
        raise ValueError(f"{name} is sparse, and dense rows are needed. Pass {name}.toarray().")
    shape_unchecked = {"ensure_2d": False, "allow_nd": True, "ensure_min_samples": 0}
    try:
        return check_array(data, ensure_all_finite=False, input_name=name, **shape_unchecked)
    except ValueError as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None


def require_reachable(array: Any, name: str) -> None:
    distributed = sys.modules.get("distributed")
    if distributed and not current_client() and distributed.futures_of(array):
        raise ValueError(
            f"{name} is held by a cluster, which cannot be used inside a Dask task or once its "
            "client has closed. Use or save it while that client is the current one."
        )


def _require_dense_chunk(name: str, chunk: Any) -> None:
    if hasattr(chunk, "nnz"):
        raise ValueError(
            f"{name} is a Dask array with sparse chunks, and its chunks must be dense. Make them "
            "so with map_blocks, or where sparse rows are taken, pass one SciPy or CuPy matrix."
        )


def require_chunk_shape(name: str, chunk: Array, declared: tuple[int, ...]) -> Array:
    """Dask takes a chunk's declared shape on trust, and a kernel would read past a short one."""
    _require_dense_chunk(name, chunk)
    if chunk.shape != declared:
        raise ValueError(
            f"{name} has a chunk of shape {chunk.shape} where Dask expects {declared}. "
            f"Call {name}.compute_chunk_sizes() first."
        )
    return chunk


def _checked_chunk(name: str, chunk: Array, block_info: Any) -> Array:
    return require_chunk_shape(name, chunk, block_info[None]["chunk-shape"])


def checked_dask(array: Any, name: str) -> Any:
    """A Dask array or dataframe as an array that can be reached, and whose chunks are known."""
    if is_dask_frame(array):
        from distgpu.runtime.frames import as_array

        array = as_array(array, name)
    require_reachable(array, name)
    if not np.isnan(array.shape).any():
        return array
    import dask.config

    with dask.config.set({} if current_client() else {"scheduler": "threads"}):
        return array.copy().compute_chunk_sizes()


def require_same_width(rows: Input, others: Input) -> None:
    if rows.shape[1] != others.shape[1]:
        raise ValueError(
            f"{rows.name} has {rows.shape[1]} columns and {others.name} has {others.shape[1]}. "
            "They must be as wide."
        )
