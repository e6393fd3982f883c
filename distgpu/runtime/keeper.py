"""What the calling process remembers of a job from one attempt to the next."""

import time
from typing import TYPE_CHECKING, Any

from distgpu.runtime import progress
from distgpu.runtime.job import Job
from distgpu.runtime.settings import snapshot_share
from distgpu.runtime.shard import changed
from distgpu.runtime.snapshots import Snapshot

if TYPE_CHECKING:
    from distgpu.runtime.checkpoint import Checkpoint

MOST_SETBACKS = 10
"""A job that is set back this often with no snapshot in between will get no further."""
FIRST_PAUSE = 0.02
"""Seconds. It doubles with each setback, so that a wave of failures can pass."""


class GaveUpError(RuntimeError):
    """A job keeps being set back."""


class JobKeeper:
    """Holds the latest snapshot, and with a checkpoint also stores it."""

    is_in_process = True

    def __init__(
        self, job: Job, checkpoint: "Checkpoint | None" = None, caller: Any = None
    ) -> None:
        self._rows, self._checkpoint, self._caller = job.rows, checkpoint, caller
        self.checks_data = checkpoint is not None or job.is_lazy
        self._setbacks, self.last_setback = 0, ""
        self._digest: int | None = None
        self._has_recalled = False
        self._latest: Snapshot = {}

    @property
    def share(self) -> float:
        return snapshot_share()

    def expect(self, digest: int | None) -> None:
        """Refuse any rows but those with this digest."""
        self._digest = digest

    def recall(self, digest: int | None) -> Snapshot:
        if self._digest not in (None, digest):
            raise changed(self._rows)
        if self._checkpoint and not self._has_recalled and digest is not None:
            self._latest = self._checkpoint.read(digest)
            if self._latest:
                progress.report(progress.RESUMING)
        self._digest, self._has_recalled = digest, True
        return self._latest

    def keep(self, snapshot: Snapshot) -> None:
        self._hold(snapshot)
        if self._checkpoint and self._digest is not None:
            self._checkpoint.write(self._digest, snapshot)

    def _hold(self, snapshot: Snapshot) -> None:
        self._latest, self._setbacks = snapshot, 0

    def forget(self, fault: str) -> None:
        """The latest snapshot has turned out damaged."""
        self._latest = {}
        if self._checkpoint:
            self._checkpoint.warn_damaged(fault)

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self._caller, method)(*args)

    def set_back(self, reason: str, counts: bool = True) -> None:
        """Note a failed attempt, and end the job if there have been too many that count."""
        self._setbacks, self.last_setback = self._setbacks + counts, reason
        if self._setbacks >= MOST_SETBACKS:
            raise GaveUpError(
                f"The job was set back {MOST_SETBACKS} times without getting any further, the "
                f"last time because {reason}. Mend that, and run it again."
            )
        progress.report(progress.SetBack(reason))
        time.sleep(FIRST_PAUSE * 2**self._setbacks)
