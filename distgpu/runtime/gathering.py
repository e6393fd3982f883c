"""Results that arrive in the calling process a run of rows at a time, and the room for results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.backend.select import get_backend
from distgpu.runtime.inputs import Home, Input
from distgpu.runtime.memory import RESULTS_SHARE, NoRoomError, needed_size, spare_size
from distgpu.runtime.placement import Share
from distgpu.runtime.room import SMALL_BYTES, host_room


class Gathering:
    """Arrays with a row for each of an input's, on its device if it is on one."""

    def __init__(self, rows: Input) -> None:
        self._count, self.on_device = rows.shape[0], rows.home is Home.DEVICE
        self.arrays: Sequence[Array] = ()

    def require_room(self, size: int) -> None:
        if size > SMALL_BYTES:
            room = get_backend("gpu").free_memory() if self.on_device else host_room()
            _require_room(size, room, "in this process")

    def put(self, rows: range, results: Sequence[Array]) -> None:
        xp: Any = get_backend("gpu").xp if self.on_device else np
        if len(rows) == (count := self._count):
            self.arrays = results
            return
        self.arrays = self.arrays or [xp.empty((count, *r.shape[1:]), r.dtype) for r in results]
        for array, part in zip(self.arrays, results, strict=True):
            array[rows.start : rows.stop] = xp.asarray(part)


def require_room_on(shares: Iterable[Share], size: int) -> None:
    room = sum(share.device.room.host for share in shares)
    _require_room(size, room * RESULTS_SHARE, "on the job's workers")


def _require_room(size: int, room: float, where: str) -> None:
    if size > room:
        raise NoRoomError(
            f"The results take {needed_size(size)}, and only "
            f"{spare_size(room)} is free for them {where}. Pass out=PATH, "
            "which writes them to Zarr."
        )
