"""One worker's rows, as blocks that stay on its device or stream through it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import pairwise

import numpy as np

from distgpu.backend.arrays import pieces_of
from distgpu.backend.protocol import Array, Backend, pulse
from distgpu.backend.select import backend_holding
from distgpu.runtime.block import Block
from distgpu.runtime.dataset import Dataset
from distgpu.runtime.feed import Stream, feed_for
from distgpu.runtime.inputs import Input, widened
from distgpu.runtime.job import Job
from distgpu.runtime.memory import Plan

WEIGHT_POSITION, COMPANION_SPACING = 1 << 62, 1 << 56
"""Where weights start in a digest, beyond any row. Each companion starts a little further on."""


class Shard:
    """With `digesting`, each block is hashed as it is first loaded."""

    def __init__(self, job: Job, backend: Backend, plan: Plan, digesting: bool) -> None:
        self.job, self.backend, self.plan, self._digesting = job, backend, plan, digesting
        self.spans = _spans(plan, job.rows.first_row)
        """Each block's rows, counted from this shard's first."""
        self.resident: list[Block] = []
        pinned = range(plan.resident_rows, plan.resident_rows + plan.pinned_rows)
        self._rows = feed_for(job.rows, backend, plan, pinned)
        self._weights = job.weights and feed_for(job.weights, backend, plan)
        self._digests: dict[range, int] = {}
        self.chunk_digests = Counter[int]()
        """Of the rows behind each chunk of results, as far as they have been read."""
        self._buffers: list[Array] = [(), ()]
        self._reader: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._reader:
            self._reader.shutdown(cancel_futures=True)
        self._rows.close()
        if self._weights:
            self._weights.close()
        self.resident.clear()
        self._buffers.clear()

    def rest(self) -> None:
        """Give up what streaming holds, until the next pass."""
        self._buffers = [(), ()]
        self._rows.rest()

    def blocks(self, is_wanted: Callable[[range], bool] = bool) -> Iterator[Block]:
        """The resident blocks and the wanted streamed ones, in row order.

        The next streamed one arrives while this one is in use.
        """
        go_on = pulse.get()
        for span in self.spans[len(self.resident) :]:
            if span.start < self.plan.resident_rows:
                self.resident.append(self._block(span, self._rows.load(span), stays=True))
        streamed = list(filter(is_wanted, self.spans[len(self.resident) :]))
        overlaps = len(self.spans) > 1 and isinstance(self._rows, Stream)
        coming = self._read_ahead(streamed, 0) if overlaps else None
        for block in self.resident:
            go_on()
            yield block
        for index, span in enumerate(streamed):
            go_on()
            values = coming.result() if coming else self._rows.load(span)
            coming = coming and self._read_ahead(streamed, index + 1)
            yield self._block(span, values, stays=False)

    def weights(self, index: int) -> Array | None:
        """A block's weights, without its rows."""
        if index < len(self.resident):
            return self.resident[index].weights
        return self._load_weights(self.spans[index])

    def digest(self) -> int:
        """Of its rows, weights and companions. The workers' add up to the same, however many."""
        if len(self._digests) < len(self.spans):
            for _ in self.blocks():
                pass
        companions = (
            _digest_of(source, WEIGHT_POSITION + number * COMPANION_SPACING)
            for number, source in enumerate(self.job.companions, 1)
        )
        return sum(self._digests.values()) + sum(companions)

    def _read_ahead(self, spans: list[range], index: int) -> Future[Array] | None:
        if index == len(spans):
            return None
        assert isinstance(self._rows, Stream)
        if self._reader is None:
            self._reader = ThreadPoolExecutor(1, "distgpu-ahead")
        if len(self._buffers[odd := index % 2]) < len(spans[index]):
            self._buffers[odd] = ()
            self._buffers[odd] = self._rows.buffer(max(map(len, spans[odd::2])))
        self.backend.settle()
        buffer = self._buffers[odd]
        return self._reader.submit(copy_context().run, self._rows.fill, buffer, spans[index])

    def _block(self, span: range, values: Array, stays: bool) -> Block:
        job, origin = self.job, self.job.rows.origin(span.start)
        values, weights = widened(values), self._load_weights(span)
        is_reread = not stays and job.work.rounds > 1 and self._rows.rereads(span)
        if is_reread or (self._digesting and span not in self._digests):
            self._record(span, values, weights)
        return Block.of(job, self.backend, origin, values, weights, {} if stays else None)

    def _load_weights(self, span: range) -> Array | None:
        if self._weights is None or self.job.weights is None:
            return None
        origin, weights = self.job.weights.origin(span.start), widened(self._weights.load(span))
        weights = weights if weights.itemsize >= 4 else weights.astype(np.float32)
        origin.require_finite(self.backend, weights)
        if weights.min() < 0:
            origin.refuse(int((weights < 0).argmax()), "a negative value")
        return weights

    def _record(self, span: range, values: Array, weights: Array | None) -> None:
        digest, step, first = self.backend.digest, self.plan.chunk_rows, self.job.rows.first_row
        by_chunk, width = {}, values.shape[1]
        for chunk in range(span.start // step, span[-1] // step + 1):
            start, stop = max(span.start, chunk * step), (chunk + 1) * step
            part = values[start - span.start : stop - span.start]
            by_chunk[chunk] = digest(part, (first + start) * width)
        total = sum(by_chunk.values())
        if weights is not None:
            total += digest(weights, WEIGHT_POSITION + first + span.start)
        if span not in self._digests:
            self.chunk_digests.update(by_chunk)
        if self._digests.setdefault(span, total) != total:
            raise changed(self.job.rows)


def _digest_of(source: Input, position: int) -> int:
    total, width = 0, math.prod(source.shape[1:])
    if isinstance(source.data, Dataset):
        pieces = source.data.pieces()
    else:
        spans = pieces_of(0, source.shape[0], width * source.dtype.itemsize)
        pieces = [range(*span) for span in spans]
    for piece in pieces:
        pulse.get()()
        values = (part := source.part(piece)).in_memory()
        backend, first = backend_holding(values), position + part.first_row * width
        total += backend.digest(backend.xp.ascontiguousarray(values), first)
    return total


def changed(rows: Input) -> ValueError:
    return ValueError(
        f"{rows.name} or its weights changed while the job was reading them, or since. Write "
        "them to files that nothing else changes, and run it again."
    )


def _spans(plan: Plan, first_row: int) -> list[range]:
    """Streamed blocks end at multiples of their length, where the storage's chunks tend to."""
    step, resident = plan.block_rows, plan.resident_rows
    if plan.rows <= step and resident in (0, plan.rows):
        return [range(plan.rows)]
    aligned = range(resident + -(first_row + resident) % step, plan.rows, step)
    edges = {*range(0, resident, step), resident, *aligned, plan.rows}
    return [range(*ends) for ends in pairwise(sorted(edges))]
