"""What the runtime needs of any store of rows."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

TEXT = np.dtype(object)
"""The type of ids that are strings."""
TEXT_BYTES = 128
"""What one such string is taken to need."""
_MOST_LISTED = 8


class Source(Protocol):
    """Rows in storage. A source is small, pickles, and can be read from many threads.

    It may also offer what `narrowed` and `take` below look for.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, width) for vectors, or (rows,) for one value a row."""

    @property
    def dtype(self) -> np.dtype:
        """The stored type, in native byte order."""

    @property
    def path(self) -> str | None:
        """What opens these rows again, without credentials, if anything does."""

    @property
    def overhead(self) -> int:
        """The most bytes that one thread needs, besides `out`, to read a piece or part of one.

        Up to 64 KiB of Python objects are not counted. No rows are kept after a read.
        """

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Cut a range of rows into consecutive ranges that are cheap to read side by side."""

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        """Fill `out`, a C-contiguous array of this source's type, with a range of rows."""

    def locate(self, row: int) -> str:
        """Name the file that holds a row, without credentials, for an error message."""


class Wrapper:
    """The base of a source that has the rows of another, and reads them in its own way."""

    def __init__(self, source: Source) -> None:
        self._source, self.shape, self.dtype = source, source.shape, source.dtype
        self.path = source.path

    def __repr__(self) -> str:
        return repr(self._source)

    @property
    def overhead(self) -> int:
        return self._source.overhead

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return self._source.pieces(start, stop)

    def locate(self, row: int) -> str:
        return self._source.locate(row)


class Request(NamedTuple):
    """What to take from a file or a store. See `distgpu.open`."""

    column: str | tuple[str, ...] | None = None
    id_column: str | None = None
    dtype: np.dtype | None = None
    fill_missing: bool = False


class Opened(NamedTuple):
    """What was found there."""

    rows: Source
    columns: tuple[str, ...] = ()
    """The names of what the rows are read from, in a format that has names."""
    ids: Source | None = None
    id_name: str | None = None
    format: str = "zarr"
    null_ids: int = 0
    """How many its metadata tells of."""
    folders: frozenset[str] = frozenset()
    """The folders and patterns in which writing Parquet would change these rows."""


class Summary(NamedTuple):
    """For people."""

    formats: tuple[str, ...]
    n_files: int
    """Those with rows."""
    columns: tuple[str, ...]


def listed(names: Iterable[str]) -> str:
    """Some names for a message."""
    shown = [repr(name[:60]) for name in names]
    if len(shown) > 2 * _MOST_LISTED:
        shown[_MOST_LISTED:-_MOST_LISTED] = [f"{len(shown) - 2 * _MOST_LISTED:,} more"]
    return ", ".join(shown) or "none"


def bad_row(row: int, place: object, fault: str) -> ValueError:
    return ValueError(f"Row {row:,} of {place} has {fault}. Mend that row or leave it out.")


def row_bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, math.prod(shape[1:])) * (TEXT_BYTES if dtype == TEXT else dtype.itemsize)


def even_pieces(start: int, stop: int, step: int) -> list[tuple[int, int]]:
    """Cut a range at the multiples of `step`."""
    cuts = range((start // step + 1) * step, stop, step)
    return list(pairwise([start, *cuts, stop])) if start < stop else []


def pieces_at(start: int, stop: int, edges: np.ndarray) -> list[tuple[int, int]]:
    """Cut a range at some rising edges."""
    cuts = edges[edges.searchsorted(start, "right") : edges.searchsorted(stop)].tolist()
    return list(pairwise([start, *cuts, stop])) if start < stop else []


def parts_holding(start: int, stop: int, edges: np.ndarray) -> range:
    """Which of the parts between some rising edges have any of these rows."""
    if start >= stop:
        return range(0)
    return range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop))


def joined_edges(edges: np.ndarray, most_rows: int) -> np.ndarray:
    """Of some rising edges, those that leave up to `most_rows` between them, or one step."""
    kept = [0]
    while kept[-1] < len(edges) - 1:
        reached = int(edges.searchsorted(edges[kept[-1]] + most_rows, "right")) - 1
        kept.append(max(reached, kept[-1] + 1))
    return np.unique(edges[kept])


def longest_piece(source: Source, start: int, stop: int) -> int:
    return max((end - first for first, end in source.pieces(start, stop)), default=0)


def narrowed(source: Source, start: int, stop: int) -> Source:
    """A source of the same shape that need only read these rows, and so may pickle smaller."""
    return source.narrowed(start, stop) if hasattr(source, "narrowed") else source


def skips_rows(source: Source) -> bool:
    """Whether `take` needs no more memory than the source's own overhead."""
    return getattr(source, "skips_rows", False)


def take(source: Source, numbers: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with some rising rows of one piece.

    A source that can find fault with a row takes them itself, so that one can be left out.
    """
    start, stop = int(numbers[0]), int(numbers[-1]) + 1
    if stop - start == len(numbers):
        source.read(start, stop, out)
    elif hasattr(source, "take"):
        source.take(numbers, out)
    else:
        span = np.empty((stop - start, *out.shape[1:]), out.dtype)
        source.read(start, stop, span)
        span.take(numbers - start, axis=0, out=out, mode="clip")  # "raise" would copy
