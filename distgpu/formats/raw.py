"""Rows that lie in a file as they do in memory: .npy, the big-ann files and the TEXMEX ones."""

import io
import math
import struct
import threading

import numpy as np

from distgpu.backend.arrays import PIECE_BYTES
from distgpu.formats.file import REMOTE_COPIES, File, FileRows, Handle
from distgpu.formats.listing import suffix_of
from distgpu.formats.source import Opened, Request, even_pieces, row_bytes

_TYPES = {
    ".fbin": "<f4",
    ".u8bin": "u1",
    ".i8bin": "i1",
    ".fvecs": "<f4",
    ".bvecs": "u1",
    ".ivecs": "<i4",
}
_NPY_HEAD_BYTES = 1 << 14
_LEAST_RUN_BYTES = 256 << 10
_MOST_CHECKED_ROWS = 1 << 15
"""Checking their widths takes too little memory to count."""
_WIDTH = np.dtype("<i4")
_parsing = threading.Lock()
"""NumPy reads a header with `ast`, which in Python 3.11 can fail if two threads use it at once."""


class RawRows(FileRows):
    """In C order, from `offset` on."""

    def __init__(self, file: File, shape: tuple[int, ...], stored: np.dtype, offset: int) -> None:
        super().__init__(file, shape, stored.newbyteorder("="))
        self._stored, self._offset = stored, offset
        self._row_bytes = row_bytes(shape, stored)
        self._piece_rows = max(1, PIECE_BYTES // self._row_bytes)

    @property
    def overhead(self) -> int:
        piece_bytes = min(self._piece_rows, self.shape[0]) * self._row_bytes
        return 0 if self._file.location.is_local else REMOTE_COPIES * piece_bytes

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        return even_pieces(start, stop, self._piece_rows)

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        with self._file.reading(), self._file.opened() as handle:
            for first, end in self.pieces(start, stop):
                self._read(handle, first, out[first - start : end - start])

    def _read(self, handle: Handle, start: int, out: np.ndarray) -> None:
        self._fill(handle, self._offset + start * self._row_bytes, out)

    def _fill(self, handle: Handle, offset: int, out: np.ndarray) -> None:
        handle.fill(offset, out)
        if not self._stored.isnative:
            out.byteswap(inplace=True)


class _ColumnMajorRows(RawRows):
    """In Fortran order, as a DataFrame's values are. From a URL, each column takes a request."""

    def __init__(self, file: File, shape: tuple[int, ...], stored: np.dtype, offset: int) -> None:
        super().__init__(file, shape, stored, offset)
        least = _LEAST_RUN_BYTES // stored.itemsize
        self._piece_rows = max(self._piece_rows, min(least, 16 * self._piece_rows))

    def _read(self, handle: Handle, start: int, out: np.ndarray) -> None:
        if self._file.location.is_local:
            values = handle.view(self._offset, self._file.size - self._offset).view(self._stored)
            columns = values.reshape(self.shape[::-1])[:, start : start + len(out)]
        else:
            columns = np.empty(out.shape[::-1], self._stored)
            for index, column in enumerate(columns):
                handle.fill(self._offset + (index * self.shape[0] + start) * out.itemsize, column)
        out[...] = columns.T


class _PrefixedRows(RawRows):
    """Each row follows its own width."""

    def __init__(self, file: File, shape: tuple[int, ...], stored: np.dtype) -> None:
        super().__init__(file, shape, stored, 0)
        self._record = np.dtype([("width", _WIDTH), ("values", stored, shape[1:])])
        self._row_bytes = self._record.itemsize
        self._piece_rows = min(max(1, PIECE_BYTES // self._row_bytes), _MOST_CHECKED_ROWS)

    def _read(self, handle: Handle, start: int, out: np.ndarray) -> None:
        records = handle.view(start * self._row_bytes, len(out) * self._row_bytes).view(
            self._record
        )
        out[...] = records["values"]
        if (is_ragged := (widths := records["width"]) != self.shape[1]).any():
            row = int(is_ragged.argmax())
            raise ValueError(
                f"Row {start + row:,} of {self._file} has {widths[row]:,} values, where row 0 has "
                f"{self.shape[1]:,}. All must be as wide."
            )


def open_npy(file: File, request: Request) -> Opened:
    with file.opened() as handle:
        head = io.BytesIO(handle.bytes_at(0, _NPY_HEAD_BYTES))
    try:
        is_first = np.lib.format.read_magic(head) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        with _parsing:
            shape, is_fortran, stored = read(head)
    except ValueError as error:
        raise file.damaged(error) from None
    if stored.hasobject:
        raise ValueError(
            f"{file} holds pickles, which can run code. Save one 2-D array of numbers, such as "
            "numpy.stack(rows)."
        )
    if stored.kind not in "biuf":
        raise ValueError(f"{file} holds {stored} values. Store floats or integers.")
    if len(shape) not in (1, 2):
        raise ValueError(f"{file} has shape {shape}. Store it as (rows, width) or as (rows,).")
    is_fortran = is_fortran and len(shape) == 2
    _require_size(file, shape, stored, head.tell(), is_fortran)
    kind = _ColumnMajorRows if is_fortran else RawRows
    return _unnamed(kind(file, shape, stored, head.tell()), request)


def open_bin(file: File, request: Request) -> Opened:
    shape, stored = _header(file, "<II"), np.dtype(_TYPES[suffix_of(file.location)])
    _require_size(file, shape, stored, 8)
    return _unnamed(RawRows(file, shape, stored, 8), request)


def open_vecs(file: File, request: Request) -> Opened | None:
    if not file.size:
        return None
    (width,), stored = _header(file, "<i"), np.dtype(_TYPES[suffix_of(file.location)])
    if not 0 < width * stored.itemsize < file.size:
        raise file.damaged(f"that row states a width of {width:,}", 0)
    n_rows, rest = divmod(file.size, _WIDTH.itemsize + width * stored.itemsize)
    rows = _PrefixedRows(file, (n_rows, width), stored)
    if rest:
        # One row of another width puts all after it out of step, so the last one tells.
        try:
            rows.read(max(0, n_rows - 1), n_rows, np.empty((min(1, n_rows), width), rows.dtype))
        except ValueError:
            for start, stop in rows.pieces(0, n_rows):
                rows.read(start, stop, np.empty((stop - start, width), rows.dtype))
        raise file.damaged(f"that row does not have {width:,} values", n_rows)
    return _unnamed(rows, request)


def _header(file: File, layout: str) -> tuple[int, ...]:
    if file.size < struct.calcsize(layout):
        raise file.damaged("it ends inside its header")
    with file.opened() as handle:
        return struct.unpack(layout, handle.bytes_at(0, struct.calcsize(layout)))


def _require_size(
    file: File, shape: tuple[int, ...], stored: np.dtype, offset: int, is_fortran: bool = False
) -> None:
    wanted, found = math.prod(shape) * stored.itemsize, file.size - offset
    stated = f"its header states {' x '.join(f'{size:,}' for size in shape)} {stored} values"
    if found < wanted:
        row = found // row_bytes(shape, stored)
        if is_fortran:
            row = max(0, shape[0] + (found - wanted) // stored.itemsize)
        raise file.damaged(f"{stated}, and {wanted - found:,} bytes of them are missing", row)
    if found > wanted:
        raise ValueError(
            f"{file} has {found - wanted:,} bytes too many: {stated}. Check its suffix, and that "
            "no rows were appended to it."
        )


def _unnamed(rows: RawRows, request: Request) -> Opened:
    if request.column is not None or request.id_column is not None:
        raise ValueError(f"{rows!r} has no columns. Leave out `column` and `id_column`.")
    return Opened(rows)
