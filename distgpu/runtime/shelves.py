"""Arrays that are spread over a job's workers as its rows are, and that any of them can read.

Calls that say "together" involve all the workers, which must make them in the same order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, count, pairwise
from operator import or_
from typing import Any, TypeAlias, TypeVar

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, Backend, pulse
from distgpu.runtime.block import Block
from distgpu.runtime.disk import DiskArray
from distgpu.runtime.job import Tier
from distgpu.runtime.peers import Peers
from distgpu.runtime.shard import Shard

T = TypeVar("T")

RowResults: TypeAlias = Callable[[range], Sequence[Array]]
"""Gives per-row results, in new arrays, for a run of this worker's rows."""

SORTING_BYTES = 64
"""The bytes for each label of a batch, while they are sorted."""
INBOX_SHARE, EDITED_SHARE = 1 / 8, 1 / 32
"""Of the room: the records that reach a worker at once, and the rows of a shelf that they name."""


class Shelf:
    """This worker's part of one array. Rows go by their numbers in the whole."""

    def __init__(self, backend: Backend, edges: np.ndarray, rank: int, array: Array) -> None:
        self._backend, self.edges, self.array = backend, edges, array
        self.own = range(edges[rank], edges[rank + 1])
        self.row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        self.is_on_device = type(array) is backend.xp.ndarray

    def read(self, rows: range | Array) -> Array:
        """Some of this worker's rows, on the device. They may be a view."""
        return self._backend.asarray(self.array[self._places(rows)])

    def on_host(self, rows: range | Array) -> np.ndarray:
        return to_host(self.array[self._places(rows)])

    def write(self, rows: range | Array, values: Array) -> None:
        self.array[self._places(rows)] = (
            self._backend.asarray(values) if self.is_on_device else to_host(values)
        )

    def _places(self, rows: range | Array) -> Any:
        first = self.own.start
        if isinstance(rows, range):
            return slice(rows.start - first, max(rows.start, rows.stop) - first)
        rows = self._backend.asarray(rows) if self.is_on_device else to_host(rows)
        return rows - first if first else rows


