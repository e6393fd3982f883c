"""Compare sparse rows that are equal only once. Their pairs share every column, and cancel."""

from collections.abc import Callable

import cupy as cp
import numpy as np
import triton.language as tl

from distgpu.backend.gpu.digest import mixed
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows, only, with_postings

BLOCK = tl.constexpr(1024)
LEAST_SHARE = 1 / 32
"""Of a side's rows. Fewer copies cost less than leaving them out does."""


@Kernel
def _hash_rows(
    hashes: tl.tensor, owners: tl.tensor, columns: tl.tensor, bits: tl.tensor, count: tl.tensor
) -> None:
    slots = tl.cast(tl.program_id(0), tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = slots < count
    parts = mixed(tl.load(bits + slots, exists, 0), tl.load(columns + slots, exists, 0))
    places = hashes + tl.load(owners + slots, exists, 0)
    tl.atomic_add(places, parts.to(tl.int64), exists, sem="relaxed")


@Kernel
def _fill_copies(
    out: tl.tensor, x_originals: tl.tensor, y_originals: tl.tensor, length: tl.tensor
) -> None:
    """In place, since the entries between originals are only read."""
    across, program = tl.cdiv(length, BLOCK), tl.cast(tl.program_id(0), tl.int64)
    i, j = program // across, program % across * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_originals + i), tl.load(y_originals + j, j < length, 0)
    is_copy = (j < length) & ((x != i) | (y != j))
    tl.store(out + i * length + j, tl.load(out + x * length + y, is_copy), is_copy)


def _without_copies(rows: SparseRows) -> tuple[SparseRows, Array]:
    """The rows with their copies emptied, and for each the first that it equals."""
    own, count, hashes = cp.arange(len(rows)), len(rows.values), cp.zeros(len(rows), np.int64)
    bits = rows.values.view(f"u{rows.values.itemsize}")
    _hash_rows(ceil_div(count, BLOCK.value), hashes, rows.owners, rows.columns, bits, count)
    order = cp.argsort(hashes, kind="stable")
    originals = order[cp.searchsorted(hashes[order], hashes)]
    if int((originals != own).sum()) < LEAST_SHARE * len(rows):
        return rows, own
    twins = (cp.arange(count) + (rows.starts[originals] - rows.starts)[rows.owners]) % count
    are_equal = ((rows.columns[twins] == rows.columns) & (bits[twins] == bits)).all()
    are_equal &= (rows.lengths[originals] == rows.lengths).all()
    if rows.means is not None:
        are_equal &= (rows.means[originals] == rows.means).all()
    if not are_equal:
        return rows, own
    return only(cp, rows, (originals == own)[rows.owners]), originals


def once_for_copies(
    matrix: Callable[[SparseRows, SparseRows], Array], rows: SparseRows, others: SparseRows
) -> Array | None:
    """`matrix(rows, others)`, or None if there are few copies. It changes no entry's bits."""
    x, x_originals = _without_copies(rows)
    y, y_originals = (x, x_originals) if others is rows else _without_copies(others)
    if x is rows and y is others:
        return None
    out = matrix(x, y if y is others else with_postings(cp, y))
    programs = len(rows) * ceil_div(len(others), BLOCK.value)
    _fill_copies(programs, out, x_originals, y_originals, len(others))
    return out
