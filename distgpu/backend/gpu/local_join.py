"""Score the members of each join against one another on tensor cores, and list hopeful pairs."""

from collections.abc import Iterator

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend import lists
from distgpu.backend.arrays import runs_within, to_host
from distgpu.backend.gpu.bounds import GROW
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel
from distgpu.backend.gpu.recheck import WORD
from distgpu.backend.gpu.rows import INFINITY, form_of, lowest_bit
from distgpu.backend.gpu.screen import row_edges
from distgpu.backend.gpu.sketch import (
    CENTRE_EDGE,
    ROW_EDGE,
    SQUARE,
    find_frame,
    sketch,
    square_error,
)
from distgpu.backend.gpu.tiles import tiles_for
from distgpu.backend.lists import PROPOSAL_BYTES, Standing
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows, pulse

MEMBERS, WORDS = tl.constexpr(lists.MEMBERS), tl.constexpr(lists.MEMBERS // WORD.value)
JOIN_BYTES = 4 * MEMBERS.value * WORDS.value + 24


@triton.jit
def _thresholds(
    worst: tl.tensor, squares: tl.tensor, scale: tl.tensor, FORM: tl.constexpr, METRIC: tl.constexpr
) -> tl.tensor:
    """The lowest score that a pair of this cost could have."""
    if METRIC.product:
        scores = ((-worst - FORM.precision.tiny) * scale * scale).to(tl.float32)
    else:
        chord = worst if METRIC.root else tl.sqrt((worst + FORM.precision.tiny) / METRIC.factor)
        length = (chord * scale).to(tl.float32) * GROW
        scores = (squares * (1 - square_error(FORM)) - length * length) / 2
    return tl.where(
        (squares >= 0) & (squares < INFINITY), scores - tl.abs(scores) * 2.0**-21, -INFINITY
    )


@Kernel
def _join(
    marks: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    values: tl.tensor,
    x_edges: tl.tensor,
    y_edges: tl.tensor,
    frame: tl.tensor,
    ids: tl.tensor,
    known: tl.tensor,
    worst: tl.tensor,
    length: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    join, slots = tl.cast(tl.program_id(0), tl.int64), tl.arange(0, MEMBERS)
    rows = tl.load(members + join * MEMBERS + slots).to(tl.int64)
    exists, rows = rows >= 0, tl.maximum(rows, 0)
    scores = tl.full((MEMBERS, MEMBERS), 0, tl.float32)
    for first in range(0, WIDTH, DEPTH):
        places = rows[:, None] * WIDTH + first + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(values + places, exists[:, None], 0.0)
        scores = tl.dot(tile, tile.T, scores)
    y_edge = tl.load(y_edges + rows[:, None] * CENTRE_EDGE + tl.arange(0, CENTRE_EDGE)[None, :])
    scores = tl.dot(row_edges(x_edges, rows), y_edge.T, scores)
    squares = tl.load(x_edges + rows * ROW_EDGE + SQUARE)
    thresholds = _thresholds(tl.load(worst + rows), squares, tl.load(frame), FORM, METRIC)

    # Most near pairs are known. An unsigned difference is 0 for those, and takes one instruction.
    UNSIGNED: tl.constexpr = tl.uint32 if ids.dtype.element_ty == tl.int32 else tl.uint64
    names = tl.load(ids + rows).to(UNSIGNED, bitcast=True)
    is_near = ~(scores < thresholds[:, None]) & exists[:, None] & exists[None, :]
    negated = (0 - names)[None, :]
    gaps = tl.where(is_near, names[:, None] + negated, 0)
    for column in tl.range(0, length.to(tl.int32), loop_unroll_factor=8):
        neighbours = tl.load(known + rows * length + column).to(UNSIGNED, bitcast=True)
        gaps = tl.minimum(gaps, neighbours[:, None] + negated)
    is_hopeful = gaps != 0

    bits = tl.where(is_hopeful, (1 << slots % WORD)[None, :], 0)
    places = (join * MEMBERS + slots[:, None]) * WORDS + tl.arange(0, WORDS)[None, :]
    tl.store(marks + places, tl.sum(tl.reshape(bits, (MEMBERS, WORDS, WORD)), 2))
    tl.store(counts + join, tl.sum(is_hopeful.to(tl.int32)))


@Kernel
def _list_pairs(pairs: tl.tensor, marks: tl.tensor, members: tl.tensor, starts: tl.tensor) -> None:
    join, places = tl.cast(tl.program_id(0), tl.int64), tl.arange(0, MEMBERS * WORDS)
    start = tl.load(starts + join)
    if tl.load(starts + join + 1) > start:
        words, members = tl.load(marks + join * MEMBERS * WORDS + places), members + join * MEMBERS
        rows = tl.load(members + places // WORDS).to(tl.int64)
        pairs += start - tl.load(starts)
        while tl.max((words != 0).to(tl.int32)) > 0:
            ones = (words != 0).to(tl.int32)
            others = tl.load(members + places % WORDS * WORD + lowest_bit(words), words != 0)
            tl.store(pairs + tl.cumsum(ones) - 1, rows << 32 | others, words != 0)
            pairs, words = pairs + tl.sum(ones), words & words - 1


def local_join(
    rows: Rows, standing: Standing, members: Array, metric: Metric, room: int
) -> Iterator[Array]:
    form, tiles = form_of(rows), tiles_for(current_card().architecture, rows.values.shape[1], False)
    # One frame serves both sides, so that one sketch does.
    frame, counters = find_frame(rows, centred=not metric.product)
    x_edges = sketch(rows, None, (frame, None), counters, tiles, metric)[0].edges
    y, step = (
        sketch(None, rows, (None, frame), counters, tiles, metric)[1],
        room // 4 // JOIN_BYTES + 1,
    )
    for first in range(0, len(members), step):
        some = members[first : first + step]
        marks = cp.empty((len(some), MEMBERS.value, WORDS.value), np.int32)
        starts = cp.zeros(len(some) + 1, np.int64)
        _join(
            len(some),
            *(marks, starts[1:], some, y.values, x_edges, y.edges, frame, *standing),
            standing.known.shape[1],
            FORM=form,
            METRIC=metric,
            WIDTH=tiles.width,
            DEPTH=min(tiles.depth, 128),
            num_warps=4,
        )
        starts, most = cp.cumsum(starts), room * 3 // 4 // PROPOSAL_BYTES
        fits = int(starts[-1]) <= most
        for run in [range(len(some))] if fits else runs_within(to_host(starts[1:]), most):
            pulse.get()()
            pairs = cp.empty(int(starts[run.stop] - starts[run.start]), np.int64)
            _list_pairs(
                len(run),
                pairs,
                *(array[run.start :] for array in (marks, some, starts)),
                num_warps=1,
            )
            yield pairs
