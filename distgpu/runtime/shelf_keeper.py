"""The keeper of a job whose snapshots have shelves: in its checkpoint, or if small, here."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from distgpu.runtime.dataset import Dataset
from distgpu.runtime.job import Job
from distgpu.runtime.keeper import JobKeeper
from distgpu.runtime.shelf_snapshots import Layout
from distgpu.runtime.snapshots import SHELVES, Snapshot, keeping_seconds

if TYPE_CHECKING:
    from distgpu.formats.saved import ResultWriter, RowTarget
    from distgpu.runtime.checkpoint import Checkpoint

CLIENT_BYTES = 128 << 20
"""Shelves up to this size count as a model. While a snapshot arrives, the client has two."""


class _DroppedError(Exception):
    """Leaves a save unpublished."""


class ShelfKeeper(JobKeeper):
    """Answers `KeptShelves` in the calling process. Close it when the job ends."""

    def __init__(
        self, job: Job, checkpoint: "Checkpoint | None" = None, caller: Any = None
    ) -> None:
        super().__init__(job, checkpoint, caller)
        self._draft: Snapshot = {}
        self._saving = ExitStack()
        self._writer: ResultWriter | None = None

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args) if hasattr(self, method) else super().ask(method, *args)

    def recall(self, digest: int | None) -> Snapshot:
        self.close()  # the last attempt may have begun a snapshot
        return {loop: state for loop, state in super().recall(digest).items() if loop != SHELVES}

    def rows_digest(self) -> int | None:
        return self._digest

    def shelving_seconds(self, size: int, workers: int, is_in_process: bool) -> float:
        """What keeping shelves is taken to cost, or infinity if there is nowhere to."""
        if self._checkpoint:
            return keeping_seconds(size // workers)
        # A copy in the job's own process would break its limit, and be lost with it.
        return math.inf if is_in_process or size > CLIENT_BYTES else keeping_seconds(size)

    def begin_snapshot(self, layouts: Sequence[Layout]) -> "list[RowTarget | None] | None":
        """For each shelf, where the workers write it, or None if they send it here."""
        self.close()
        if not self._checkpoint:
            arrays = (np.empty(shape, dtype) for shape, dtype, _ in layouts)
            self._draft[SHELVES] = {str(number): array for number, array in enumerate(arrays)}
            return [None] * len(layouts)
        try:
            writing = self._checkpoint.writing(self._digest, self._draft)
            self._writer = writer = self._saving.enter_context(writing)
            return [writer.target(f"{SHELVES}_{n}", *layout) for n, layout in enumerate(layouts)]
        except (OSError, ValueError) as error:
            self.drop_snapshot(str(error))
            return None

    def put_shelf(self, number: int, rows: range, values: np.ndarray) -> None:
        self._draft[SHELVES][str(number)][rows.start : rows.stop] = values

    def keep(self, snapshot: Snapshot) -> None:
        """Keep a snapshot, with the shelves that have arrived since `begin_snapshot`."""
        self._draft |= snapshot
        if self._checkpoint and self._writer:
            try:
                self._saving.close()
                self._draft[SHELVES] = self._checkpoint.shelves_in(self._writer.saved)
            except (OSError, ValueError) as error:
                return self.drop_snapshot(str(error))
        if SHELVES in self._draft:
            self._hold(self._draft)
        else:
            super().keep(snapshot)
        return self.close()

    def drop_snapshot(self, fault: str) -> None:
        assert self._checkpoint is not None
        self.close()
        self._checkpoint.warn_unwritten(fault)

    def kept_shelf(self, number: int, rows: range) -> np.ndarray | Dataset:
        return self._latest[SHELVES][str(number)][rows.start : rows.stop]

    def close(self) -> None:
        """Drop any snapshot that is not yet whole."""
        self._draft, self._writer = {}, None
        with suppress(_DroppedError), self._saving:
            raise _DroppedError
