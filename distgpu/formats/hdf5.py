"""Rows of an HDF5 file, such as those of ann-benchmarks and AnnData."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
from numcodecs import Shuffle

from distgpu.formats.file import REMOTE_COPIES, File, FileRows, Handle, TransferError
from distgpu.formats.groups import open_group
from distgpu.formats.raw import RawRows
from distgpu.formats.source import TEXT, Opened, Request, Source, even_pieces, row_bytes
from distgpu.formats.zarr_rows import part_of

try:
    import h5py
except ImportError as error:
    raise ImportError('Reading HDF5 needs h5py. Run: pip install "distgpu[hdf5]"') from error

PIECE_BYTES = 16 << 20
_DEFLATED = [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]
_LONG_RUN_BYTES = 256 << 10
"""With smaller chunks, the list of their addresses would be too long to send with each task."""
_HEAD_BYTES = 1 << 16
_CHUNK_COPIES = 4
"""As it is stored, and in the hands of its filters, whose buffers grow by doubling."""
_LIBRARY_BYTES = 4 << 20
_CHUNK_RECORD_BYTES = 8 << 10


def open_hdf5(file: File, request: Request) -> Opened:
    with _opened(file) as root:
        return open_group(
            root, request, file, partial(_source_of, file, root, request.fill_missing)
        )


class _Prefetched(Handle):
    """h5py lets in one thread at a time, so most of the metadata is fetched before it is called."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._head = super().bytes_at(0, _HEAD_BYTES)

    def bytes_at(self, offset: int, count: int) -> bytes:
        if offset + count <= len(getattr(self, "_head", b"")):
            return self._head[offset : offset + count]
        return super().bytes_at(offset, count)


@contextmanager
def _opened(file: File, row: int | None = None) -> Iterator[h5py.File]:
    location = file.location
    with nullcontext(location.url) if location.is_local else _Prefetched(file) as source:
        try:
            with h5py.File(source, "r", rdcc_nbytes=0) as root:
                yield root
        except (OSError, KeyError, RuntimeError) as error:
            if isinstance(error, TransferError) or getattr(error, "errno", None):
                raise type(error)(f"Cannot read {file}: {error}") from None
            raise file.damaged(error, row) from None


def _source_of(
    file: File, root: h5py.File, fill_missing: bool, name: str, array: h5py.Dataset
) -> Source:
    is_text = array.ndim == 1 and h5py.check_string_dtype(array.dtype) is not None
    if not is_text and array.dtype.kind not in "biuf":
        raise ValueError(f"{name} in {file} holds {array.dtype} values. Store floats or integers.")
    creation = array.id.get_create_plist()
    filters = list(map(creation.get_filter, range(creation.get_nfilters())))
    for code, _, _, label in filters:
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{name} in {file} needs HDF5's filter {code} ({label.decode()}). Name its folder "
                "in HDF5_PLUGIN_PATH on every machine, or write the file again without it."
            )
    if not fill_missing and array.size and (row := _first_unwritten(array)) is not None:
        raise ValueError(
            f"Row {row:,} of {name} in {file} was never written. To read such rows as fill "
            'values, use missing_chunks="fill".'
        )
    offset = array.id.get_offset() if array.id.get_storage_size() else None
    is_plain = not is_text and array.id.get_type() == h5py.h5t.py_create(array.dtype)
    is_here = is_plain and array.id.fileno == root.id.fileno  # A link may lead elsewhere.
    if is_here and offset:
        return RawRows(file, array.shape, array.dtype, offset)
    # HDF5's versions disagree on whether a chunk's address counts a user block.
    if is_here and not filters and not root.userblock_size and _has_long_runs(array):
        return _ChunkedRows(file, array)
    if is_text:
        return Hdf5Rows(file, name, array, TEXT)
    is_deflated = is_plain and not fill_missing and [code for code, *_ in filters] in _DEFLATED
    return (_DeflatedRows if is_deflated else Hdf5Rows)(
        file, name, array, array.dtype.newbyteorder("=")
    )


def _has_long_runs(array: h5py.Dataset) -> bool:
    """Whether it is in large chunks of whole rows, all of them written."""
    if not array.chunks or array.chunks[1:] != array.shape[1:]:
        return False
    is_large = math.prod(array.chunks) * array.dtype.itemsize >= _LONG_RUN_BYTES
    return is_large and _first_unwritten(array) is None


