"""Turn a sparse matrix of any format into checked rows, or say what is wrong with it."""

import sys
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from distgpu.backend.arrays import to_host
from distgpu.backend.precision import MAX_WIDTH, precision_for
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.select import backend_holding
from distgpu.backend.sparse import SparseRows, only, owners
from distgpu.runtime.inputs import Home, Input, Origin, as_input, stored_type
from distgpu.runtime.memory import NoRoomError, spare_size
from distgpu.runtime.room import host_room
from distgpu.runtime.settings import memory_limit


class SparseInput(NamedTuple):
    """The arrays of a CSR matrix, as NumPy's or CuPy's. Only `offsets` has been checked."""

    origin: Origin
    offsets: np.ndarray
    """On the host, where blocks are cut."""
    columns: Array
    values: Array
    width: int

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets) - 1, self.width

    @property
    def dtype(self) -> np.dtype:
        return precision_for(stored_type(self.values.dtype)).dtype

    def part(self, own: range) -> "SparseInput":
        offsets = self.offsets[own.start : own.stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        origin = self.origin._replace(first_row=self.origin.first_row + own.start)
        return SparseInput(
            origin, offsets - offsets[0], self.columns[entries], self.values[entries], self.width
        )

    def on_host(self) -> "SparseInput":
        return self._replace(columns=to_host(self.columns), values=to_host(self.values))

    def load(self, backend: Backend, dtype: np.dtype) -> SparseRows:
        """A checked copy on a backend's device, with repeats summed and no zeros."""
        xp, rows = backend.xp, self._copied(backend, dtype)
        is_inside = rows.columns.view(np.uint64) < np.uint64(self.width)
        is_in_order = (rows.columns[1:] > rows.columns[:-1]) | (rows.owners[1:] > rows.owners[:-1])
        is_sound = is_inside & xp.isfinite(rows.values) & (rows.values != 0)
        is_sound[1:] &= is_in_order
        if is_sound.all():  # so most input waits for the device only once
            return rows
        self._require_all(rows, is_inside, "a column index outside its shape")
        if not is_in_order.all():
            del rows
            rows = self.on_host()._summed()._copied(backend, dtype)
        self._require_all(rows, xp.isfinite(rows.values), "NaN or infinity")
        return rows if rows.values.all() else only(xp, rows, rows.values != 0)

    def _copied(self, backend: Backend, dtype: np.dtype) -> SparseRows:
        offsets, lengths = backend.asarray(self.offsets), np.diff(self.offsets)
        columns = backend.asarray(self.columns.astype(np.int64))
        values = backend.asarray(self.values.astype(dtype))
        starts, stops = offsets[:-1], offsets[1:].copy()  # aligned, as kernels are compiled for
        ids = owners(backend.xp, stops, backend.xp.arange(len(values)))
        extremes = int(lengths.min()), int(lengths.max())
        return SparseRows(starts, stops, columns, values, ids, self.width, *extremes)

    def _require_all(self, rows: SparseRows, is_good: Array, fault: str) -> None:
        if not is_good.all():
            self.origin.refuse(int(rows.owners[int((~is_good).argmax())]), fault)

    def _summed(self) -> "SparseInput":
        """Sort each row and add up its repeats, on the host, since CuPy adds in no fixed order."""
        from scipy.sparse import csr_array

        # True and True stay True, as in `toarray`. Small integers must not wrap.
        values = self.values.astype(bool if self.values.dtype == bool else self.dtype)
        arrays = values, self.columns.astype(np.int64), self.offsets.copy()
        matrix = csr_array(arrays, shape=self.shape)
        matrix.sum_duplicates()
        offsets = matrix.indptr.astype(np.int64)
        return self._replace(offsets=offsets, columns=matrix.indices, values=matrix.data)


def is_sparse(data: Any) -> bool:
    """Imports no library, which an instance would have done."""
    if hasattr(data, "strides"):  # a dense array, which a small call cannot afford to look up
        return False
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module.issparse(data) for module in modules if module)


def as_sparse_or_lazy(data: Any, name: str) -> SparseInput | Input:
    """Dense rows in memory are made sparse, and stored ones are left unread."""
    if is_sparse(data):
        return as_sparse_input(data, name)
    is_array = isinstance(data, (np.ndarray, getattr(sys.modules.get("cupy"), "ndarray", ())))
    if is_array and data.ndim == 2 and data.shape[1] > MAX_WIDTH:  # a limit of dense work only
        whole = backend_holding(data).xp.asarray(data)
        given = as_input(data[:, :MAX_WIDTH], name)._replace(data=whole)
    else:
        given = as_input(data, name)
    return given if given.home is Home.LAZY else from_dense(given.origin(), given.data)


