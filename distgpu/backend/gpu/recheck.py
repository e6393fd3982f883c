"""Settle unproven rows: mark every centre that could win, and measure those directly."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div, read_counter, warp_programs
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import INFINITY, form_of, lowest_bit, tile_slots
from distgpu.backend.gpu.screen import Spans, add_edges, hold_rows, locate, multiply
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import ROW_EDGE, THRESHOLD, UNPROVEN
from distgpu.backend.protocol import Array

WORD = tl.constexpr(32)
RESOLVE_ROWS, RESOLVE_WORDS = tl.constexpr(1), tl.constexpr(128)
MARK_BYTES = 256 << 20
USUAL_SHARE = 16
"""Seldom is more than one row in this many unproven."""


@Kernel
def _mark(
    marks: tl.tensor,
    unproven: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    x_edges: tl.tensor,
    y: tl.tensor,
    y_edges: tl.tensor,
    skipped: tl.tensor,
    batch: tl.tensor,
    words: tl.tensor,
    centres: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """One bit for each pair, so that any number of candidates fits."""
    WORDS: tl.constexpr = TILES.centres // WORD
    count = tl.minimum(tl.load(counters + UNPROVEN) - skipped, batch)
    tile, _, first, end = locate(spans, length, centres)
    if tile * TILES.rows < count:
        slots, exists = tile_slots(tile, count, TILES.rows)
        ids = tl.load(unproven + skipped + slots)
        held, edge = hold_rows(x, x_edges, ids, TILES)
        thresholds = tl.load(x_edges + ids * ROW_EDGE + THRESHOLD)[:, None]
        bits = (1 << tl.arange(0, TILES.centres) % WORD)[None, :]
        row_marks = marks + slots[:, None] * words + tl.arange(0, WORDS)[None, :]
        for start in range(first, end, TILES.centres):
            scores = add_edges(multiply(held, y, start, TILES), edge, y_edges, start, TILES)
            marked = tl.where(scores.to(tl.float32) >= thresholds, bits, 0)
            packed = tl.sum(tl.reshape(marked, (TILES.rows, WORDS, WORD)), 2)
            tl.store(row_marks + start // WORD, packed, exists[:, None])


@Kernel
def _resolve(
    labels: tl.tensor,
    distances: tl.tensor,
    marks: tl.tensor,
    unproven: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    skipped: tl.tensor,
    batch: tl.tensor,
    words: tl.tensor,
    centres: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
) -> None:
    """Visit each row's candidates in rising order, so that the first of equals stays."""
    count = tl.minimum(tl.load(counters + UNPROVEN) - skipped, batch)
    for tile in range(tl.program_id(0), tl.cdiv(count, RESOLVE_ROWS), tl.num_programs(0)):
        slots, exists = tile_slots(tile, count, RESOLVE_ROWS)
        ids = tl.load(unproven + skipped + slots)
        best = tl.full((RESOLVE_ROWS,), INFINITY, FORM.real)
        label = tl.full((RESOLVE_ROWS,), -1, tl.int32)
        end = centres.to(tl.int32)
        for first in range(0, tl.cdiv(end, WORD), RESOLVE_WORDS):
            places = (first + tl.arange(0, RESOLVE_WORDS))[None, :]
            left = tl.load(marks + slots[:, None] * words + places, places * WORD < end, 0)
            centre, left = _pop_lowest(left, places, end)
            while tl.min(centre) < end:
                safe = tl.minimum(centre, end - 1).to(tl.int64)
                rival = reference(x, x_units, ids, y, y_units, safe, FORM, METRIC)
                if METRIC.product:
                    better = (rival > best) | ((best != best) & (rival == rival))  # NaN loses
                else:
                    better = rival < best
                wins = (centre < end) & ((label < 0) | better)
                best, label = tl.where(wins, rival, best), tl.where(wins, centre, label)
                centre, left = _pop_lowest(left, places, end)
        tl.store(labels + ids, label, exists)
        if distances is not None:
            tl.store(distances + ids, best, exists)


@triton.jit
def _pop_lowest(words: tl.tensor, places: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's lowest marked centre, or `end`, and the words without it."""
    centres = tl.where(words != 0, places * WORD + lowest_bit(words), end)
    lowest = tl.min(centres, 1)
    return lowest, tl.where(centres == lowest[:, None], words & words - 1, words)


def recheck(search: Search, unproven: Array, distances: Array | None = None) -> None:
    """The first batch starts before its size is known. If it has room for all, nothing waits."""
    x, y, tiles, counters = search.x, search.y, search.tiles, search.counters
    words = ceil_div(y.length, tiles.centres) * tiles.centres // WORD.value
    most = max(tiles.rows, MARK_BYTES // (4 * words))
    count, expected = len(unproven), min(most, ceil_div(len(unproven), USUAL_SHARE))
    skipped, batch = 0, count if count <= most // USUAL_SHARE else expected
    while batch > 0:
        marks, spans = cp.empty((batch, words), np.int32), Spans.of(expected, y.length, tiles)
        sizes = skipped, batch, words, y.length
        _mark(
            ceil_div(batch, tiles.rows) * spans.number,
            *(marks, unproven, counters, x.values, x.edges, y.values, y.edges, *sizes, *spans),
            TILES=tiles,
            **tiles.options,
        )
        _resolve(
            warp_programs(batch),
            *(search.labels, distances, marks, unproven, counters, *search.exact, *sizes),
            FORM=form_of(search.rows),
            METRIC=search.metric,
            num_warps=1,
        )
        del marks
        if not skipped and batch < count:
            count = read_counter(counters, UNPROVEN)
        skipped += batch
        batch = expected = min(most, count - skipped)
