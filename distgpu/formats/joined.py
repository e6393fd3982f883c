"""Sources made of others: several end to end, or one in another type."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from distgpu.formats.source import (
    TEXT,
    Source,
    Wrapper,
    longest_piece,
    parts_holding,
    row_bytes,
    skips_rows,
    take,
)


class Joined:
    """Parts of one width and type, none of them empty."""

    path = None

    def __init__(self, parts: Sequence[Source], name: str) -> None:
        self._parts, self._name = list(parts), f"{name}, {len(parts):,} files"
        self._edges = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape, self.dtype = (int(self._edges[-1]), *parts[0].shape[1:]), parts[0].dtype
        self.skips_rows = all(map(skips_rows, parts))

    def __repr__(self) -> str:
        return f"<{self._name}: {self.shape} {self.dtype}>"

    @property
    def overhead(self) -> int:
        return max((part.overhead for part in self._parts), default=0)

    def narrowed(self, start: int, stop: int) -> "Joined":
        own, places = copy.copy(self), parts_holding(start, stop, self._edges)
        own._parts = self._parts[places.start : places.stop]
        own._edges = self._edges[places.start : places.stop + 1]
        return own

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [
            (first + low, first + high)
            for part, first, own in self._touched(start, stop)
            for low, high in part.pieces(own.start, own.stop)
        ]

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        for part, first, own in self._touched(start, stop):
            part.read(own.start, own.stop, out[first + own.start - start :][: len(own)])

    def take(self, numbers: np.ndarray, out: np.ndarray) -> None:
        ((part, first, _),) = self._touched(int(numbers[0]), int(numbers[-1]) + 1)
        take(part, numbers - first, out)

    def locate(self, row: int) -> str:
        ((part, first, _),) = self._touched(row, row + 1)
        return part.locate(row - first)

    def _touched(self, start: int, stop: int) -> Iterator[tuple[Source, int, range]]:
        """Each part with some of these rows, the number of its first, and which of its own."""
        for place in parts_holding(start, stop, self._edges):
            first, end = self._edges[place : place + 2].tolist()
            yield (
                self._parts[place],
                first,
                range(max(start, first) - first, min(stop, end) - first),
            )


class Cast(Wrapper):
    """Numbers as another type of number, or as text."""

    def __init__(self, source: Source, dtype: np.dtype) -> None:
        super().__init__(source)
        self.dtype, self.path = dtype, None

    def __repr__(self) -> str:
        return f"{self._source!r} as {self.dtype}"

    @property
    def overhead(self) -> int:
        held = row_bytes(self.shape, TEXT if self.dtype == TEXT else self._source.dtype)
        return self._source.overhead + held * longest_piece(self._source, 0, self.shape[0])

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        for first, end in self.pieces(start, stop):
            values = np.empty((end - first, *self.shape[1:]), self._source.dtype)
            self._source.read(first, end, values)
            with np.errstate(over="ignore"):  # A job names the row of an infinity.
                out[first - start : end - start] = (
                    values.astype(str) if self.dtype == TEXT else values
                )
            del values


def joined(parts: Sequence[Source], dtype: np.dtype, name: str) -> Source:
    parts = [part if part.dtype == dtype else Cast(part, dtype) for part in parts]
    return parts[0] if len(parts) == 1 else Joined(parts, name)