def as_sparse_input(data: Any, name: str) -> SparseInput:
    """Check a SciPy or CuPy matrix, and bring it to CSR form. Its arrays are never written to."""
    if len(data.shape) != 2 or 0 in data.shape:
        raise ValueError(
            f"{name} must have 2 dimensions, with at least one row and one column, but its shape "
            f"is {data.shape}."
        )
    if data.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {data.dtype}.")
    if data.format not in ("csr", "csc"):
        data = data if data.format == "coo" else data.tocoo()
        _require_index_arrays(name, data.data, data.row, data.col)
        return _from_entries(name, data.row, data.col, data.data, data.shape)
    _require_index_arrays(name, data.data, data.indices)
    offsets = _checked_offsets(name, data)
    indices, values = data.indices[: int(offsets[-1])], data.data[: int(offsets[-1])]
    if data.format == "csr":
        return SparseInput(Origin(name), offsets, indices, values, int(data.shape[1]))
    xp = backend_holding(values).xp
    columns = owners(xp, xp.asarray(offsets[1:]), xp.arange(len(values)))
    return _from_entries(name, indices, columns, values, data.shape)


def _require_index_arrays(name: str, values: Array, *indices: Array) -> None:
    if values.ndim != 1 or any(
        a.shape != values.shape or a.dtype.kind not in "iu" for a in indices
    ):
        raise ValueError(f"{name} is malformed: it needs one integer index for each stored value.")


def _checked_offsets(name: str, data: Any) -> np.ndarray:
    line, count = ("row", data.shape[0]) if data.format == "csr" else ("column", data.shape[1])
    offsets = to_host(data.indptr)
    if offsets.shape != (count + 1,) or offsets.dtype.kind not in "iu" or offsets[0] != 0:
        raise ValueError(
            f"{name} is malformed: for {count:,} {line}s, its indptr must be {count + 1:,} "
            "integers that start at 0."
        )
    if (is_bad := (offsets[1:] < offsets[:-1]) | (offsets[1:] > len(data.data))).any():
        raise ValueError(
            f"{name} is malformed: in {line} {int(is_bad.argmax()):,}, its indptr falls or passes "
            f"its {len(data.data):,} stored values."
        )
    return offsets.astype(np.int64)


def _from_entries(
    name: str, rows: Array, columns: Array, values: Array, shape: tuple[int, ...]
) -> SparseInput:
    """Sort entries by row. `tocsr` trusts the indices, and sums small integers until they wrap."""
    xp = backend_holding(values).xp
    if (is_bad := (rows < 0) | (rows >= shape[0])).any():
        row = int(rows[is_bad.argmax()])
        raise ValueError(f"{name} has {shape[0]:,} rows, and a value in row {row:,}.")
    order = xp.argsort(rows, kind="stable")
    offsets = to_host(xp.searchsorted(rows[order].astype(np.int64), xp.arange(shape[0] + 1)))
    return SparseInput(Origin(name), offsets, columns[order], values[order], int(shape[1]))


def made_sparse(given: SparseInput | Input) -> SparseInput:
    """Lazy rows are read a piece at a time, and refused once what is kept of them cannot fit."""
    if isinstance(given, SparseInput):
        return given
    from distgpu.runtime.dask_rows import as_source

    room = min(host_room(), memory_limit())
    source, parts, size = as_source(given, None)[0], [], 0
    for piece in source.data.pieces():
        part = from_dense(given.origin(), source.part(piece).in_memory())
        parts.append((np.diff(part.offsets), part.columns, part.values))
        size += 2 * sum(array.nbytes for array in parts[-1])  # joining copies them
        if size > room:
            raise NoRoomError(
                f"{given.name} is made sparse and held whole, since the other side is sparse. Its "
                f"first {piece.stop:,} rows of {given.shape[0]:,} take {format_bytes(size)}, and "
                f"only {spare_size(room)} is free within distgpu.memory-limit. "
                "Give it in parts, or make the other side dense."
            )
    lengths, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return SparseInput(given.origin(), _offsets(lengths), columns, values, given.shape[1])


def from_dense(origin: Origin, dense: Array) -> SparseInput:
    xp, is_kept, width = backend_holding(dense).xp, dense != 0, dense.shape[1]
    columns = xp.broadcast_to(xp.arange(width, dtype=np.min_scalar_type(-width)), dense.shape)
    offsets = _offsets(to_host(is_kept.sum(axis=1)))
    return SparseInput(origin, offsets, columns[is_kept], dense[is_kept], width)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.append(0, lengths).cumsum()
