"""The largest gap between sparse rows, at a cost for each column that a pair shares.

It is a shared column's gap, or the largest value of either row that the other has no column for.
So each pair keeps its largest shared gap, and a mark for each of its rows' leading values that is
shared. Pairs that share all the leading values of a row may have to be merged.
"""

from dataclasses import replace
from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import append, lowest_bit
from distgpu.backend.gpu.sparse_merge import Pairs
from distgpu.backend.gpu.sparse_postings import (
    POSTINGS,
    Meetings,
    open_share,
    postings_of,
    shares_of,
)
from distgpu.backend.gpu.sparse_tally import STRETCH, TILE
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows, with_postings

LEADERS, Y_SHIFT = tl.constexpr(15), tl.constexpr(16)
"""A pair's marks are one int32: so many for its row, and from this bit on for its other."""


class _Leaders(NamedTuple):
    sizes: Array
    """By rank and row, and 0 past a row's end. One more rank bounds all the rest."""
    marks: Array
    """For each entry, the bit of its rank, or 0."""

    @classmethod
    def first(cls, rows: SparseRows, largest: Array) -> "_Leaders":
        """Only the largest, which needs no sort."""
        marks = (cp.abs(rows.values) >= largest[rows.owners]).astype(np.int32)
        return cls(cp.stack([largest, largest]), marks)

    @classmethod
    def ranked(cls, rows: SparseRows) -> "_Leaders":
        sizes, count = cp.abs(rows.values), len(rows.values)
        order = cp.argsort(-sizes)
        order = order[cp.argsort(rows.owners[order], kind="stable")]
        places = rows.starts + cp.arange(LEADERS.value + 1)[:, None]
        ranked = cp.zeros(count + 1, sizes.dtype)
        ranked[:count] = sizes[order]
        ranks = cp.minimum(cp.arange(count) - rows.starts[rows.owners], LEADERS.value)
        marks = cp.empty(count, np.int32)
        marks[order] = (1 << ranks) & ((1 << LEADERS.value) - 1)
        return cls(ranked[cp.where(places < rows.stops, places, count)], marks)


@Kernel
def _mark_shared(
    peaks: tl.tensor,
    marks: tl.tensor,
    x_ids: tl.tensor,
    x_values: tl.tensor,
    x_marks: tl.tensor,
    x_rests: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    ends: tl.tensor,
    y_ids: tl.tensor,
    y_values: tl.tensor,
    y_marks: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
) -> None:
    """`peaks` are the gaps' bits, which sort as they do."""
    for share in range(tl.program_id(0).to(tl.int64), shares_of(ends, count), tl.num_programs(0)):
        done, stop, entry = open_share(share, ends, count)
        while done < stop:
            i, x, x_mark = (
                tl.load(x_ids + entry),
                tl.load(x_values + entry),
                tl.load(x_marks + entry),
            )
            x_rest = tl.load(x_rests + i)
            first, last, done = postings_of(entry, done, stop, (firsts, lasts, ends))
            for posting in range(first, last, POSTINGS):
                postings = posting + tl.arange(0, POSTINGS)
                exists = postings < last
                places = i * length + tl.load(y_ids + postings, exists, 0)
                gaps = tl.abs(x - tl.load(y_values + postings, exists, 0))
                both = x_mark | tl.load(y_marks + postings, exists, 0) << Y_SHIFT
                bits = gaps.to(peaks.dtype.element_ty, bitcast=True)
                # A pair is merged unless its result reaches the bound on its row's rest.
                tl.atomic_max(peaks + places, bits, exists & (gaps >= x_rest), sem="relaxed")
                tl.atomic_or(marks + places, both, exists & (both != 0), sem="relaxed")
            entry += 1


@triton.jit
def _unshared(
    sizes: tl.tensor, count: tl.tensor, known: tl.tensor, marks: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A row's largest unshared value if that is known, and a bound on it."""
    ranks = lowest_bit(~marks)
    size = tl.load(sizes + ranks * count, exists, 0.0)
    return tl.where(ranks < known.to(tl.int32), size, 0.0), size


@Kernel
def _pick_largest(
    out: tl.tensor,
    doubts: tl.tensor,
    n_doubts: tl.tensor,
    marks: tl.tensor,
    x_sizes: tl.tensor,
    y_sizes: tl.tensor,
    known: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
) -> None:
    across, program = tl.cdiv(length, STRETCH), tl.cast(tl.program_id(0), tl.int64)
    i, start, lanes = program // across, program % across * STRETCH, tl.arange(0, TILE)
    for first in range(start, tl.minimum(start + STRETCH, length), TILE):
        exists, place = lanes < tl.minimum(length - first, TILE).to(tl.int32), i * length + first
        both = tl.load(marks + place + lanes, exists, 0)
        x, x_bound = _unshared(x_sizes + i, count, known, both, exists)
        y, y_bound = _unshared(y_sizes + first + lanes, length, known, both >> Y_SHIFT, exists)
        result = tl.maximum(tl.load(out + place + lanes, exists, 0.0), tl.maximum(x, y))
        tl.store(out + place + lanes, result, exists)
        is_in_doubt = result < tl.maximum(x_bound, y_bound)
        if tl.max(is_in_doubt.to(tl.int32)) > 0:
            append(doubts, n_doubts, place + lanes, is_in_doubt)


def largest_gaps(
    rows: SparseRows, others: SparseRows, meetings: Meetings, alone: tuple[Array, Array] | None
) -> tuple[Array, Pairs]:
    """The matrix, and where it may be wrong. Given each row's largest value, only that leads."""
    shape = len(rows), len(others)
    if alone is None:
        x = _Leaders.ranked(rows)
        y = x if others is rows else _Leaders.ranked(others)
        y_marks = with_postings(cp, replace(others, values=y.marks)).posted_values
    else:
        x = _Leaders.first(rows, alone[0].ravel())
        posted = replace(others, values=others.posted_values, owners=others.posted_rows)
        _, y_marks = y = _Leaders.first(posted, alone[1].ravel())
    out, marks = cp.zeros(shape, rows.values.dtype), cp.zeros(shape, np.int32)
    _mark_shared(
        meetings.programs(len(others)),
        *(out.view(f"i{out.itemsize}"), marks, rows.owners, rows.values, x.marks),
        *(x.sizes[-1], *meetings[:-1], others.posted_rows, others.posted_values),
        *(y_marks, len(rows.values), len(others)),
        num_warps=1,
    )
    doubts, programs = Pairs.empty(out.size), len(rows) * ceil_div(len(others), STRETCH.value)
    _pick_largest(
        programs, out, *doubts, marks, x.sizes, y.sizes, len(x.sizes) - 1, *shape, num_warps=1
    )
    return out, doubts
