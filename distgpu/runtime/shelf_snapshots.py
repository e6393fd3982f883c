"""A worker's side of a snapshot that has shelves. `ShelfKeeper` answers it."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.arrays import PIECE_BYTES
from distgpu.backend.select import get_backend
from distgpu.runtime.chunk_writes import whole_chunks
from distgpu.runtime.job import DamagedError
from distgpu.runtime.peers import Peers
from distgpu.runtime.shelves import Shelf, runs

COPIES = 8
"""The most copies of a chunk that exist while it is stored."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    step: int
    """The most rows that a worker can move at a time."""


class KeptShelves:
    """Stores shelves in a snapshot, and restores them. All the workers call it together."""

    def __init__(
        self, shelves: Sequence[Shelf], room: int, peers: Peers, ask: Callable[..., Any]
    ) -> None:
        self._shelves, self._room, self._peers, self._ask = shelves, room, peers, ask
        self.size = sum(int(shelf.edges[-1]) * shelf.row_bytes for shelf in shelves)

    def store(self) -> int | None:
        """Returns their digest, or None if they could not be stored."""
        layouts = list(map(self._layout, self._shelves))
        targets = self._peers.once(lambda: self._ask("begin_snapshot", layouts))
        if targets is None:
            return None
        digest, fault = 0, ""
        for number, (shelf, target) in enumerate(zip(self._shelves, targets, strict=True)):
            step = target.chunk_rows if target else self._piece_rows(shelf)
            read = partial(_alone_on_host, shelf)
            for rows, (values,) in whole_chunks(self._peers, shelf.edges, step, read):
                digest += _digest(number, rows, values)
                try:
                    if target:
                        target.write(rows, values)
                    else:
                        self._ask("put_shelf", number, rows, values)
                except (OSError, ValueError) as error:
                    fault = str(error)
                    break
        if fault := self._peers.fold(lambda: fault, max):
            self._peers.once(lambda: self._ask("drop_snapshot", fault))
            return None
        return self._peers.fold(lambda: digest, add) % 2**64

    def restore(self, expected: int) -> None:
        digest = 0
        for number, shelf in enumerate(self._shelves):
            for rows in runs(shelf.own, self._piece_rows(shelf)):
                part = self._ask("kept_shelf", number, rows)
                try:
                    values = np.asarray(part)
                except (OSError, ValueError) as error:
                    raise DamagedError(str(error)) from None
                digest += _digest(number, rows, values)
                shelf.write(rows, values)
        if self._peers.fold(lambda: digest, add) % 2**64 != expected:
            raise DamagedError("its values are not those that were written")

    def _layout(self, shelf: Shelf) -> Layout:
        shape = int(shelf.edges[-1]), *shelf.array.shape[1:]
        return Layout(shape, shelf.array.dtype, self._piece_rows(shelf))

    def _piece_rows(self, shelf: Shelf) -> int:
        return max(1, min(self._room // COPIES, PIECE_BYTES) // shelf.row_bytes)


def _alone_on_host(shelf: Shelf, rows: range) -> list[np.ndarray]:
    return [shelf.on_host(rows)]


def _digest(number: int, rows: range, values: np.ndarray) -> int:
    """Digests of runs add up to the same, however the rows are cut."""
    position = (number << 56) + rows.start * (values.size // len(rows))
    return get_backend("cpu").digest(values, position)
