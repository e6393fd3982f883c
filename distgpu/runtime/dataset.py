"""Rows that stay in storage until a worker needs them."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from distgpu.backend.arrays import reader_count
from distgpu.backend.protocol import Array, Backend, pulse
from distgpu.backend.select import get_backend
from distgpu.formats.location import Location
from distgpu.formats.selected import RowNumbers, Selected
from distgpu.formats.source import Source, Summary, even_pieces, joined_edges, narrowed, row_bytes

LAZY_CHUNK_BYTES = 64 << 20
LONGEST_RUN = 16
"""A task takes a piece whole up to this many times the size that it aims for."""
MOST_SENT_PATHS = 16
RETRY_SECONDS = (0.1, 0.5, 2.0, 8.0)


class Reading(NamedTuple):
    """What it takes one thread to read some rows."""

    piece_rows: int
    overhead: int = 0
    """The bytes needed beside the piece. If there are any, a part costs as much as the whole."""
    margin: int = 0
    """Further bytes that it may take. They are left free if possible."""


class Keys(NamedTuple):
    """What tells a Dataset's rows apart: their ids, or else their numbers in what was opened."""

    source: Source
    name: str = "row"
    are_ids: bool = False
    folders: frozenset[str] = frozenset()
    """Where writing Parquet would change the rows. A selection keeps these, as it does its ids."""


