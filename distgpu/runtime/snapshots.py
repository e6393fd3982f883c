"""The state of a job's loops, kept now and then so that a lost run goes on from there."""

import time
from collections.abc import Callable
from operator import add
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import pulse
from distgpu.runtime.peers import Peers
from distgpu.runtime.shard import Shard
from distgpu.runtime.shelf_snapshots import KeptShelves

State = TypeVar("State", bound=Any)

Snapshot: TypeAlias = dict[str, dict[str, Any]]
"""By the name of each running loop, its state's fields: NumPy arrays, numbers and None."""
SHELVES, DIGESTS = "shelf", "digests"
"""In place of a loop's name: the shelves, which only the keeper sees, and their digest."""

LEAST_SECONDS, BYTES_A_SECOND = 0.025, 2e8
"""A snapshot is taken to cost this much, or what the last one did if that is more."""


class Keeper(Protocol):
    """Whoever outlives an attempt at a job."""

    checks_data: bool
    is_in_process: bool

    @property
    def share(self) -> float:
        """Of the job's time, what snapshots may take."""

    def recall(self, digest: int | None) -> Snapshot:
        """The latest snapshot of a job on rows with this digest, or an empty one."""

    def keep(self, snapshot: Snapshot) -> None: ...

    def ask(self, method: str, *args: Any) -> Any: ...


class Snapshots:
    def __init__(self, shard: Shard, peers: Peers, keeper: Keeper) -> None:
        self._shard, self._peers, self._keeper = shard, peers, keeper
        self._recalled: Snapshot | None = None
        self._running: dict[str, Any] = {}
        self._started = self._last = time.monotonic()
        self._seconds = 0.0
        self._is_shelving = False

    def iterate(
        self,
        kind: type[State],
        start: Callable[[], State],
        step: Callable[[State], State],
        verify: Callable[[State], State] | None = None,
        shelves: KeptShelves | None = None,
    ) -> State:
        name, recalled = kind.__name__, self.recall(hashes=verify is None)
        if fields := recalled.pop(name, None):
            asarray = self._shard.backend.asarray
            state = kind(**_with_arrays(asarray, fields))
            if shelves:
                shelves.restore(recalled.pop(DIGESTS)[SHELVES])
            state = verify(state) if verify else state
        else:
            state = start()
        # Within a step of a loop with shelves, those are not in any state that it could resume.
        is_outermost, is_barred = not self._running, self._is_shelving
        self._is_shelving |= shelves is not None
        seconds = self._shelving_seconds(shelves) if shelves else 0.0
        while True:
            pulse.get()()
            self._running[name] = state
            # A state that was only just recalled may lack the loops inside it.
            if not fields and not is_barred:
                since = self._started if state.done and is_outermost else self._last
                self._offer(since, shelves, seconds)
            if state.done:
                self._is_shelving = is_barred
                return self._running.pop(name)
            state, fields = step(state), None

    def _shelving_seconds(self, shelves: KeptShelves) -> float:
        asking = shelves.size, self._peers.size, self._keeper.is_in_process
        return self._peers.once(lambda: self._keeper.ask("shelving_seconds", *asking))

    def recall(self, hashes: bool) -> Snapshot:
        if self._recalled is None:
            digest = None if hashes else 0
            if hashes and self._keeper.checks_data:
                digest = self._peers.fold(self._shard.digest, add) % 2**64
            self._recalled = dict(self._peers.once(lambda: self._keeper.recall(digest)))
        return self._recalled

    def _offer(self, since: float, shelves: KeptShelves | None, shelving_seconds: float) -> None:
        """Take a snapshot if the first worker finds one due. Others join in only for shelves."""
        now, is_first = time.monotonic(), not self._peers.rank
        is_due = is_first and self._is_due(now - since, shelving_seconds)
        if not (self._peers.broadcast(is_due) if shelves else is_due):
            return
        digest = shelves.store() if shelves else 0
        if is_first and digest is not None:
            running = self._running.items()
            snapshot = {name: _with_arrays(to_host, s._asdict()) for name, s in running}
            self._keeper.keep(snapshot | {DIGESTS: {SHELVES: digest}} if shelves else snapshot)
        self._last = time.monotonic()
        self._seconds = self._last - now

    def _is_due(self, elapsed: float, shelving_seconds: float) -> bool:
        """Half of the share goes to the snapshots on the way, and half to the last."""
        allowed = elapsed * self._keeper.share / 2
        if allowed < LEAST_SECONDS:
            return False
        fields = (value for state in self._running.values() for value in state)
        size = sum(getattr(value, "nbytes", 0) for value in fields)
        return allowed >= max(self._seconds, keeping_seconds(size) + shelving_seconds)


def keeping_seconds(size: int) -> float:
    return LEAST_SECONDS + size / BYTES_A_SECOND


def _with_arrays(move: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: move(value) if np.ndim(value) else value for name, value in fields.items()}
