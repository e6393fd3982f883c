"""Bring runs of an input's rows to a device."""

from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import takewhile

import numpy as np

from distgpu.backend.arrays import copying
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend
from distgpu.runtime.inputs import Home, Input, load
from distgpu.runtime.memory import Plan


class Feed:
    """Rows that need no reading ahead: they are on the device, or are copied to it in one go."""

    def __init__(self, source: Input, backend: Backend) -> None:
        self._data, self._backend = source.data, backend

    def load(self, rows: range) -> Array:
        """Rows are numbered from the input's first."""
        whole = len(rows) == len(self._data)
        return load(self._data if whole else self._data[rows.start : rows.stop], self._backend)

    def rereads(self, rows: range) -> bool:
        """Whether these rows come from storage again each time."""
        return False

    def rest(self) -> None:
        pass

    def close(self) -> None:
        pass


class Stream(Feed):
    """Rows that threads read or copy into buffers. Those in `pinned` are read from storage once."""

    def __init__(self, source: Input, backend: Backend, plan: Plan, pinned: range) -> None:
        super().__init__(source, backend)
        self._is_lazy, self._pinned = source.home is Home.LAZY, pinned
        self._dtype = source.data.dtype if self._is_lazy else source.dtype
        self._copies: dict[range, tuple[np.ndarray, bool]] = {}
        self._readers, self._locks = ThreadPoolExecutor(plan.readers, "distgpu-read"), ExitStack()
        piece_rows, overhead, _ = source.reading()
        self._long_pieces = self._data.pieces() if overhead and piece_rows > plan.block_rows else []
        self._last: dict[range, np.ndarray] = {}
        self._can_lock = source.can_lock
        self._is_locked = bool(pinned) and self._can_lock and self._lock(source.data)

    def load(self, rows: range) -> Array:
        out = self.buffer(len(rows))
        self._backend.settle()
        return self.fill(out, rows)

    def rereads(self, rows: range) -> bool:
        return self._is_lazy and rows not in self._copies

    def rest(self) -> None:
        self._last.clear()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._locks.close()
        self._copies.clear()
        self._last.clear()

    def buffer(self, count: int) -> Array:
        return self._backend.xp.empty((count, *self._data.shape[1:]), self._dtype)

    def fill(self, buffer: Array, rows: range) -> Array:
        """Read rows into the start of a buffer. Any thread may, once the device is done with it."""
        out = buffer[: len(rows)]
        if self._is_locked:
            self._backend.upload(out, self._data[rows.start : rows.stop])
        elif self._can_lock or rows.start not in self._pinned or rows[-1] not in self._pinned:
            self._read(rows, out, self._backend)
        else:
            copy, is_locked = self._pinned_copy(rows)
            if is_locked:
                self._backend.upload(out, copy)
            else:
                self._backend.fill(out, *copying(copy), self._readers)
        return out

    def _pinned_copy(self, rows: range) -> tuple[np.ndarray, bool]:
        if rows not in self._copies:
            copy = np.empty((len(rows), *self._data.shape[1:]), self._dtype)
            self._read(rows, copy, get_backend("cpu"))
            self._copies[rows] = copy, self._lock(copy)
        return self._copies[rows]

    def _read(self, rows: range, out: Array, backend: Backend) -> None:
        if not self._is_lazy:
            backend.fill(out, *copying(self._data[rows.start : rows.stop]), self._readers)
        elif not self._long_pieces:
            self._data[rows.start : rows.stop].read_into(out, backend, self._readers)
        else:
            first = bisect_right(self._long_pieces, rows.start, key=lambda piece: piece.stop)
            for piece in takewhile(
                lambda piece: piece.start < rows.stop, self._long_pieces[first:]
            ):
                start, stop = max(rows.start, piece.start), min(rows.stop, piece.stop)
                pieces, read = copying(
                    self._decoded(piece)[start - piece.start : stop - piece.start]
                )
                backend.fill(
                    out[start - rows.start : stop - rows.start], pieces, read, self._readers
                )
                del read  # it holds the piece

    def _decoded(self, piece: range) -> np.ndarray:
        """The last piece is kept, or each of the blocks in it would decode all of it again."""
        if piece not in self._last:
            self._last.clear()
            rows = np.empty((len(piece), *self._data.shape[1:]), self._dtype)
            self._data[piece.start : piece.stop].read_into(rows, get_backend("cpu"), self._readers)
            self._last[piece] = rows
        return self._last[piece]

    def _lock(self, array: np.ndarray) -> bool:
        return self._locks.enter_context(self._backend.pinned(array))


def feed_for(source: Input, backend: Backend, plan: Plan, pinned: range = range(0)) -> Feed:
    is_copied = source.home is Home.HOST and backend.xp is not np and source.data.ndim > 1
    if source.home is Home.LAZY or (is_copied and (pinned or plan.block_rows < plan.rows)):
        return Stream(source, backend, plan, pinned)
    return Feed(source, backend)