class Dataset:
    """Lazy rows in storage, made by `distgpu.open`. Any selection of them is another Dataset."""

    summary: Summary | None = None
    """The formats, count and columns of its files. A selection has none."""

    def __init__(
        self,
        source: Source,
        rows: range | None = None,
        keys: Keys | None = None,
        recipe: Any = None,
    ) -> None:
        self._source, self._keys = source, keys or Keys(RowNumbers(source.shape[0]))
        self._rows = range(source.shape[0]) if rows is None else rows
        self._recipe = recipe or source.path
        self.shape = (len(self._rows), *source.shape[1:])
        self.ndim = len(self.shape)
        self.dtype = source.dtype

    def __repr__(self) -> str:
        return f"<Dataset {self.shape} {self.dtype} from {self._source!r}>"

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> "Dataset":
        """The rows of a slice, a mask or some row numbers, with their ids. None is read."""
        source, keys = self._source, self._keys
        if isinstance(rows, slice) and rows.step in (None, 1):
            own = self._rows[rows]
            source, ids = (narrowed(s, own.start, own.stop) for s in (source, keys.source))
            return type(self)(source, own, keys._replace(source=ids), self._recipe)
        from distgpu.runtime.selecting import picks_of

        rows = open(rows) if isinstance(rows, str | os.PathLike) else rows
        picks, recipe = picks_of(rows, self._rows), None
        if isinstance(rows, Dataset) and self._recipe and rows._recipe:
            recipe = {"select": [[*own.whereabouts(), len(own)] for own in (self, rows)]}  # type: ignore[misc]
        keys = keys._replace(source=Selected(keys.source, picks))
        return Dataset(Selected(source, picks), None, keys, recipe)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(get_backend("cpu")), dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A long list of paths would go to the workers with every task."""
        is_long = _path_count(self._recipe) > MOST_SENT_PATHS
        return vars(self) | ({"_recipe": None} if is_long else {})

    @property
    def ids(self) -> "Dataset | None":
        """Its rows' ids, if it has any. Strings have the type `object`."""
        return self.identity()[1] if self._keys.are_ids else None

    def identity(self) -> tuple[str, "Dataset"]:
        """The name and the values of its ids, or else of its rows' numbers in what was opened."""
        return self._keys.name, Dataset(self._keys.source, self._rows)

    def beside(self, source: Source) -> "Dataset":
        """A Dataset of other values with the same ids. This one must not be a slice."""
        assert self._rows == range(source.shape[0])
        return Dataset(source, None, self._keys)

    def ids_of(self, rows: Any) -> Any:
        """Turn row numbers of this Dataset, such as neighbours, into ids.

        Returns a lazy Dask array of the same shape, which is masked where the number is -1.
        Without ids, a row's id is its number in what was opened.
        """
        from distgpu.runtime.id_lookup import look_up

        return look_up(self.identity()[1], rows)

    def to_parquet(
        self,
        folder: str | os.PathLike[str],
        /,
        *,
        storage_options: dict[str, Any] | None = None,
        **columns: Any,
    ) -> None:
        """Have the workers write the ids beside some per-row results, whole or not at all.

        Each keyword names a column. Its array has a value, or a list of them, for each row.
        """
        from distgpu.runtime.exporting import write_parquet

        write_parquet(self, folder, columns, storage_options)

    def folders(self) -> list[Location]:
        """The folders and patterns in which writing Parquet would change what was opened."""
        return list(map(Location, sorted(self._keys.folders)))

    def whereabouts(self) -> tuple[Any, int] | None:
        """What `reopen` takes, as JSON without credentials, and its first row there."""
        return None if self._recipe is None else (self._recipe, self._rows.start)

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
        """Read with retries, since a network or a shared file system may fail for a moment."""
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

    def runs(self, most_bytes: int = LAZY_CHUNK_BYTES, each_row: int = 0) -> list[range]:
        """Cut the rows into runs of about `most_bytes`, one for each task.

        Runs are made of whole pieces, since a part may cost as much to read. Only huge ones are
        cut. `each_row` is all that a task holds for a row: the larger it is, the sooner they are.
        """
        own = row_bytes(self.shape, self.dtype)
        most = max(1, most_bytes // (each_row := each_row or own))
        edges = joined_edges(np.array([0, *(piece.stop for piece in self.pieces())]), most)
        longest = most * (max(1, LONGEST_RUN * own // each_row) if self._source.overhead else 1)
        return [
            range(first, min(first + longest, stop))
            for start, stop in pairwise(edges.tolist())
            for first in range(start, stop, longest)
        ] or [range(0)]

    def to_dask(self, chunk_rows: int | None = None) -> Any:
        """The rows as a Dask array of NumPy chunks."""
        if not chunk_rows:
            return self.in_chunks(self.runs())
        return self.in_chunks([range(*own) for own in even_pieces(0, len(self), chunk_rows)])

    def in_chunks(self, runs: Sequence[range]) -> Any:
        """A Dask array with a chunk for each run. Each task carries only its part of the source."""
        from distgpu.runtime.computing import from_calls

        runs = runs or [range(0)]
        calls = [(self[run.start : run.stop].read_here,) for run in runs]
        return from_calls(calls, (tuple(map(len, runs)), *zip(self.shape[1:])), self.dtype)


def open(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Any,
    column: str | Sequence[str] | None = None,
    id_column: str | None = None,
    *,
    dtype: DTypeLike | None = None,
    storage_options: dict[str, Any] | None = None,
    missing_chunks: Literal["error", "fill"] = "error",
) -> Dataset:
    """Open stored rows without reading them.

    Parameters
    ----------
    path : a file, folder or pattern, local or an fsspec URL; or a list of those
        Or a Zarr array or a Dask dataframe. Files may be in
        Zarr, Parquet, Arrow, .npy, fbin, u8bin, i8bin, fvecs, bvecs, ivecs, HDF5, CSV or TSV.
    column : str or list of str
        The array or the column of lists that holds the rows, or a column for each dimension, as a
        list or as a pattern such as "x*". It is needed only where there is a choice.
    id_column : str
        The array or column of the rows' ids: integers or strings.
    dtype : float16, float32 or float64
        The type to convert the rows to as they are read. By default they keep their own.
    storage_options : dict
        For the URL's file system.
    missing_chunks : {"error", "fill"}
        Whether a Zarr or HDF5 chunk that was never written is an error, or holds fill values.
    """
    from distgpu.formats.opening import open_rows, request_for
    from distgpu.runtime.computing import mapped
    from distgpu.runtime.inputs import current_client, is_dask_frame

    request = request_for(column, id_column, dtype, missing_chunks)
    if is_dask_frame(path):
        from distgpu.runtime.frames import open_frame

        return open_frame(path, request)
    opened, summary, paths = open_rows(
        path, request, storage_options, mapped if current_client() else None
    )
    options = {
        "column": request.column,
        "dtype": None if request.dtype is None else request.dtype.name,
        "missing_chunks": "fill" if request.fill_missing else None,
        # Without it, a table's column of ids could be taken for a dimension.
        "id_column": id_column,
    }
    options = {key: value for key, value in options.items() if value is not None}
    recipe = {"path": paths, **options} if options or isinstance(paths, list) else paths
    keys = Keys(RowNumbers(opened.rows.shape[0]), folders=opened.folders)
    if opened.ids:
        keys = keys._replace(source=opened.ids, name=opened.id_name or "id", are_ids=True)
    dataset = Dataset(opened.rows, None, keys, recipe)
    dataset.summary = summary
    return dataset


def reopen(recipe: Any, first: int, length: int) -> Dataset:
    """The rows that `Dataset.whereabouts` described."""
    if isinstance(recipe, str):
        rows = open(recipe)
    elif "select" in recipe:
        whole, chosen = (reopen(*own) for own in recipe["select"])
        rows = whole[chosen]
    else:
        rows = open(**recipe)
    return rows[first : first + length]


def _path_count(recipe: Any) -> int:
    if not isinstance(recipe, dict):
        return 1
    if "select" in recipe:
        return sum(_path_count(own) for own, _, _ in recipe["select"])
    return len(recipe["path"]) if isinstance(recipe["path"], list) else 1
