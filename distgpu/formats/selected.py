"""Some of a source's rows, chosen by their numbers or by a mask."""

import copy
from bisect import bisect_left
from itertools import pairwise
from typing import Self

import numpy as np

from distgpu.backend.arrays import PIECE_BYTES
from distgpu.formats.source import (
    Source,
    even_pieces,
    longest_piece,
    narrowed,
    row_bytes,
    skips_rows,
    take,
)

SHUFFLED_PIECE_BYTES = 128 << 20
"""Rows out of order may each need another piece decoded, so many are read together."""
_GAP_BYTES = 128 << 10
"""Where any rows can be read alone, a read goes on over gaps of up to this size."""
_NUMBER_BYTES = 64
_RUN_BYTES = 512


class Listed:
    """Row numbers in any order. A place among them is a *member*."""

    def __init__(self, numbers: np.ndarray | range) -> None:
        self._numbers, self._first, self.count = numbers, 0, len(numbers)
        some = np.asarray(numbers[:2] if isinstance(numbers, range) else numbers)
        self.is_rising = bool((some[1:] > some[:-1]).all())

    def numbers(self, start: int, stop: int) -> np.ndarray:
        own = self._numbers[start - self._first : stop - self._first]
        return np.arange(own.start, own.stop, own.step) if isinstance(own, range) else own

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The range of rows in which some members lie."""
        own = self._numbers[start - self._first : stop - self._first]
        ends = np.asarray([own[0], own[-1]] if self.is_rising or isinstance(own, range) else own)
        return int(ends.min()), int(ends.max()) + 1

    def before(self, row: int) -> int:
        """If they rise, how many members come before a row."""
        return self._first + bisect_left(self._numbers, row)

    def narrowed(self, start: int, stop: int) -> Self:
        own = copy.copy(self)
        own._numbers, own._first = self._numbers[start - self._first : stop - self._first], start
        return own


class Masked:
    """The rows whose bits are set, from `first_row` on. It has the methods of `Listed`."""

    is_rising = True

    def __init__(self, bits: np.ndarray, first_row: int) -> None:
        self._bits = np.pad(bits, (0, -len(bits) % _RUN_BYTES)).reshape(-1, _RUN_BYTES)
        self._first_row = first_row
        self._before = np.cumulative_sum(
            np.bitwise_count(self._bits.view(np.uint64)).sum(1, np.int64), include_initial=True
        )
        self.count = int(self._before[-1])

    def numbers(self, start: int, stop: int) -> np.ndarray:
        runs = self._runs(start, stop)
        numbers = np.flatnonzero(np.unpackbits(self._bits[runs]))
        numbers += self._first_row + 8 * _RUN_BYTES * runs.start
        return numbers[start - self._before[runs.start] :][: stop - start]

    def span(self, start: int, stop: int) -> tuple[int, int]:
        return int(self.numbers(start, start + 1)[0]), int(self.numbers(stop - 1, stop)[0]) + 1

    def before(self, row: int) -> int:
        run, rest = divmod(row - self._first_row, 8 * _RUN_BYTES)
        within = np.unpackbits(self._bits[run], count=rest).sum() if rest else 0
        return int(self._before[run]) + int(within)

    def narrowed(self, start: int, stop: int) -> Self:
        own, runs = copy.copy(self), self._runs(start, stop)
        own._bits, own._before = self._bits[runs], self._before[runs.start : runs.stop + 1]
        own._first_row += 8 * _RUN_BYTES * runs.start
        return own

    def _runs(self, start: int, stop: int) -> slice:
        first = int(self._before.searchsorted(start, "right")) - 1
        return slice(first, int(self._before.searchsorted(stop)))


class Selected:
    """A source of the rows that were picked from another."""

    path = None
    skips_rows = True

    def __init__(self, source: Source, picks: Listed | Masked) -> None:
        self._source, self._picks, self._members = source, picks, (0, picks.count)
        self.shape, self.dtype = (picks.count, *source.shape[1:]), source.dtype
        self._row_bytes = row_bytes(self.shape, self.dtype)
        self._has_cheap_rows = source.overhead == 0
        piece_bytes = PIECE_BYTES if self._has_cheap_rows else SHUFFLED_PIECE_BYTES
        self._shuffled_rows = max(1, piece_bytes // (self._row_bytes + _NUMBER_BYTES))

    def __repr__(self) -> str:
        return f"<{self.shape[0]:,} rows of {self._source!r}>"

    @property
    def overhead(self) -> int:
        start, stop = self._members
        if start >= stop:
            return 0
        held = _NUMBER_BYTES + (0 if skips_rows(self._source) else self._row_bytes)
        total = held * longest_piece(self._source, *self._picks.span(start, stop))
        if not self._picks.is_rising:
            total += min(self._shuffled_rows, stop - start) * (self._row_bytes + _NUMBER_BYTES)
        return self._source.overhead + total

    def narrowed(self, start: int, stop: int) -> "Selected":
        if start >= stop:
            return self
        own = copy.copy(self)
        own._source = narrowed(self._source, *self._picks.span(start, stop))
        own._picks, own._members = self._picks.narrowed(start, stop), (start, stop)
        return own

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        if start >= stop or not self._picks.is_rising:
            return even_pieces(start, stop, self._shuffled_rows)
        pieces = self._source.pieces(*self._picks.span(start, stop))
        return list(pairwise(sorted({start, *(self._picks.before(end) for _, end in pieces)})))

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        for first, end in self.pieces(start, stop):
            self._gather(self._picks.numbers(first, end), out[first - start : end - start])

    def take(self, members: np.ndarray, out: np.ndarray) -> None:
        first = int(members[0])
        self._gather(self._picks.numbers(first, int(members[-1]) + 1)[members - first], out)

    def locate(self, row: int) -> str:
        number = int(self._picks.numbers(row, row + 1)[0])
        return f"row {number:,} before the selection, in {self._source.locate(number)}"

    def _gather(self, numbers: np.ndarray, out: np.ndarray) -> None:
        if self._picks.is_rising:
            self._gather_rising(numbers, out)
            return
        distinct, places = np.unique(numbers, return_inverse=True)
        rows = np.empty((len(distinct), *self.shape[1:]), self.dtype)
        self._gather_rising(distinct, rows)
        rows.take(places, axis=0, out=out, mode="clip")

    def _gather_rising(self, numbers: np.ndarray, out: np.ndarray) -> None:
        pieces = self._source.pieces(int(numbers[0]), int(numbers[-1]) + 1)
        cuts = {0, *numbers.searchsorted([end for _, end in pieces]).tolist()}
        if self._has_cheap_rows:
            is_far = (np.diff(numbers) - 1) * self._row_bytes > _GAP_BYTES
            cuts.update((np.flatnonzero(is_far) + 1).tolist())
        for first, end in pairwise(sorted(cuts)):
            take(self._source, numbers[first:end], out[first:end])


class RowNumbers:
    """What stands in for the ids of rows that have none."""

    path, overhead, dtype = None, 0, np.dtype(np.int64)

    def __init__(self, n_rows: int) -> None:
        self.shape = (n_rows,)

    def __repr__(self) -> str:
        return "row numbers"

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return even_pieces(start, stop, PIECE_BYTES // self.dtype.itemsize)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = 1
        out[:1] = start
        out.cumsum(out=out)

    def take(self, numbers: np.ndarray, out: np.ndarray) -> None:
        out[...] = numbers

    def locate(self, row: int) -> str:
        return ""
