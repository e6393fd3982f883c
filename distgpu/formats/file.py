"""One file of rows, local or remote, and what the sources over such files share."""

import io
import math
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from distgpu.formats.location import Location
from distgpu.formats.stamps import MARKS

REMOTE_COPIES = 3
"""An HTTP client holds what it fetches in parts and joined, and another library may copy that."""
_CLOCK_SECONDS = 1.0
"""How far a file system's clock is taken to lag behind this process's."""


class TransferError(OSError):
    """The store failed, where a decoder's own OSError means that the file is damaged."""


@contextmanager
def _transferring() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except OSError as error:
        raise TransferError(str(error)) from None


class File(NamedTuple):
    """Use it within its location's `hiding_credentials`."""

    location: Location
    size: int
    version: object = None
    """What its store changes at each write, if that can be trusted."""
    seen: float = 0.0
    """When it had that size and version."""

    @classmethod
    def as_it_is(cls, location: Location) -> Self:
        seen = time.time()
        size, version, _ = _status(location)
        return cls(location, size, version, seen)

    def __repr__(self) -> str:
        return str(self.location)

    def opened(self) -> "Handle":
        return Handle(self)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Let the block read from this version of the file, or raise when it ends."""
        with self.location.hiding_credentials():
            if self.location.is_local:  # Mapping a file that has shrunk would end the process.
                self._require_unchanged()
            try:
                yield
            except (OSError, ValueError):
                self._require_unchanged()
                raise
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        size, version, written = _status(self.location)
        # A worker may have a copy on its own disk, with the time at which that was made.
        if size != self.size or (version != self.version and written > self.seen - _CLOCK_SECONDS):
            raise self.changed() from None

    def changed(self) -> ValueError:
        return ValueError(f"{self} has changed since it was opened. Open it again.")

    def damaged(self, cause: object, row: int | None = None) -> ValueError:
        place = "" if row is None else f" at or after row {row:,}"
        reason = self.location.redact(str(cause)).strip().rstrip(".")
        return ValueError(
            f"{self} is corrupt or truncated{place}: {reason}. Restore it or write it again."
        )


def _status(location: Location) -> tuple[int, object, float]:
    """A file's size, its version, and the latest time at which it may have been put there."""
    try:
        with _transferring():
            if location.is_local:
                status = os.stat(location.url)  # noqa: PTH116
                return status.st_size, status.st_mtime_ns, status.st_ctime
            fs, path = location.filesystem()
            details = fs.info(path)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{location} does not exist. Every worker must be able to reach it."
        ) from None
    # The servers behind one web address may each have their own tag for a file.
    marks = [] if "http" in fs.protocol else map(details.get, MARKS)
    return details["size"], next(filter(None, marks), None), math.inf


class Handle(io.RawIOBase):
    """Reads just the bytes that it is asked for. Each thread has its own."""

    def __init__(self, file: File) -> None:
        self._file, self._position, self._descriptor = file, 0, None
        if file.location.is_local:
            self._descriptor = os.open(file.location.url, os.O_RDONLY)
        else:
            self._fs, self._path = file.location.filesystem()

    def close(self) -> None:
        if self._descriptor is not None and not self.closed:
            os.close(self._descriptor)
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.bytes_at(self._position, self._file.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(view := memoryview(buffer).cast("B")))
        view[: len(data)] = data
        return len(data)

    def bytes_at(self, offset: int, count: int) -> bytes:
        """Fewer only at the end of the file."""
        if (count := min(count, self._file.size - offset)) <= 0:
            return b""
        with _transferring():
            if self._descriptor is None:
                data = self._fs.cat_file(self._path, start=offset, end=offset + count)
            else:
                data = os.pread(self._descriptor, count, offset)
        if len(data) > count:
            raise ValueError(f"The server of {self._file} cannot send parts of it. Download it.")
        if not data:
            raise self._file.changed()
        return data + self.bytes_at(offset + len(data), count - len(data))

    def view(self, offset: int, count: int) -> np.ndarray:
        """Bytes that are to be rearranged. Those of a local file are mapped, which saves a copy."""
        if self._descriptor is None:
            return np.frombuffer(self.bytes_at(offset, count), np.uint8)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(
            self._descriptor, skipped + count, prot=mmap.PROT_READ, offset=offset - skipped
        )
        return np.frombuffer(mapped, np.uint8)[skipped:]

    def fill(self, offset: int, out: np.ndarray) -> None:
        """Read into a contiguous array. A local file is read with no copy."""
        rest = out.reshape(-1).view(np.uint8)
        if self._descriptor is None:
            rest[...] = np.frombuffer(self.bytes_at(offset, rest.size), np.uint8)
        elif not fill_from(self._descriptor, offset, rest):
            raise self._file.changed()


def fill_from(descriptor: int, offset: int, out: np.ndarray) -> bool:
    """Read into an array of bytes, and tell whether the file had enough of them."""
    while out.size and (count := os.preadv(descriptor, [out.data], offset)):
        offset, out = offset + count, out[count:]
    return not out.size


class FileRows:
    """The base of a source over one file."""

    path = None

    def __init__(self, file: File, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._file, self.shape, self.dtype = file, shape, dtype

    def __repr__(self) -> str:
        return f"<{self._file}: {self.shape} {self.dtype}>"

    def locate(self, row: int) -> str:
        return f"{self._file}, row {row:,}"
