"""A seeded sample of an input's rows, as an input of its own."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import pieces_of, to_host
from distgpu.backend.protocol import DIGEST_FACTORS, Array
from distgpu.backend.select import backend_holding
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.inputs import Home, Input, is_dask
from distgpu.runtime.settings import memory_limit

DRAWING_BYTES = 64
COPIED_SHARE = 1 / 4
"""Of the memory limit. A larger sample of an array is read from that array as it is needed."""


class Sample(NamedTuple):
    """One row from each of `size` equal runs, so that any part of it can be drawn by itself."""

    n_rows: int
    size: int
    seed: int

    def numbers(self, part: range, xp: ModuleType = np) -> Array:
        """The rising row numbers of some of its members."""
        runs = xp.arange(part.start, part.stop + 1)
        length, longer = divmod(self.n_rows, self.size)
        edges = runs * length + runs * longer // self.size
        (start,) = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        spread, *mixers = map(np.uint64, DIGEST_FACTORS)
        bits = (runs[:-1].astype(np.uint64) + start) * spread
        for mixer in mixers:
            bits = (bits ^ bits >> np.uint64(31)) * mixer
        return edges[:-1] + (bits >> np.uint64(16)).astype(np.int64) % (edges[1:] - edges[:-1])

    def number(self, member: int) -> int:
        return int(self.numbers(range(member, member + 1))[0])

    def before(self, row: int) -> int:
        """How many members come before a row."""
        run = min(((row + 1) * self.size - 1) // self.n_rows, self.size - 1)
        return run + (self.number(run) < row)


def sampled(rows: Input, sample: Sample) -> Input:
    """The sample's rows. Errors name them by their numbers in the whole input."""
    if sample.size == sample.n_rows:
        return rows
    data, home, everything = rows.data, rows.home, range(sample.size)
    if is_dask(data):
        numbers, edges = sample.numbers(everything), np.cumsum([0, *data.chunks[0]]).tolist()
        chunks = tuple(np.diff(numbers.searchsorted(edges)).tolist()), data.chunks[1]
        data = rows.checked().map_blocks(_pick, sample, chunks=chunks, meta=data._meta)
    elif home is Home.LAZY or copied_bytes(rows, sample.size) == 0:
        data, home = _SampledRows(_Picks(data, 0, sample)), Home.LAZY
    else:
        data = data.take(sample.numbers(everything, backend_holding(data).xp), axis=0)
    return Input(rows.name, data, home, numbering=sample.number)


def copied_bytes(rows: Input, size: int) -> int:
    """What a sample of so many rows takes of memory."""
    copied = size * rows.shape[1] * rows.data.dtype.itemsize
    is_copied = rows.home is not Home.LAZY and size < rows.shape[0]
    return copied if is_copied and copied <= memory_limit() * COPIED_SHARE else 0


def _pick(chunk: Array, sample: Sample, block_info: Any) -> Array:
    start, stop = block_info[0]["array-location"][0]
    return to_host(chunk)[sample.numbers(range(*map(sample.before, (start, stop)))) - start]


class _Picks:
    """The source of a sample's rows. `data` is an array or a Dataset, from row `first` on."""

    path = None

    def __init__(self, data: Any, first: int, sample: Sample) -> None:
        self.shape, self.dtype = (sample.size, data.shape[1]), data.dtype
        self._data, self._first, self._sample = data, first, sample
        self._row_bytes = data.shape[1] * data.dtype.itemsize

    def __repr__(self) -> str:
        return f"a sample of {self._data!r}" if isinstance(self._data, Dataset) else "a sample"

    def narrowed(self, members: range) -> "_Picks":
        first, part = self._spanning(members)
        return _Picks(part, first, self._sample)

    @property
    def overhead(self) -> int:
        if not isinstance(self._data, Dataset):
            return 0
        piece_rows, overhead, _ = self._data.reading()
        picked = self._sample.before(min(piece_rows, self._sample.n_rows - 1)) + 2
        return overhead + piece_rows * self._row_bytes + picked * (self._row_bytes + DRAWING_BYTES)

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        if not isinstance(self._data, Dataset):
            return pieces_of(start, stop, self._row_bytes)
        first, part = self._spanning(range(start, stop))
        ends = sorted({self._sample.before(first + piece.stop) for piece in part.pieces()})
        return list(zip([start, *ends], ends, strict=False))

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        for begin, end in self.pieces(start, stop):
            first, part = self._spanning(members := range(begin, end))
            part = part.read_here() if isinstance(part, Dataset) else part
            out[begin - start : end - start] = to_host(part[self._sample.numbers(members) - first])

    def locate(self, row: int) -> str:
        is_stored = isinstance(self._data, Dataset)
        return self._data.locate(self._sample.number(row) - self._first) if is_stored else ""

    def _spanning(self, members: range) -> tuple[int, Any]:
        first, last = map(self._sample.number, (members[0], members[-1]))
        return first, self._data[first - self._first : last + 1 - self._first]


class _SampledRows(Dataset):
    """A slice carries only its own part of an array."""

    _source: _Picks

    def __getitem__(self, rows: slice) -> "_SampledRows":
        own = self._rows[rows]
        return _SampledRows(self._source.narrowed(own) if own else self._source, own)
