"""Rows from Arrow's record batches, whichever format they were decoded from."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa

from distgpu.formats.columns import Layout
from distgpu.formats.file import File, FileRows
from distgpu.formats.source import bad_row, pieces_at, row_bytes

STEP_BYTES = 1 << 19
"""Rows are converted in steps that stay in the processor's cache."""
_LEAST_STEP_VALUES = 4096
"""The fewest values of each column in a step, to pay for the calls that it takes."""

Batches = Generator[tuple[int, pa.RecordBatch], None, None]
"""Each with the number of its first row."""


class RowFaultError(Exception):
    """Its arguments are a row's place in a batch, and what that row has."""


class ColumnRows(FileRows):
    """The base of a source over some columns of one file."""

    skips_rows = True
    _step_scale = 1

    def __init__(self, file: File, layout: Layout, edges: np.ndarray) -> None:
        assert layout.row_shape is not None
        super().__init__(file, (int(edges[-1]), *layout.row_shape), layout.dtype)
        self._layout, self._edges = layout, edges
        self._step = max(1, self._step_scale * STEP_BYTES // row_bytes(self.shape, self.dtype))
        if len(layout.names) > 1:
            # An odd number of cache lines, or transposing would evict one column with the next.
            self._step = (max(self._step, _LEAST_STEP_VALUES) // 16 | 1) * 16

    @property
    def _step_bytes(self) -> int:
        """The size of a step's rows, in the widest type that they may be stored in."""
        size = max(row_bytes(self.shape, own) for own in (self.dtype, np.dtype(np.float64)))
        return min(self._step, self.shape[0]) * size

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return pieces_at(start, stop, self._edges)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        self._copy(start, stop, None, out)

    def take(self, numbers: np.ndarray, out: np.ndarray) -> None:
        self._copy(int(numbers[0]), int(numbers[-1]) + 1, numbers, out)

    def _batches(self, start: int, stop: int) -> Batches:
        """The layout's columns, from `start` or before it."""
        raise NotImplementedError

    def _bad_row(self, row: int, fault: str) -> ValueError:
        return bad_row(row, self._file, fault)

    def _copy(self, start: int, stop: int, numbers: np.ndarray | None, out: np.ndarray) -> None:
        if start >= stop:
            return
        done = 0
        with self._file.reading(), closing(self._steps(start, stop)) as steps:
            for first, batch in steps:
                if numbers is not None:
                    own = numbers[done : numbers.searchsorted(first + len(batch))]
                    batch = batch.take(own - first)
                try:
                    fill(out[done : done + len(batch)], batch, self._layout)
                except RowFaultError as error:
                    place, fault = error.args
                    row = first + place if numbers is None else int(own[place])
                    raise self._bad_row(row, fault) from None
                done += len(batch)
                del batch
        if done < len(out):
            raise self._file.damaged("it has fewer rows than it states", start)

    def _steps(self, start: int, stop: int) -> Batches:
        with closing(self._batches(start, stop)) as own:
            while start < stop:
                with decoding(self._file, start):
                    first, batch = next(own, (0, None))
                if batch is None:
                    return
                while start < (end := min(stop, first + len(batch), start + self._step)):
                    yield start, batch.slice(start - first, end - start)
                    start = end
                del batch


@contextmanager
def decoding(file: File, row: int | None = None) -> Iterator[None]:
    """Name the file in Arrow's errors. It raises a bare OSError for some damage."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        is_the_stores = isinstance(error, OSError) and (type(error) is not OSError or error.errno)
        if is_the_stores or isinstance(error, MemoryError):
            raise
        raise file.damaged(error, row) from None


def fill(out: np.ndarray, batch: pa.RecordBatch, layout: Layout) -> None:
    if not len(batch):
        return
    if len(layout.names) > 1:
        values = _side_by_side(batch, layout.names)
    elif layout.is_list:
        values = _flattened(_plain(batch[layout.names[0]]), layout.names[0], out.shape[1])
    else:
        values = _values(_plain(batch[layout.names[0]]), layout.names[0])
    with np.errstate(over="ignore"):  # A job names the row of an infinity.
        out[...] = values.reshape(out.shape)


def list_length(column: pa.Array) -> int:
    """The most usual length of a column's lists, or 0 if there are only nulls and empty ones."""
    lengths = _plain(column).value_lengths().fill_null(0).to_numpy()
    lengths = lengths[lengths > 0]
    distinct, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
    return int(distinct[np.lexsort((firsts, -counts))[0]]) if len(lengths) else 0


def with_length(layout: Layout, length: int, place: object) -> Layout:
    if not length:
        raise ValueError(
            f"Row 0 of {place} and those after it have only nulls or empty lists in column "
            f"{layout.names[0]!r}. Mend those rows or remove them."
        )
    return layout._replace(row_shape=(length,))


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _require_present(column: pa.Array, name: str, width: int = 1) -> None:
    if column.null_count:
        place = column.is_null().index(True).as_py() // width
        raise RowFaultError(place, f"a null or empty value in column {name!r}")


def _values(column: pa.Array, name: str, width: int = 1) -> np.ndarray:
    _require_present(column, name, width)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def _flattened(lists: pa.Array, name: str, width: int) -> np.ndarray:
    _require_present(lists, name)
    if pa.types.is_fixed_size_list(lists.type):
        first = lists.offset * width
    else:
        offsets = lists.offsets.to_numpy()
        first, lengths = int(offsets[0]), offsets[1:] - offsets[:-1]
        if len(ragged := np.flatnonzero(lengths != width)):
            fault = f"{lengths[ragged[0]]:,} values in column {name!r}, where others have {width:,}"
            raise RowFaultError(int(ragged[0]), fault)
    return _values(lists.values.slice(first, len(lists) * width), name, width)


def _side_by_side(batch: pa.RecordBatch, names: tuple[str, ...]) -> np.ndarray:
    batch = batch.select(names)
    try:
        return batch.to_tensor(row_major=False).to_numpy()
    except (pa.ArrowTypeError, pa.ArrowNotImplementedError):  # It has nulls, or rarer types.
        return np.stack([_values(_plain(batch[name]), name) for name in names]).T