def _first_unwritten(array: h5py.Dataset) -> int | None:
    if array.is_virtual or array.external:
        return None
    if array.chunks is None:
        return None if array.id.get_storage_size() else 0
    down, *across = (-(-n // size) for n, size in zip(array.shape, array.chunks, strict=True))
    if array.id.get_num_chunks() >= down * math.prod(across):
        return None
    bands: list[int] = []
    array.id.chunk_iter(lambda chunk: bands.append(chunk.chunk_offset[0] // array.chunks[0]))
    is_short = np.bincount(np.array(bands, int), minlength=down) < math.prod(across)
    return int(is_short.argmax()) * array.chunks[0]


class _ChunkedRows(RawRows):
    """Chunks that no filter has touched are read without h5py, and so by many threads at once."""

    def __init__(self, file: File, array: h5py.Dataset) -> None:
        super().__init__(file, array.shape, array.dtype, 0)
        self._chunk_rows, offsets = array.chunks[0], dict[int, int]()
        array.id.chunk_iter(lambda own: offsets.update({own.chunk_offset[0]: own.byte_offset}))
        self._offsets = np.array([offsets[row] for row in range(0, len(array), self._chunk_rows)])

    def _read(self, handle: Handle, start: int, out: np.ndarray) -> None:
        for first, end in even_pieces(start, start + len(out), self._chunk_rows):
            chunk, skipped = divmod(first, self._chunk_rows)
            offset = int(self._offsets[chunk]) + skipped * self._row_bytes
            self._fill(handle, offset, out[first - start : end - start])


class Hdf5Rows(FileRows):
    """Chunks and strings, read by h5py."""

    def __init__(self, file: File, name: str, array: h5py.Dataset, dtype: np.dtype) -> None:
        super().__init__(file, array.shape, dtype)
        self._name = name
        chunk = array.chunks or (1, *array.shape[1:])
        size = row_bytes(array.shape, dtype)
        self._step = max(1, PIECE_BYTES // size // chunk[0]) * chunk[0]
        piece_rows = min(self._step, self.shape[0])
        records = piece_rows * size // (chunk[0] * row_bytes(chunk, dtype)) if array.chunks else 0
        self.overhead = _LIBRARY_BYTES + _CHUNK_RECORD_BYTES * records
        self.overhead += _CHUNK_COPIES * chunk[0] * row_bytes(chunk, dtype)
        if dtype == TEXT or not file.location.is_local:
            self.overhead += REMOTE_COPIES * piece_rows * size

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return even_pieces(start, stop, self._step)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        with self._file.reading(), _opened(self._file, start) as root:
            if (array := root[self._name]).shape != self.shape:
                raise self._file.changed()
            for first, end in self.pieces(start, stop):
                self._read(array, first, out[first - start : end - start])

    def _read(self, array: h5py.Dataset, start: int, out: np.ndarray) -> None:
        rows = slice(start, start + len(out))
        if self.dtype != TEXT:
            array.read_direct(out, rows)
            return
        try:
            out[...] = array.asstr("utf-8")[rows]
        except UnicodeDecodeError as error:
            raise self._file.damaged(error, start) from None


class _DeflatedRows(Hdf5Rows):
    """Chunks under gzip are unpacked here, since h5py would keep other threads out meanwhile."""

    def _read(self, array: h5py.Dataset, start: int, out: np.ndarray) -> None:
        shape, stored, is_shuffled = array.chunks, array.dtype, array.shuffle
        rows = (slice(start, start + len(out)), *map(slice, [0], self.shape[1:]))
        for region in list(array.iter_chunks(rows)):
            corner = tuple(own.start - own.start % n for own, n in zip(region, shape, strict=True))
            with h5py._objects.phil:  # h5py's own lock, which older versions omit for this call
                skipped_filters, packed = array.id.read_direct_chunk(corner)
            part = part_of(out, start, region)
            if skipped_filters:
                part[...] = array[region]
                continue
            try:
                size = math.prod(shape) * stored.itemsize
                values = np.frombuffer(zlib.decompress(packed, bufsize=size), np.uint8)
                if is_shuffled:
                    values = Shuffle(stored.itemsize).decode(values)
                chunk = values.view(stored).reshape(shape)
            except (zlib.error, ValueError) as error:
                raise self._file.damaged(error, region[0].start) from None
            part[...] = chunk[region[0].start - corner[0] :][tuple(map(slice, part.shape))]