class Shelves:
    """Makes a job's shelves, and moves their rows between the workers."""

    def __init__(self, shard: Shard, peers: Peers) -> None:
        self._shard, self._peers, self._backend = shard, peers, shard.backend
        lengths, rooms = zip(*peers.share((shard.plan.rows, shard.plan.scratch_bytes)), strict=True)
        self.edges = np.array(list(accumulate(lengths, initial=0)))
        """Where each worker's rows start, and where the last one's end."""
        self.own = range(self.edges[peers.rank], self.edges[peers.rank + 1])
        self.room: int = min(rooms)
        """The bytes that an algorithm may use on its device, beside the shelves."""

    def new(self, row_shape: tuple[int, ...], dtype: Any, each: int = 1) -> Shelf:
        """An empty shelf, with `each` rows for each of the job's."""
        makers: dict[Tier, Any] = {
            Tier.DEVICE: self._backend.xp.empty,
            Tier.HOST: np.empty,
            Tier.DISK: DiskArray,
        }
        array = makers[self._shard.plan.tier]((len(self.own) * each, *row_shape), dtype)
        return Shelf(self._backend, self.edges * each, self._peers.rank, array)

    def of_rows(self, function: Callable[[Block], Array]) -> Shelf:
        """Together, `function` of each block of the job's rows. It is not for changing.

        Unless the job's `Shelving` says that this changes them, they keep their stored type.
        """
        shard, plan, job = self._shard, self._shard.plan, self._shard.job
        is_changed = job.work.shelving and job.work.shelving.changes_rows
        dtype = job.precision.dtype if is_changed else job.rows.dtype

        def around(array: Array) -> Shelf:
            return Shelf(self._backend, self.edges, self._peers.rank, array)

        shelf = around(job.rows.data) if plan.borrows_rows else None

        def fill() -> None:
            nonlocal shelf
            for block in shard.blocks():
                values = block.run(function)
                if plan.borrows_rows:
                    continue
                if len(shard.spans) == 1 and plan.tier is Tier.DEVICE:
                    shelf = around(values.astype(dtype, copy=False))
                else:
                    shelf = shelf or self.new(values.shape[1:], dtype)
                    shelf.write(range(block.start, block.start + len(block)), values)

        self._peers.run(fill)
        shard.rest()
        assert shelf is not None
        return shelf

    def holds_all(self, *shelves: Shelf) -> bool:
        """Whether this is the only worker, and has these on its device."""
        return self._peers.size == 1 and all(shelf.is_on_device for shelf in shelves)

    def batches(self, row_bytes: float) -> Iterator[range]:
        """This worker's rows, in runs that fit the room. Each worker gets as many, some empty."""
        start, stop = self.own.start, self.own.stop
        step = max(1, int(self.room / row_bytes))
        for first in range(start, start + int(np.diff(self.edges).max()), step):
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
        backend, rows = self._backend, rows if isinstance(rows, range) else to_host(rows)
        parts = _by_owner(rows, shelves[0].edges)
        questions = [rows[part] for part in parts]
        answers = self._peers.ask(questions, lambda own: [s.on_host(own) for s in shelves])
        taken = [backend.xp.empty((len(rows), *s.array.shape[1:]), s.array.dtype) for s in shelves]
        for part, wanted, answer in zip(parts, questions, answers, strict=True):
            if len(wanted):
                places = part if isinstance(part, slice) else backend.asarray(part)
                # This worker's own rows do not pass through the host.
                arrays = answer or (shelf.read(wanted) for shelf in shelves)
                for out, values in zip(taken, arrays, strict=True):
                    out[places] = backend.asarray(values)
        return taken

    def exchange(self, shelf: Shelf, rows: Array, *fields: Array) -> Iterator[Sequence[Array]]:
        """Together, send records to the owners of their rows. Gives all that arrive, in parts."""
        arrivals = self._sent(shelf, rows, *fields) if self._peers.size > 1 else [(rows, *fields)]
        for arrived in arrivals:
            if not len(arrived[0]):
                continue
            record = list(map(self._backend.asarray, arrived))
            if shelf.is_on_device:
                yield record
                continue
            # `editing` copies the rows that a part names, and near ones are quicker to reach.
            order = record[0].argsort()
            step = max(1, int(self.room * EDITED_SHARE / shelf.row_bytes))
            for run in runs(range(len(order)), step):
                yield [field[order[run.start : run.stop]] for field in record]

    def _sent(self, shelf: Shelf, *record: Array) -> Iterator[Sequence[np.ndarray]]:
        record = tuple(map(to_host, record))
        parts = _by_owner(record[0], shelf.edges)
        # Many may have records for one, so each sends it only its share of an inbox in a turn.
        record_bytes = sum(math.prod(field.shape[1:]) * field.itemsize for field in record)
        step = max(1, int(self.room * INBOX_SHARE / self._peers.size / record_bytes))
        for stop in count(step, step):
            has_more = any(len(part) > stop for part in parts)
            cuts = (part[stop - step : stop] for part in parts)
            arrived = self._peers.exchange([(has_more, [f[cut] for f in record]) for cut in cuts])
            yield from (fields for _, fields in arrived)
            if not any(more for more, _ in arrived):
                return

    def sorting(
        self, batches: Sequence[range], labels_of: Callable[[range], Array], n_labels: int
    ) -> tuple[np.ndarray, Iterator[tuple[range, Array]]]:
        """Together, a stable sort of all the workers' int32 labels, which are read twice.

        Returns where each label's run starts and the last ends, and each batch with the places of
        its labels. `batches` are those of `batches`.
        """
        xp, counted = self._backend.xp, partial(self._backend.count_labels, n_clusters=n_labels)
        counts = np.array(self._peers.share(sum(counted(labels_of(own)) for own in batches if own)))
        edges = np.append(0, counts.sum(axis=0).cumsum())

        def placed(filled: np.ndarray) -> Iterator[tuple[range, Array]]:
            for own in batches:
                labels = labels_of(own)
                order, added = xp.argsort(labels, kind="stable"), counted(labels)
                shifts, places = xp.asarray(filled - (added.cumsum() - added)), xp.empty_like(order)
                places[order] = xp.arange(len(labels)) + shifts[labels[order]]
                filled = filled + added
                yield own, places

        return edges, placed(edges[:-1] + counts[: self._peers.rank].sum(axis=0))

    def put(self, rows: Array, *written: tuple[Shelf, Array]) -> None:
        """Together, write any rows of some shelves that are spread alike."""
        shelves, values = zip(*written, strict=True)
        for arrived, *fields in self.exchange(shelves[0], rows, *values):
            for shelf, field in zip(shelves, fields, strict=True):
                shelf.write(arrived, field)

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


def runs(rows: range, step: int) -> Iterator[range]:
    for first in range(0, len(rows), step):
        pulse.get()()
        yield rows[first : first + step]


def results_on_host(function: RowResults, rows: range) -> list[np.ndarray]:
    return list(map(to_host, function(rows)))


def _by_owner(rows: range | np.ndarray, edges: np.ndarray) -> list[Any]:
    """For each worker, the positions of its rows among these: a slice, if they are a range."""
    if isinstance(rows, range):
        return [slice(*ends) for ends in pairwise((edges - rows.start).clip(0, len(rows)).tolist())]
    owners = (np.searchsorted(edges, rows, side="right") - 1).astype(np.uint16)
    order = np.argsort(owners, kind="stable")
    cuts = np.searchsorted(owners[order], np.arange(len(edges)))
    return [order[start:stop] for start, stop in pairwise(cuts)]
