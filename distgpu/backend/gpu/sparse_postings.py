"""Meet each entry of some sparse rows with the others' entries in its column.

That work is laid end to end and dealt in equal shares, so a full column or a long row spreads over
the card.
"""

from typing import NamedTuple

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import ceil_div, warp_programs
from distgpu.backend.gpu.sparse_sums import first_at_least
from distgpu.backend.protocol import Array
from distgpu.backend.sparse import SparseRows, posting_ranges

POSTINGS, SHARE = tl.constexpr(64), tl.constexpr(2048)
"""A warp takes so many postings at once, and so many in one turn."""
MANY = 1 << 26
ENTRIES_A_PAIR = 1
"""Sorting or copying more would take memory that the plan does not leave."""


class Meetings(NamedTuple):
    """For each entry: where its column's postings start and stop, and where its work ends."""

    firsts: Array
    lasts: Array
    ends: Array
    are_many: bool
    """If so, they take longer than sorting the rows or their entries to spare some work."""

    @classmethod
    def of(cls, rows: SparseRows, others: SparseRows) -> "Meetings":
        firsts, lasts = posting_ranges(cp, rows, others)
        ends = cp.cumsum(lasts - firsts + POSTINGS.value)  # an entry takes time even with none
        has_room = len(ends) + len(others.values) <= ENTRIES_A_PAIR * len(rows) * len(others)
        may_be_many = has_room and len(ends) * len(others) > MANY  # known without waiting
        are_many = may_be_many and int(ends[-1]) - len(ends) * POSTINGS.value > MANY
        return cls(firsts, lasts, ends, are_many)

    def programs(self, others: int) -> int:
        """Of one warp each."""
        return warp_programs(ceil_div(len(self.ends) * (others + POSTINGS.value), SHARE.value))


@triton.jit
def shares_of(ends: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.load(ends + count - 1), SHARE)


@triton.jit
def open_share(
    share: tl.tensor, ends: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a share of the work starts and stops, and its first entry."""
    done = tl.cast(share, tl.int64) * SHARE
    stop = tl.minimum(done + SHARE, tl.load(ends + count - 1))
    return done, stop, first_at_least(ends, count * 0, count, done + 1, count)


@triton.jit
def postings_of(
    entry: tl.tensor, done: tl.tensor, stop: tl.tensor, meetings: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where an entry's postings in this share start and stop, and how far they take the work."""
    firsts, lasts, ends = meetings
    end = tl.load(ends + entry)
    shift, reached = tl.load(lasts + entry) - end, tl.minimum(end, stop)
    return tl.maximum(tl.load(firsts + entry), done + shift), reached + shift, reached
