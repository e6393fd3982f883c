"""Rows of any Zarr array, read through zarr-python."""

import gzip
import itertools
import lzma
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from zarr.codecs import ShardingCodec

from distgpu.formats.location import Location
from distgpu.formats.source import TEXT, even_pieces, row_bytes

PIECE_BYTES = 8 << 20
TEXT_KINDS = "OSTU"
# zarr-python may hold a piece as fetched, in each codec's hands, decoded and assembled.
_COPIES = 8
_TASK_BYTES = 8 << 10  # Its tasks and records for each chunk.
_CODEC_BYTES = 4 << 20
DECODING_ERRORS = (ValueError, RuntimeError, EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error)

Chunk = tuple[int, ...]  # A position in the grid of chunks; the inner ones, if there are shards.


class ZarrRows:
    """A source over any layout and any store."""

    def __init__(self, array: zarr.Array, location: Location, *, fill_missing: bool) -> None:
        self.shape = array.shape
        is_text = array.dtype.kind in TEXT_KINDS
        self.dtype = TEXT if is_text else array.dtype.newbyteorder("=")
        self._array = array
        self._location, self.path = location, str(location)
        self._fill_missing = fill_missing
        fill = array.fill_value
        self._fill_value: Any = fill if is_text else self.dtype.type(0 if fill is None else fill)
        self._chunk_shape = array.chunks
        self._chunks_per_file = tuple(
            file // chunk
            for file, chunk in zip(array.shards or array.chunks, array.chunks, strict=True)
        )
        self._chunk_bytes = array.chunks[0] * row_bytes(array.chunks, self.dtype)
        self._index_bytes = 16 * math.prod(self._chunks_per_file) if array.shards else 0

    def __repr__(self) -> str:
        return f"<Zarr array {self._location}: {self.shape} {self.dtype}>"

    @property
    def overhead(self) -> int:
        inner_shape = getattr(self._array.serializer, "chunk_shape", self._chunk_shape)
        tasks = math.prod(self._chunk_shape) // math.prod(inner_shape)
        piece = self._chunks_per_piece * (_COPIES * self._chunk_bytes + tasks * _TASK_BYTES)
        return piece + _COPIES * self._index_bytes + _CODEC_BYTES

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return even_pieces(start, stop, self._step)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        if not 0 <= start <= stop <= self.shape[0]:
            raise ValueError(f"Rows {start} to {stop} are outside {self}.")
        shape = (stop - start, *self.shape[1:])
        if (out.shape, out.dtype) != (shape, self.dtype) or not out.flags.c_contiguous:
            raise ValueError(f"`out` must be a C-contiguous {self.dtype} array of shape {shape}.")
        if out.size:
            with self._location.hiding_credentials():
                self._read(start, stop, out)

    def locate(self, row: int) -> str:
        chunk = (row // self._chunk_shape[0],) + (0,) * (len(self.shape) - 1)
        file_shape = self._array.shards or self._chunk_shape
        if any(file < size for file, size in zip(file_shape[1:], self.shape[1:], strict=True)):
            return str(self._location)  # The row is spread over several files.
        return f"{self._location}/{self._key(chunk)}"

    @property
    def _step(self) -> int:
        return self._piece_rows(max(1, PIECE_BYTES // row_bytes(self.shape, self.dtype)))

    @property
    def _chunks_per_piece(self) -> int:
        piece = (min(self._step, self.shape[0]), *self.shape[1:])
        return math.prod(-(-n // size) for n, size in zip(piece, self._chunk_shape, strict=True))

    def _piece_rows(self, wanted: int) -> int:
        return max(1, wanted // self._chunk_shape[0]) * self._chunk_shape[0]

    def _read(self, start: int, stop: int, out: np.ndarray) -> None:
        try:
            out[...] = self._array[start:stop]
        except DECODING_ERRORS:
            # zarr-python does not say which chunk failed, so go through them singly.
            for chunk, region in self._chunks(start, stop):
                try:
                    part_of(out, start, region)[...] = self._array[region]
                except DECODING_ERRORS as error:
                    raise self._damaged(chunk, error) from None
        if not self._fill_missing:
            for chunk, region in self._chunks(start, stop):
                if self._was_filled_in(region, part_of(out, start, region)):
                    raise self._missing(chunk)

    def _was_filled_in(self, region: tuple[slice, ...], values: np.ndarray) -> bool:
        """Whether values change with the fill value: that shows a gap under any codec."""
        is_fill = np.isnan(values) if np.isnan(self._fill_value) else values == self._fill_value
        has_smaller_chunks = isinstance(self._array.serializer, ShardingCodec)
        if not (is_fill.any() if has_smaller_chunks else is_fill.all()):
            return False
        probe = self._filled_with(self.dtype.type(self._fill_value == 0))
        return not np.array_equal(probe[region], values, equal_nan=True)

    def _filled_with(self, value: Any) -> zarr.Array:
        metadata: Any = replace(self._array.metadata, fill_value=value)
        return zarr.Array(zarr.AsyncArray(metadata, self._array.store_path))

    def _chunks(self, start: int, stop: int) -> Iterator[tuple[Chunk, tuple[slice, ...]]]:
        """Each chunk that a range of rows touches, with the region of the array they share."""
        bounds = [(start, stop), *((0, size) for size in self.shape[1:])]
        down, *across = (
            _cuts(low, high, size)
            for (low, high), size in zip(bounds, self._chunk_shape, strict=True)
        )
        cells = list(itertools.product(*across))
        for rows in down:
            for cell in cells:
                chunk, region = zip(rows, *cell, strict=True)
                yield chunk, region

    def _key(self, chunk: Chunk) -> str:
        """The name of the file that holds a chunk."""
        file = tuple(i // n for i, n in zip(chunk, self._chunks_per_file, strict=True))
        return self._array.metadata.encode_chunk_key(file)

    def _describe(self, chunk: Chunk) -> str:
        first = chunk[0] * self._chunk_shape[0]
        last = min(first + self._chunk_shape[0], self.shape[0]) - 1
        file = f"{self._location}/{self._key(chunk)}"
        place = f"{chunk} in shard {file}" if self._array.shards else file
        return f"Chunk {place} (rows {first} to {last})"

    def _missing(self, chunk: Chunk) -> ValueError:
        return ValueError(
            f"{self._describe(chunk)} is missing. If it was lost, restore it. Zarr also omits "
            f"chunks that hold only the fill value ({self._fill_value}): to read missing chunks "
            'as such, use distgpu.open(path, missing_chunks="fill"), or in a workflow '
            "{path: ..., missing_chunks: fill}."
        )

    def _damaged(self, chunk: Chunk, cause: Exception) -> ValueError:
        return ValueError(
            f"{self._describe(chunk)} is corrupt or truncated: "
            f"{self._location.redact(str(cause))}. Restore the file or write the array again."
        )


class ZarrText(ZarrRows):
    """A source of strings."""

    def _read(self, start: int, stop: int, out: np.ndarray) -> None:
        super()._read(start, stop, out)
        if isinstance(out.flat[0], bytes):
            out[...] = np.strings.decode(out.astype(bytes))

    def _was_filled_in(self, region: tuple[slice, ...], values: np.ndarray) -> bool:
        if not np.isin(values, np.array([self._fill_value or "", b""], TEXT)).any():
            return False
        probe = self._filled_with("?" if self._fill_value != "?" else "!")
        return not np.array_equal(np.asarray(probe[region], TEXT), values)


def _cuts(low: int, high: int, size: int) -> Iterator[tuple[int, slice]]:
    for i in range(low // size, (high - 1) // size + 1):
        yield i, slice(max(low, i * size), min(high, (i + 1) * size))


def part_of(out: np.ndarray, start: int, region: tuple[slice, ...]) -> np.ndarray:
    """The view of `out`, whose first row is `start`, that holds a region of the array."""
    return out[region[0].start - start : region[0].stop - start, *region[1:]]
