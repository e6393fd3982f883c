"""Arrays in files that have no name, so that nothing of them outlives the process."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import dask.config
import numpy as np

from distgpu.backend.protocol import pulse
from distgpu.formats.disk_space import reserve
from distgpu.runtime.threads import current_worker

WINDOW_BYTES = 16 << 20
"""No more is mapped at a time, since Dask counts a mapped file's touched pages as memory."""


def scratch_folder(worker: Any) -> Path:
    given = worker.local_directory if worker else dask.config.get("temporary-directory", None)
    return Path(given or tempfile.gettempdir()).absolute()


def free_disk(worker: Any) -> int:
    try:
        folder = scratch_folder(worker)
        return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
    except OSError:
        return 0


class DiskArray:
    """Rows are read and written by a slice, by an array of their numbers, or all by `...`."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self._step = max(1, WINDOW_BYTES // self._row_bytes)
        (folder := scratch_folder(current_worker())).mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            reserve(self._file, size := shape[0] * self._row_bytes)
        except OSError as error:
            raise OSError(f"Cannot keep {size:,} bytes in {folder}: {error}") from None

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = self._numbers(rows)
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for window, places, positions in self._windows(rows):
            out[positions] = window[places]
        return out

    def __setitem__(self, rows: Any, values: Any) -> None:
        rows = self._numbers(rows)
        values = np.broadcast_to(values, (len(rows), *self.shape[1:]))
        for window, places, positions in self._windows(rows):
            window[places] = values[positions]

    def _numbers(self, rows: Any) -> range | np.ndarray:
        everything = range(self.shape[0])
        return everything if rows is ... else everything[rows] if isinstance(rows, slice) else rows

    def _windows(self, rows: range | np.ndarray) -> Iterator[tuple[np.ndarray, Any, Any]]:
        """Mapped parts of the file, with the places there of some rows, and those among `rows`."""
        if isinstance(rows, range):
            for first in range(0, len(rows), self._step):
                positions = slice(first, first + self._step)
                yield self._mapped(rows[first]), slice(len(rows) - first), positions
            return
        if not len(rows):
            return
        order = np.argsort(windows := rows // self._step, kind="stable")
        cuts = np.flatnonzero(np.diff(windows[order])) + 1
        for start, stop in pairwise([0, *cuts, len(rows)]):
            first = int(windows[order[start]]) * self._step
            yield self._mapped(first), rows[order[start:stop]] - first, order[start:stop]

    def _mapped(self, first: int) -> np.ndarray:
        pulse.get()()
        shape = min(self._step, self.shape[0] - first), *self.shape[1:]
        return np.asarray(np.memmap(self._file, self.dtype, "r+", first * self._row_bytes, shape))
