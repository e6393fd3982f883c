"""Arrays that are spread over a job's workers as its rows are, and that any of them can read.

Calls that say "together" involve all the workers, which must make them in the same order.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from operator import or_
from typing import Any, TypeVar

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, Backend, pulse
from distgpu.runtime.block import Block
from distgpu.runtime.job import Tier
from distgpu.runtime.peers import Peers
from distgpu.runtime.shard import Shard

T = TypeVar("T")


class Shelf:
    """This worker's part of one array. Rows go by their numbers in the whole."""

    def __init__(self, backend: Backend, edges: np.ndarray, rank: int, array: Array) -> None:
        self._backend, self.edges, self.array = backend, edges, array
        self.own = range(edges[rank], edges[rank + 1])
        self.is_on_device = type(array) is backend.xp.ndarray

    def read(self, rows: range | Array) -> Array:
        """On the device, and perhaps a view."""
        return self._backend.asarray(self.array[self._places(rows)])

    def write(self, rows: range | Array, values: Array) -> None:
        self.array[self._places(rows)] = values if self.is_on_device else to_host(values)

    def _places(self, rows: range | Array) -> Any:
        first = self.own.start
        if isinstance(rows, range):
            return slice(rows.start - first, max(rows.start, rows.stop) - first)
        rows = self._backend.asarray(rows) if self.is_on_device else to_host(rows)
        return rows - first if first else rows


class Shelves:
    def __init__(self, shard: Shard, peers: Peers) -> None:
        self._shard, self._peers, self._backend = shard, peers, shard.backend
        lengths, rooms = zip(*peers.share((shard.plan.rows, shard.plan.scratch_bytes)), strict=True)
        self._edges = np.array(list(accumulate(lengths, initial=0)))
        self.room: int = min(rooms)
        """The bytes that an algorithm may use on its device, beside the shelves."""

    def new(self, row_shape: tuple[int, ...], dtype: Any, each: int = 1) -> Shelf:
        """Not yet written, with `each` rows for each of the job's."""
        shape, tier = (self._shard.plan.rows * each, *row_shape), self._shard.plan.tier
        if tier is Tier.DISK:
            with tempfile.TemporaryFile() as file:
                array: Array = np.memmap(file, dtype, shape=shape)
        else:
            array = (self._backend.xp if tier is Tier.DEVICE else np).empty(shape, dtype)
        return Shelf(self._backend, self._edges * each, self._peers.rank, array)

    def of_rows(self, function: Callable[[Block], Array]) -> Shelf:
        """Together, `function` of each block of the job's rows."""
        shelves: list[Shelf] = []

        def fill() -> None:
            for block in self._shard.blocks():
                values = block.run(function)
                if len(self._shard.spans) == 1 and self._may_keep(values):
                    shelves.append(Shelf(self._backend, self._edges, self._peers.rank, values))
                    return
                shelves[:] = shelves or [self.new(values.shape[1:], values.dtype)]
                shelves[0].write(range(block.start, block.start + len(block)), values)

        self._peers.fold(fill, lambda *_: None)
        return shelves[0]

    def _may_keep(self, values: Array) -> bool:
        return self._shard.plan.tier is Tier.DEVICE or values is self._shard.job.rows.data

    def holds_all(self, *shelves: Shelf) -> bool:
        """Whether this is the only worker, and has these on its device."""
        return self._peers.size == 1 and all(shelf.is_on_device for shelf in shelves)

    def batches(self, row_bytes: float) -> Iterator[range]:
        """This worker's rows, in runs that fit the room. Each worker gets as many, some empty."""
        start, stop = map(int, self._edges[self._peers.rank : self._peers.rank + 2])
        step = max(1, int(self.room / row_bytes))
        for first in range(start, start + int(np.diff(self._edges).max()), step):
            pulse.get()()
            yield range(min(first, stop), min(first + step, stop))

    def in_step(self, items: Iterable[T], idle: T) -> Iterator[T]:
        """Together, each worker's items, and then `idle` for as long as another has more."""
        iterator, end = iter(items), object()
        while True:
            item: Any = next(iterator, end)
            if not self._peers.fold(lambda: item is not end, or_):  # noqa: B023
                return
            pulse.get()()
            yield idle if item is end else item

    def take(self, rows: range | Array, *shelves: Shelf) -> list[Array]:
        """Together, any rows of some shelves that are spread alike. They may be views."""
        if self._peers.size == 1:
            return [shelf.read(rows) for shelf in shelves]
        rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else to_host(rows)
        parts, xp = _by_owner(rows, shelves[0].edges), self._backend.xp
        taken = [xp.empty((len(rows), *s.array.shape[1:]), s.array.dtype) for s in shelves]
        answers = self._peers.ask(
            [rows[part] for part in parts], lambda own: [to_host(s.read(own)) for s in shelves]
        )
        for part, answer in zip(parts, answers, strict=True):
            for out, values in zip(taken, answer, strict=True):
                out[self._backend.asarray(part)] = self._backend.asarray(values)
        return taken

    def exchange(self, shelf: Shelf, rows: Array, *fields: Array) -> Iterator[Sequence[Array]]:
        """Together, send records to the owners of their rows. Gives each sender's, if any."""
        if self._peers.size == 1:
            arrived: list[Any] = [(rows, *fields)]
        else:
            record = [to_host(field) for field in (rows, *fields)]
            parts = _by_owner(record[0], shelf.edges)
            arrived = self._peers.exchange([[field[part] for field in record] for part in parts])
        return (list(map(self._backend.asarray, part)) for part in arrived if len(part[0]))

    @contextmanager
    def editing(self, rows: Array, *shelves: Shelf) -> Iterator[tuple[Array, list[Array]]]:
        """Arrays on the device that hold some of this worker's rows, and each one's place there."""
        if all(shelf.is_on_device for shelf in shelves):
            first = shelves[0].own.start
            yield rows - first if first else rows, [shelf.array for shelf in shelves]
            return
        distinct, places = self._backend.xp.unique(rows, return_inverse=True)
        arrays = [shelf.read(distinct) for shelf in shelves]
        yield places, arrays
        for shelf, array in zip(shelves, arrays, strict=True):
            shelf.write(distinct, array)


def _by_owner(rows: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """For each worker, the positions of its rows among these."""
    owners = (np.searchsorted(edges, rows, side="right") - 1).astype(np.uint16)
    order = np.argsort(owners, kind="stable")
    cuts = np.searchsorted(owners[order], np.arange(len(edges)))
    return [order[start:stop] for start, stop in pairwise(cuts)]
