"""Per-row results of one worker's rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Home
from distgpu.runtime.peers import Peers
from distgpu.runtime.shard import Shard

T = TypeVar("T")

RowFunction: TypeAlias = Callable[[Block, Array], Sequence[Array]]
"""Gives per-row arrays from a block and a model. It must pickle, and depend on those alone."""


class Columns:
    """Per-row results. If the plan has no room to keep them, each read computes them again."""

    def __init__(self, shard: Shard, peers: Peers, function: RowFunction, model: Array) -> None:
        self._shard, self._peers, self.function, self.model = shard, peers, function, model
        self.arrays: Sequence[Array] | None = None
        peers.run(self._compute if shard.plan.keeps_results else lambda: None)

    def fold(self, function: Callable[..., T], combine: Callable[[T, T], T]) -> T:
        """Combine `function(weights, *arrays)` of every block of every worker."""
        return self._peers.fold(
            lambda: reduce(combine, (function(*part) for part in self._parts())), combine
        )

    def _compute(self) -> None:
        shard = self._shard
        if len(shard.spans) == 1:
            (self.arrays,) = (block.run(self.function, self.model) for block in shard.blocks())
            return
        stays = shard.job.rows.home is Home.DEVICE
        arrays: list[Array] = []
        xp: Any = shard.backend.xp if stays else np
        for span, block in zip(shard.spans, shard.blocks(), strict=True):
            parts = block.run(self.function, self.model)
            arrays = arrays or [xp.empty((shard.plan.rows, *p.shape[1:]), p.dtype) for p in parts]
            shard.backend.settle()
            for array, part in zip(arrays, parts, strict=True):
                array[span.start : span.stop] = part if stays else shard.backend.download(part)
        self.arrays = arrays

    def _parts(self) -> Iterator[tuple[Array, ...]]:
        shard = self._shard
        if self.arrays is None:
            for block in shard.blocks():
                yield block.weights, *block.run(self.function, self.model)
            return
        for index, span in enumerate(shard.spans):
            parts = (shard.backend.asarray(array[span.start : span.stop]) for array in self.arrays)
            yield shard.weights(index), *parts
