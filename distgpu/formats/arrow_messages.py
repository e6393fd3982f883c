"""Where an Arrow file's batches are, and how long. pyarrow tells that only by reading them."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from distgpu.formats.file import File, Handle

FILE_SIGNATURE = b"ARROW1"
_RECORD_BATCH = 3
_GUESSED_BYTES = 1024
"""Most messages' metadata comes in one read of this size."""


class Batch(NamedTuple):
    offset: int
    size: int
    n_rows: int
    is_compressed: bool
    lengths: tuple[int, ...]
    """Of each column's array and then of those nested in it."""


class _Table(NamedTuple):
    """A FlatBuffers table. Its fields are numbered as in Arrow's Message.fbs and File.fbs."""

    data: bytes
    place: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, cls(data, 0)._at("<I", 0))

    def number(self, field: int, kind: str) -> int:
        return self._at(kind, place) if (place := self.place_of(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self.data, self.place_of(field) + self.number(field, "<I"))

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        if not self.place_of(field):
            return iter(())
        place = self.table(field).place
        size = self._at("<I", place) * struct.calcsize(layout)
        return struct.iter_unpack(layout, self.data[place + 4 : place + 4 + size])

    def place_of(self, field: int) -> int:
        """0 if it is absent."""
        index, entry = self.place - self._at("<i", self.place), 4 + 2 * field
        offset = self._at("<H", index + entry) if entry < self._at("<H", index) else 0
        return offset and self.place + offset

    def _at(self, kind: str, place: int) -> int:
        return struct.unpack_from(kind, self.data, place)[0]


def batches_in(file: File, has_footer: bool) -> list[Batch]:
    batches: list[Batch] = []
    with file.opened() as handle:
        try:
            batches.extend((_listed if has_footer else _streamed)(handle, file.size))
        except struct.error:
            row = sum(batch.n_rows for batch in batches)
            raise file.damaged("a record batch is not whole", row) from None
    return batches


def _listed(handle: Handle, size: int) -> Iterator[Batch]:
    end = size - len(FILE_SIGNATURE) - 4
    (length,) = struct.unpack("<I", handle.bytes_at(end, 4))
    for offset, _, _ in _Table.root(handle.bytes_at(end - length, length)).structs(3, "<qi4xq"):
        if batch := _message(handle, offset, size)[1]:
            yield batch


def _streamed(handle: Handle, size: int) -> Iterator[Batch]:
    offset = 0
    while offset < size:
        offset, batch = _message(handle, offset, size)
        if batch:
            yield batch


def _message(handle: Handle, offset: int, size: int) -> tuple[int, Batch | None]:
    """Where the next one starts, and this one if it is a record batch."""
    head = handle.bytes_at(offset, _GUESSED_BYTES)
    start = 8 if head.startswith(b"\xff" * 4) else 4
    (length,) = struct.unpack_from("<I", head, start - 4)
    if not length:  # the end of a stream
        if offset + start < size:
            raise struct.error
        return size, None
    if offset + start + length > size:
        raise struct.error
    head += handle.bytes_at(offset + len(head), start + length - len(head))
    message = _Table.root(head[start:])
    if (end := offset + start + length + message.number(3, "<Q")) > size:
        raise struct.error
    if message.number(1, "B") != _RECORD_BATCH:
        return end, None
    batch = message.table(2)
    lengths = tuple(length for length, _ in batch.structs(1, "<qq"))
    return end, Batch(offset, end - offset, batch.number(0, "<Q"), batch.place_of(3) > 0, lengths)
