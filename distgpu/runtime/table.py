"""What an algorithm sees of its rows, wherever they are."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, reduce
from itertools import accumulate, chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array
from distgpu.runtime.block import Block
from distgpu.runtime.columns import Columns, RowFunction
from distgpu.runtime.inputs import as_input
from distgpu.runtime.job import Job, OutgrownError, Work
from distgpu.runtime.peers import Peers, cached_together
from distgpu.runtime.shard import Shard
from distgpu.runtime.shelf_snapshots import KeptShelves
from distgpu.runtime.shelves import RowResults, Shelf, Shelves
from distgpu.runtime.snapshots import Keeper, Snapshots, State

T = TypeVar("T")

TAKES_A_BLOCK = 4
"""Rows are taken from a block in so many parts, since each is copied several times."""

_copiers = ThreadPoolExecutor(4, "distgpu-copy")


class Table:
    """Every worker of a job runs its whole algorithm, on a table that holds that worker's rows.

    How the rows are cut depends on the cluster and its memory, so a fold must combine to the same
    bits however they are cut: by integer sums, maxima or concatenation.
    """

    def __init__(
        self, shard: Shard, n_rows: int, peers: Peers, keeper: Keeper, run_aside: Callable[..., Any]
    ) -> None:
        job = shard.job
        self.backend, self.metric, self.precision = shard.backend, job.metric, job.precision
        self.n_rows, self.width, self.work = n_rows, job.rows.shape[1], job.work
        self.weighted, self.peers = job.weights is not None, peers
        self._shard, self._keeper, self._run_aside = shard, keeper, run_aside
        self._columns: Columns | None = None

    @property
    def resident(self) -> list[Block]:
        """This worker's blocks that stay on its device, once they have been read."""
        return self._shard.resident

    @cached_together
    def shelves(self) -> Shelves:
        return Shelves(self._shard, self.peers)

    @cached_property
    def _snapshots(self) -> Snapshots:
        return Snapshots(self._shard, self.peers, self._keeper)

    def aside(
        self, rows: Array, metric: Metric, work: Work, algorithm: "Algorithm", *args: Any
    ) -> Any:
        """The value of another algorithm on some rows of this device, in the shelves' room."""
        job = Job(as_input(rows, "sample"), metric, self.precision, work)
        return self._run_aside(job, self.backend, self.shelves.room - rows.nbytes, algorithm, *args)

    @property
    def is_in_process(self) -> bool:
        """Whether `ask` is a plain call, which copies nothing."""
        return self._keeper.is_in_process

    @property
    def snapshot_share(self) -> float:
        return self._keeper.share

    def pieces(self, runs: Sequence[tuple[int, int]], longest: int) -> Iterator[Block]:
        """This worker's part of some runs of rows. A streamed block outside them is not read."""

        def within(first: int, count: int) -> list[range]:
            cuts = (range(max(start - first, 0), min(stop - first, count)) for start, stop in runs)
            return [cut for cut in cuts if cut]

        first_row = self._shard.job.rows.first_row
        for block in self._shard.blocks(lambda own: bool(within(first_row + own.start, len(own)))):
            for cut in within(block.start, len(block)):
                yield from (
                    block.part(cut[row : row + longest]) for row in range(0, len(cut), longest)
                )

    def companions(self, rows: range) -> list[Array]:
        """The job's companions for some of this worker's rows, on its device. Ids are int64."""
        job, first = self._shard.job, self._shard.job.rows.first_row
        parts = (
            given.part(range(rows.start - first, rows.stop - first)) for given in job.companions
        )
        arrays = (self.backend.asarray(part.in_memory()) for part in parts)
        return [a.astype(np.int64, copy=False) if a.dtype.kind in "biu" else a for a in arrays]

    def each(self, function: Callable[..., T], *args: Any) -> Iterator[T]:
        """`function(block, *args)` for each of this worker's blocks."""
        return (block.run(function, *args) for block in self._shard.blocks())

    def fold(self, function: Callable[..., T], combine: Callable[[T, T], T], *args: Any) -> T:
        """Combine `function(block, *args)` of every block of every worker, in row order."""
        return self.peers.fold(lambda: reduce(combine, self.each(function, *args)), combine)

    def peek(self, function: Callable[..., None], *args: Any) -> None:
        """Call `function(block, *args)` on each worker's first block."""
        self.peers.run(lambda: next(self.each(function, *args)))

    def map(self, function: RowFunction, model: Array) -> Columns:
        """Per-row results. The plan has room for one set: asking again for the last one is free."""
        last = self._columns
        if last is None or last.function is not function or last.model is not model:
            self._columns = last = None
            self._columns = last = Columns(self._shard, self.peers, function, model)
        return last

    def with_rows(self, ids: np.ndarray, function: Callable[[Array], T]) -> T:
        """`function` of the rows with these ascending numbers, as the metric sees them.

        One worker gathers the rows and calls it.
        """
        taken = (part for parts in self.each(_take, ids) for part in parts)
        if self.peers.rank:
            self.peers.collect(list(map(to_host, taken)))
            return self.peers.broadcast(None)
        rows, end = self.backend.xp.empty((len(ids), self.width), self.precision.dtype), 0
        for part in chain(taken, chain.from_iterable(self.peers.collect([]))):
            rows[end : end + len(part)] = self.backend.asarray(part)
            end += len(part)
        return self.peers.broadcast(function(rows))

    def join(self, parts: Sequence[np.ndarray], out: Array) -> None:
        """Copy host arrays, end to end, into one on the device that has settled."""
        starts = accumulate(map(len, parts), initial=0)
        by_start = {start: part for start, part in zip(starts, parts, strict=False) if len(part)}
        if pieces := [(start, start + len(part)) for start, part in by_start.items()]:
            self.backend.fill(
                out, pieces, lambda start, _, to: np.copyto(to, by_start[start]), _copiers
            )

    def iterate(
        self,
        kind: type[State],
        start: Callable[[], State],
        step: Callable[[State], State],
        verify: Callable[[State], State] | None = None,
        shelves: Sequence[Shelf] = (),
    ) -> State:
        """Call `step` until its state is `done`, from `start()` or from the last snapshot.

        `kind` is a named tuple of arrays and numbers, which must hold all that the remaining
        steps depend on. Steps must not change it in place. They may run loops of other kinds.

        The rows are first hashed, to tell whose snapshot applies. A loop that cannot afford that
        pass gives `verify`, which takes a snapshot's state and returns the one to go on from.

        `shelves` are part of the state, and steps do change those in place.
        """
        kept = KeptShelves(shelves, self.shelves.room, self.peers, self.ask) if shelves else None
        return self._snapshots.iterate(kind, start, step, verify, kept)

    def end_pass(self) -> None:
        """After a job's only pass: refuse rows that differ from an earlier attempt's, and give up
        what reading them took."""
        self._snapshots.recall(hashes=True)
        self._shard.rest()

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of the job's `caller`, in the calling process."""
        return self._keeper.ask(method, *args)

    def require(self, work: Work) -> None:
        """Have the job planned again if the data calls for a larger model than was stated."""
        if work.model_bytes > self.work.model_bytes + self._shard.plan.spare_bytes:
            raise OutgrownError(work)


Algorithm: TypeAlias = Callable[..., tuple[Any, Columns | None]]
"""Takes a table and arguments. Returns a value of host arrays, and perhaps per-row results."""
ShelvedCall: TypeAlias = Callable[[Table], tuple[Any, RowResults]]
"""An algorithm with its arguments, whose per-row results come from its shelves."""


def _take(block: Block, ids: np.ndarray) -> Iterator[Array]:
    first, end = np.searchsorted(ids, [block.start, block.start + len(block)])
    for own in np.array_split(ids[first:end] - block.start, TAKES_A_BLOCK):
        if len(own):
            yield block.rows.take(block.backend.asarray(own)).dense()
