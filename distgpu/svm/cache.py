"""The lines of a Gram matrix that were used last. What it holds changes no result."""

import numpy as np

from distgpu.backend.protocol import Backend
from distgpu.backend.svm import Gram


class Cache:
    def __init__(
        self, backend: Backend, gram: Gram, shape: tuple[int, int], real: np.dtype
    ) -> None:
        self._backend, self._gram, self.lines = backend, gram, backend.xp.empty(shape, real)
        capacity, length = shape
        # An empty slot belongs to a row past the last.
        self._owners, self._slots = np.full(capacity, length), np.full(length + 1, -1, np.int32)
        self._last_used, self._clock = np.zeros(capacity, np.int64), 0

    def slots_of(self, ids: np.ndarray) -> np.ndarray:
        """Where these distinct rows' lines are, until the next call."""
        self._clock += 1
        slots = self._slots[ids]
        self._last_used[slots[slots >= 0]] = self._clock
        if len(missing := ids[slots < 0]):
            stalest = self._last_used.argsort(kind="stable")[: len(missing)]
            self._slots[self._owners[stalest]] = -1
            self._slots[missing], self._owners[stalest] = stalest, missing
            self._last_used[stalest] = self._clock
            places, wanted = self._backend.asarray(np.array([stalest, missing]))
            self.lines[places] = self._gram.lines(wanted)
        return self._slots[ids]
