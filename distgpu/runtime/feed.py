"""Bring runs of an input's rows to a device."""

from contextlib import ExitStack

import numpy as np

from distgpu.backend.arrays import pieces_of
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import get_backend
from distgpu.runtime.inputs import Home, Input, load


class Feed:
    """Rows are numbered from the input's first. Those in `pinned` are read from storage once."""

    def __init__(self, source: Input, backend: Backend, readers: int, pinned: range) -> None:
        self._data, self._backend, self._readers = source.data, backend, readers
        self._is_lazy, self._pinned = source.home is Home.LAZY, pinned
        self._dtype = source.data.dtype if self._is_lazy else source.dtype
        self._copies: dict[range, tuple[np.ndarray, bool]] = {}
        self._locks = ExitStack()
        self._is_locked = bool(
            pinned and source.can_lock and self._locks.enter_context(backend.pinned(source.data))
        )
        self.is_at_hand = source.home is Home.DEVICE or (backend.xp is np and not self._is_lazy)
        """If so there is no read or copy to overlap with other work, and `fill` is not for use."""

    def close(self) -> None:
        self._locks.close()
        self._copies.clear()

    def load(self, rows: range) -> Array:
        if not self._is_lazy:
            whole = len(rows) == len(self._data)
            return load(self._data if whole else self._data[rows.start : rows.stop], self._backend)
        out = self.buffer(len(rows))
        self._backend.settle()
        return self.fill(out, rows)

    def buffer(self, count: int) -> Array:
        return self._backend.xp.empty((count, *self._data.shape[1:]), self._dtype)

    def fill(self, buffer: Array, rows: range) -> Array:
        """May be called from another thread, once the buffer has settled."""
        out, part = buffer[: len(rows)], self._data[rows.start : rows.stop]
        is_locked = self._is_locked
        if self._is_lazy:
            if rows.stop > self._pinned.stop or rows.start < self._pinned.start:
                part.read_into(out, self._backend, self._readers)
                return out
            if rows not in self._copies:
                copy = np.empty(out.shape, out.dtype)
                part.read_into(copy, get_backend("cpu"), self._readers)
                self._copies[rows] = copy, self._locks.enter_context(self._backend.pinned(copy))
            part, is_locked = self._copies[rows]
        if is_locked:
            self._backend.upload(out, part)
        else:
            pieces = pieces_of(0, len(out), out.nbytes // len(out))
            self._backend.fill(
                out, pieces, lambda start, stop, to: np.copyto(to, part[start:stop]), self._readers
            )
        return out

    def rereads(self, rows: range) -> bool:
        return self._is_lazy and rows not in self._copies
