"""Rows of a local Zarr array in a common layout, read straight from its files.

zarr-python passes each chunk through one event loop and several copies. Here the calling thread
reads and decodes into the destination, with the GIL released.
"""

import itertools
import math
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from distgpu.formats.file import fill_from
from distgpu.formats.location import Location
from distgpu.formats.zarr_codecs import CODECS, decode_into, decoding_bytes
from distgpu.formats.zarr_rows import DECODING_ERRORS, Chunk, ZarrRows, part_of

_ABSENT = 2**64 - 1  # A shard index's offset and length for a chunk that was not written.
_RECORD_BYTES = 1 << 10  # The Python objects that describe one chunk of a read.


@dataclass(frozen=True)
class Layout:
    """How chunks in C order and native byte order are encoded, and indexed in their shard."""

    codecs: tuple[str, ...]
    index_codecs: tuple[str, ...] | None = None
    index_first: bool = False


def common_layout(array: zarr.Array) -> Layout | None:
    """The array's layout, or None if it takes zarr-python to read it."""
    metadata: dict[str, Any] = array.metadata.to_dict()
    if metadata["zarr_format"] == 2:
        names = tuple(codec.codec_id for codec in array.compressors)  # type: ignore[union-attr]
        is_plain = metadata["order"] == "C" and array.dtype.isnative and not array.filters
        return Layout(names) if is_plain and CODECS.issuperset(names) else None
    if array.shards is None:
        codecs = _byte_codecs(metadata["codecs"])
        return None if codecs is None else Layout(codecs)
    sharding = metadata["codecs"][0]["configuration"]
    codecs, index_codecs = _byte_codecs(sharding["codecs"]), _byte_codecs(sharding["index_codecs"])
    if codecs is None or index_codecs not in [(), ("crc32c",)]:
        return None
    return Layout(codecs, index_codecs, sharding["index_location"] == "start")


def _byte_codecs(pipeline: list[dict[str, Any]]) -> tuple[str, ...] | None:
    first, *rest = pipeline
    endian = first.get("configuration", {}).get("endian", sys.byteorder)
    names = tuple(codec["name"] for codec in rest)
    is_plain = first["name"] == "bytes" and endian == sys.byteorder
    return names if is_plain and CODECS.issuperset(names) else None


class LocalZarrRows(ZarrRows):
    """A source over local files in a common layout."""

    def __init__(
        self, array: zarr.Array, location: Location, layout: Layout, *, fill_missing: bool
    ) -> None:
        super().__init__(array, location, fill_missing=fill_missing)
        self._layout = layout
        self._chunk_row_bytes = math.prod(self._chunk_shape[1:]) * self.dtype.itemsize

    @property
    def overhead(self) -> int:
        if self._layout.codecs:
            buffers = self._chunk_bytes + decoding_bytes(self._layout.codecs, self._chunk_bytes)
        elif self._chunk_shape[1:] != self.shape[1:]:
            buffers = min(self._step, self._chunk_shape[0]) * self._chunk_row_bytes
        else:
            buffers = 0
        # A read lists the chunks across a row, and those that it takes from one shard.
        records = math.prod(self.shape[1:]) // math.prod(self._chunk_shape[1:]) - 1
        records += min(self._index_bytes // 16, self._chunks_per_piece)
        return buffers + 3 * self._index_bytes + max(0, records) * _RECORD_BYTES

    def _piece_rows(self, wanted: int) -> int:
        if self._layout.codecs or wanted >= self._chunk_shape[0]:
            return super()._piece_rows(wanted)
        return wanted

    def _read(self, start: int, stop: int, out: np.ndarray) -> None:
        chunks = self._chunks(start, stop)
        for key, group in itertools.groupby(chunks, lambda item: self._key(item[0])):
            parts = [
                (chunk, region[0].start % self._chunk_shape[0], part_of(out, start, region))
                for chunk, region in group
            ]
            for chunk, part in self._read_file(key, parts):
                if not self._fill_missing:
                    raise self._missing(chunk)
                part[...] = self._fill_value

    def _read_file(
        self, key: str, parts: list[tuple[Chunk, int, np.ndarray]]
    ) -> list[tuple[Chunk, np.ndarray]]:
        """Fill each (chunk, rows to skip, destination), and return those that are missing."""
        try:
            file = os.open(f"{self._location.url}/{key}", os.O_RDONLY)
        except FileNotFoundError:
            return [(chunk, part) for chunk, _, part in parts]
        missing = []
        chunk = parts[0][0]
        try:
            file_size = os.fstat(file).st_size
            index = self._read_index(file, file_size)
            for chunk, skip, part in parts:
                slot = tuple(i % n for i, n in zip(chunk, self._chunks_per_file, strict=True))
                offset, size = index[slot].tolist()
                if offset == size == _ABSENT:
                    missing.append((chunk, part))
                elif offset + size > file_size:
                    raise ValueError("it runs past the end of its shard")
                else:
                    self._read_chunk(file, offset, size, skip, part)
        except DECODING_ERRORS as error:
            raise self._damaged(chunk, error) from None
        finally:
            os.close(file)
        return missing

    def _read_index(self, file: int, file_size: int) -> np.ndarray:
        """The offset and length of each chunk in a file."""
        index = np.empty((*self._chunks_per_file, 2), np.uint64)
        if self._layout.index_codecs is None:
            index[...] = 0, file_size
            return index
        encoded = np.empty(index.nbytes + 4 * len(self._layout.index_codecs), np.uint8)
        _read_into(
            file, 0 if self._layout.index_first else max(0, file_size - encoded.size), encoded
        )
        decode_into(self._layout.index_codecs, encoded, _bytes_of(index))
        return index

    def _read_chunk(self, file: int, offset: int, size: int, skip: int, part: np.ndarray) -> None:
        codecs, chunk_rows = self._layout.codecs, self._chunk_shape[0]
        # An encoded chunk comes out whole, while a raw one can be cut at any row.
        rows = chunk_rows if codecs else len(part)
        shape = (rows, *self._chunk_shape[1:])
        in_place = part.shape == shape and part.flags.c_contiguous
        target = _bytes_of(part if in_place else np.empty(shape, self.dtype))
        if codecs:
            encoded = np.empty(size, np.uint8)
            _read_into(file, offset, encoded)
            decode_into(codecs, encoded, target)
        elif size == (raw_size := chunk_rows * self._chunk_row_bytes):
            _read_into(file, offset + skip * self._chunk_row_bytes, target)
        else:
            raise ValueError(f"it holds {size} bytes instead of {raw_size}")
        if not in_place:
            values = target.view(self.dtype).reshape(shape)[skip if codecs else 0 :]
            part[...] = values[tuple(map(slice, part.shape))]


def _bytes_of(contiguous: np.ndarray) -> np.ndarray:
    return contiguous.reshape(-1).view(np.uint8)


def _read_into(file: int, offset: int, out: np.ndarray) -> None:
    if not fill_from(file, offset, out):
        raise ValueError("the file ends too early")
