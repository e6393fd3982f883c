"""Rows that stay in storage until a worker needs them."""

import os
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from distgpu.backend.arrays import reader_count
from distgpu.backend.protocol import Array, Backend, pulse
from distgpu.backend.select import get_backend
from distgpu.formats.source import Source

LAZY_CHUNK_BYTES = 64 << 20
RETRY_SECONDS = (0.1, 0.5, 2.0, 8.0)


class Reading(NamedTuple):
    """What it takes one thread to read some rows."""

    piece_rows: int
    overhead: int = 0
    """Bytes beside a piece's own. With any, a part of a piece costs as much as all of it."""
    margin: int = 0
    """Further bytes that it may take. They are left free if possible."""


class Dataset:
    """A lazy run of stored rows, made by `distgpu.open`. A slice of it is another Dataset."""

    def __init__(
        self, source: Source, rows: range | None = None, ids: Source | None = None
    ) -> None:
        self._source, self._ids = source, ids
        self._rows = range(source.shape[0]) if rows is None else rows
        self.shape = (len(self._rows), *source.shape[1:])
        self.ndim = len(self.shape)
        self.dtype = source.dtype

    def __repr__(self) -> str:
        return f"<Dataset {self.shape} {self.dtype} from {self._source!r}>"

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice) -> "Dataset":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise ValueError(f"A Dataset takes a slice of consecutive rows, not {rows!r}.")
        return Dataset(self._source, self._rows[rows], self._ids)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(get_backend("cpu")), dtype)

    @property
    def ids(self) -> "Dataset | None":
        """Those of its rows, if it was opened with an `id_column`."""
        return None if self._ids is None else Dataset(self._ids, self._rows)

    def whereabouts(self) -> tuple[str, int] | None:
        """The path that it was opened from, without credentials, and its first row there."""
        return None if self._source.path is None else (self._source.path, self._rows.start)

    def locate(self, row: int) -> str:
        """Name the file that holds a row."""
        return self._source.locate(self._rows[row])

    def reading(self) -> Reading:
        return Reading(max(map(len, self.pieces())), self._source.overhead)

    def pieces(self) -> list[range]:
        """Runs of these rows that are cheap to read whole."""
        first = self._rows.start
        pieces = self._source.pieces(first, self._rows.stop)
        return [range(start - first, stop - first) for start, stop in pieces]

    def read(self, backend: Backend) -> Array:
        """Bring all the rows to a backend's device."""
        out = backend.xp.empty(self.shape, self.dtype)
        if out.size:
            backend.settle()
            with ThreadPoolExecutor(reader_count()) as readers:
                self.read_into(out, backend, readers)
        return out

    def read_here(self) -> np.ndarray:
        """All the rows, read by this thread alone."""
        out = np.empty(self.shape, self.dtype)
        self._read(self._rows.start, self._rows.stop, out)
        return out

    def read_into(self, out: Array, backend: Backend, readers: Executor) -> None:
        pieces, context = self._source.pieces(self._rows.start, self._rows.stop), copy_context()
        backend.fill(out, pieces, lambda *piece: context.copy().run(self._read, *piece), readers)

    def _read(self, start: int, stop: int, out: np.ndarray) -> None:
        """A network or a shared file system may fail for a moment."""
        for pause in (*RETRY_SECONDS, None):
            pulse.get()()
            try:
                self._source.read(start, stop, out)
                break
            except (FileNotFoundError, PermissionError):
                raise
            except OSError as error:
                if pause is None:
                    raise OSError(
                        f"Reading rows {start:,} to {stop - 1:,} of {self._source!r} failed "
                        f"{len(RETRY_SECONDS) + 1} times: {error}"
                    ) from error
                time.sleep(pause)

    def to_dask(self, chunk_rows: int | None = None) -> Any:
        """The rows as a Dask array of NumPy chunks."""
        import dask.array as da

        sizes = (chunk_rows or "auto", *self.shape[1:])
        chunks = da.core.normalize_chunks(sizes, self.shape, LAZY_CHUNK_BYTES, self.dtype)
        meta = np.empty((0,) * self.ndim, self.dtype)
        return da.map_blocks(self._read_chunk, chunks=chunks, dtype=self.dtype, meta=meta)

    def _read_chunk(self, block_info: Any) -> np.ndarray:
        start, stop = block_info[None]["array-location"][0]
        return self[start:stop].read_here()


def open(
    path: str | os.PathLike[str] | Any,
    column: str | None = None,
    id_column: str | None = None,
    *,
    storage_options: dict[str, Any] | None = None,
    missing_chunks: Literal["error", "fill"] = "error",
) -> Dataset:
    """Open a Zarr array, by path, URL or as an object, without reading its rows.

    In a group at `path`, `column` names the array of rows, and `id_column` one of their ids.
    A chunk with no file is an error, unless `missing_chunks="fill"` reads it as fill values.
    """
    from distgpu.formats.zarr_source import open_zarr

    if id_column is not None and column is None:
        raise ValueError("id_column names an array in a group. Name the rows too, with column.")
    opening = partial(
        open_zarr, path, storage_options=storage_options, missing_chunks=missing_chunks
    )
    rows = opening(column)
    ids = None if id_column is None else opening(id_column)
    if ids and ids.shape != rows.shape[:1]:
        raise ValueError(
            f"{id_column} has shape {ids.shape}, and needs one id for each of the "
            f"{rows.shape[0]:,} rows of {column}."
        )
    return Dataset(rows, None, ids)
