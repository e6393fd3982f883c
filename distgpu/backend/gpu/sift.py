"""Score every pair on tensor cores, and note those that reach their row's threshold.

A thread sees 16 of a row's scores in each 64, which make a group. If any of a group reaches the
threshold, the thread adds a note to a list of its own, so it needs no atomic and no barrier.
A note is an int64: the group's best score, its step of the loop, and a bit for each that reached.
"""

from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, lowest_bit, tile_slots
from distgpu.backend.gpu.scores import Others, hold, scores_at
from distgpu.backend.gpu.screen import LANES, PARTS, limited
from distgpu.backend.gpu.sketch import ROW_EDGE, THRESHOLD, Sketch
from distgpu.backend.gpu.tiles import Tiles
from distgpu.backend.protocol import Array

GROUP, MARKS = tl.constexpr(16), tl.constexpr(0xFFFF)
MOST_STEPS = 1 << 15


class Notes(NamedTuple):
    notes: Array
    """By row, then by position in a list, then by list."""
    ends: Array
    """By row and list, where its next note would have gone. Those past the row's end are lost."""


@triton.jit
def _store_in_place(pointers: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> None:
    """`tl.store` would first pass its operands between threads, to coalesce what seldom happens."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b64 [$1], $2; mov.b32 $0, 0; }",
        "=r,l,l,r",
        [pointers, values, chosen.to(tl.int32)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def _marks(scores: tl.tensor, thresholds: tl.tensor) -> tl.tensor:
    """Bits are gathered by multiply-adds, which run beside the comparisons and the maxima."""
    marks = tl.permute(tl.where(scores >= thresholds, 1.0, 0.0), (0, 1, 3, 2, 4))
    marks = tl.reshape(marks, (scores.shape[0], scores.shape[1], PARTS, 2, 2, 2, 2))
    for level in tl.static_range(4):
        low, high = tl.split(marks)
        marks = tl.fma(high, 1.0 * (1 << (1 << level)), low)
    return (marks + 2.0**23).to(tl.int32, bitcast=True) & MARKS


@Kernel
def _sift(
    notes: tl.tensor,
    ends: tl.tensor,
    x: tl.tensor,
    x_edges: tl.tensor,
    y: tl.tensor,
    y_edges: tl.tensor,
    y_units: tl.tensor,
    frame: tl.tensor,
    counters: tl.tensor,
    limits: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    spans: tl.tensor,
    capacity: tl.tensor,
    TILES: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """Spans take tiles in turn, so that neighbours which lie side by side go to many lists."""
    FOLDS: tl.constexpr = TILES.centres // LANES
    span, spans = (tl.program_id(0) % spans).to(tl.int32), spans.to(tl.int32)
    slots, exists = tile_slots(tl.program_id(0) // spans, count, TILES.rows)
    held, edge = hold(x, x_edges, slots, TILES, ROUNDING)
    if limits is not None:
        own_limits = tl.load(limits + slots).to(tl.int32)
        length = tl.max(own_limits)
    thresholds = tl.load(x_edges + slots * ROW_EDGE + THRESHOLD, exists, INFINITY)
    lists, capacity = spans * (FOLDS * PARTS), capacity.to(tl.int32)
    own = span * (FOLDS * PARTS) + tl.reshape(tl.arange(0, FOLDS * PARTS), (1, FOLDS, PARTS))
    notes = notes + slots[:, None, None] * capacity
    places = tl.broadcast_to(own, (TILES.rows, FOLDS, PARTS))
    for step in range(tl.cdiv(length.to(tl.int32) - span * TILES.centres, spans * TILES.centres)):
        start = (span + step * spans) * TILES.centres
        scores = scores_at(
            held, edge, y, y_edges, y_units, frame, counters, start, length, TILES, ROUNDING
        )
        if limits is not None:
            scores = limited(scores, start, own_limits)
        scores = tl.reshape(scores, (TILES.rows, FOLDS, GROUP // 2, PARTS, 2))
        marks = _marks(scores, thresholds[:, None, None, None, None])
        best = tl.max(tl.max(scores, 4), 2).to(tl.int32, bitcast=True).to(tl.int64)
        note = best << 32 | (marks | tl.cast(step, tl.int32) << GROUP).to(
            tl.uint32, bitcast=True
        ).to(tl.int64)
        _store_in_place(notes + places, note, (marks != 0) & (places < capacity))
        places += tl.where(marks != 0, lists, 0)
    tl.store(ends + slots[:, None, None] * lists + own, places, exists[:, None, None])


@triton.jit
def read_notes(
    notes: tl.tensor, ends: tl.tensor, places: tl.tensor, lists: tl.tensor, used: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of one row's notes: the best scores, the marks (0 for no note) and the first members."""
    own = places % lists
    note = tl.load(notes + places, places < tl.minimum(tl.load(ends + own), used), 0)
    low, best = note.to(tl.int32), (note >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    firsts = (low >> GROUP) * lists * GROUP + own // PARTS * LANES + own % PARTS * 2
    return best, low & MARKS, firsts


@triton.jit
def pop_member(marks: tl.tensor, firsts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One marked member of each group that has any, and the marks that are left."""
    bit = lowest_bit(marks)
    return firsts + (bit >> 1) * (2 * PARTS) + (bit & 1), marks & marks - 1


def lists_for(spans: int, tiles: Tiles) -> int:
    return spans * tiles.centres // GROUP.value


def sift(
    x: Sketch, y: Others, limits: Array | None, spans: int, capacity: int, tiles: Tiles
) -> Notes:
    found = Notes(
        cp.empty((x.length, capacity), np.int64),
        cp.empty((x.length, lists_for(spans, tiles)), np.int32),
    )
    _sift(
        ceil_div(x.length, tiles.rows) * spans,
        *(*found, x.values, x.edges, *y.arrays, limits, x.length, y.length, spans, capacity),
        TILES=tiles,
        ROUNDING=y.rounding,
        **tiles.options,
    )
    return found
