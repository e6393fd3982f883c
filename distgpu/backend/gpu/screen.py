"""Score every pair on tensor cores, and keep only each row's leaders."""

from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.product import product
from distgpu.backend.gpu.rows import INFINITY, listed, tile_slots
from distgpu.backend.gpu.sketch import CENTRE_EDGE, ERROR, LOWEST_INTEGER, REACH, ROW_EDGE, Sketch
from distgpu.backend.gpu.tiles import Tiles, reduction_tiles
from distgpu.backend.protocol import Array

LANES, PARTS = tl.constexpr(64), tl.constexpr(4)
PROGRAMS_A_MULTIPROCESSOR = 2
FETCHED_VALUES = tl.constexpr(32)
SHORTLIST_SPANS, SHORTEST_SPAN = 4, 4096
PRODUCT_BYTES = 256 << 20
BATCH_ROWS = 1 << 24
"""The most rows in one screen, which bounds its scratch memory."""


class Spans(NamedTuple):
    """Centres are cut into spans when there are too few tiles of rows to fill the card."""

    number: int
    length: int

    @classmethod
    def of(cls, rows: int, centres: int, tiles: Tiles, least: int = 1) -> "Spans":
        programs = PROGRAMS_A_MULTIPROCESSOR * current_card().multiprocessors
        wanted = max(least, tiles.spans, programs // ceil_div(rows, tiles.rows))
        length = ceil_div(centres, tiles.centres * wanted) * tiles.centres
        return cls(ceil_div(centres, length), length)


@triton.jit
def locate(
    spans: tl.tensor, length: tl.tensor, centres: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile of rows, its span, and the span's first centre and end."""
    tile, span = tl.program_id(0) // spans.to(tl.int32), tl.program_id(0) % spans.to(tl.int32)
    first = tl.multiple_of(span * length.to(tl.int32), LANES)
    return tile, span, first, tl.minimum(first + length, centres).to(tl.int32)


@triton.jit
def row_edges(x_edges: tl.tensor, ids: tl.tensor) -> tl.tensor:
    part = tl.arange(0, CENTRE_EDGE)[None, :]
    errors = tl.load(x_edges + ids * ROW_EDGE + ERROR)[:, None]
    return tl.where(part == REACH, errors, (part < REACH).to(tl.float32)).to(tl.bfloat16)


@triton.jit
def hold_rows(
    x: tl.tensor, x_edges: tl.tensor, ids: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What stays loaded while the centres pass: rows, or pointers to wide ones, and edges."""
    held = x + ids[:, None] * TILES.width + tl.arange(0, TILES.depth)[None, :]
    if TILES.depth == TILES.width:
        held = tl.load(held)
    return held, row_edges(x_edges, ids)


@triton.jit
def multiply(held: tl.tensor, y: tl.tensor, start: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    SCORE: tl.constexpr = tl.int32 if TILES.integers else tl.float32
    offsets = (
        tl.arange(0, TILES.centres)[:, None] * TILES.width + tl.arange(0, TILES.depth)[None, :]
    )
    y += tl.cast(start, tl.int64) * TILES.width
    if TILES.depth == TILES.width:
        products = tl.dot(held, tl.load(y + offsets).T, out_dtype=SCORE)
    else:
        products = tl.full((TILES.rows, TILES.centres), 0, SCORE)
        for first in range(0, TILES.width, TILES.depth):
            x_tile, y_tile = tl.load(held + first), tl.load(y + first + offsets)
            products = tl.dot(x_tile, y_tile.T, products, out_dtype=SCORE)
    return products


@triton.jit
def add_edges(
    products: tl.tensor, edge: tl.tensor, y_edges: tl.tensor, start: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Add the bias and the error bound. One more product costs less than two additions a score."""
    centres = start + tl.arange(0, TILES.centres)
    if TILES.integers:
        scores = products + tl.load(y_edges + centres)[None, :]
    else:
        y_edge = tl.load(
            y_edges + centres[:, None] * CENTRE_EDGE + tl.arange(0, CENTRE_EDGE)[None, :]
        )
        scores = tl.dot(edge, y_edge.T, products)
    return scores


@triton.jit
def limited(scores: tl.tensor, start: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """Without the scores of the centres from each row's limit on."""
    is_met = tl.arange(0, scores.shape[1])[None, :] < (limits - start)[:, None]
    return tl.where(is_met, scores, -INFINITY)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    """Pull a line into the L2 cache, without waiting for it."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )


@Kernel
def _screen(
    leaders: tl.tensor,
    x: tl.tensor,
    x_edges: tl.tensor,
    y: tl.tensor,
    y_edges: tl.tensor,
    order: tl.tensor,
    products: tl.tensor,
    count: tl.tensor,
    centres: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    TILES: tl.constexpr,
    MERGED: tl.constexpr,
) -> None:
    """Store the best score in each part of a span, its centre, and its runner-up.

    A part is the quarter of the centres that one thread sees, or if `MERGED` the whole span.
    Its centres are sorted two ways: into lanes by their number modulo 64, and into folds of 64. The
    runner-up is in another lane or another fold than the winner, so two running maxima find both,
    with no index for each score.
    """
    ROWS: tl.constexpr = TILES.rows
    FOLDS: tl.constexpr = TILES.centres // LANES
    SCORE: tl.constexpr = tl.int32 if TILES.integers else tl.float32
    LOWEST: tl.constexpr = 2 * LOWEST_INTEGER if TILES.integers else -INFINITY
    tile, span, first, end = locate(spans, length, centres)
    slots, exists = tile_slots(tile, count, ROWS)
    FETCHES: tl.constexpr = order is not None and TILES.ahead > 0
    if FETCHES:
        later = tl.load(order + tl.minimum(slots + TILES.ahead, count - 1))
    held, edge = hold_rows(x, x_edges, listed(order, slots), TILES)

    lane_best = tl.full((ROWS, LANES // 8, PARTS, 2), LOWEST, SCORE)
    fold_best = tl.full((ROWS, FOLDS, PARTS), LOWEST, SCORE)
    fold_second = tl.full((ROWS, FOLDS, PARTS), LOWEST, SCORE)
    fold_start = tl.full((ROWS, FOLDS, PARTS), 0, tl.int32)
    for start in range(first, end, TILES.centres):
        if products is None:
            scores = multiply(held, y, start, TILES)
        else:
            row_starts = slots * (tl.cdiv(centres, LANES) * LANES) + start
            pointers = products + tl.multiple_of(row_starts, LANES)[:, None]
            scores = tl.load(pointers + tl.arange(0, TILES.centres)[None, :])
        scores = add_edges(scores, edge, y_edges, start, TILES)
        scores = tl.reshape(scores, (ROWS, FOLDS, LANES // 8, PARTS, 2))
        lane_best = tl.maximum(lane_best, tl.max(scores, 1))
        folds = tl.max(tl.max(scores, 4), 2)
        fold_second = tl.maximum(fold_second, tl.minimum(fold_best, folds))
        fold_start = tl.where(folds > fold_best, start, fold_start)
        fold_best = tl.maximum(fold_best, folds)

    if FETCHES:
        # With few centres, waiting for listed rows is much of a program's life.
        _prefetch(order + tl.minimum(slots + 2 * TILES.ahead, count - 1))
        _prefetch(x_edges + later * ROW_EDGE)
        for column in tl.static_range(0, tl.constexpr(TILES.width), FETCHED_VALUES):
            _prefetch(x + later * TILES.width + column)

    best = tl.max(fold_best, 1)
    fold_start += tl.arange(0, FOLDS)[None, :, None] * LANES
    fold = tl.max(tl.where(fold_best == best[:, None, :], fold_start, 0), 1)
    other_folds = tl.max(tl.where(fold_start == fold[:, None, :], fold_second, fold_best), 1)
    lanes = tl.reshape(tl.arange(0, LANES), (1, LANES // 8, PARTS, 2))
    lane = _part_max(tl.where(lane_best == best[:, None, :, None], lanes, 0))
    other_lanes = _part_max(tl.where(lanes == lane[:, None, :, None], LOWEST, lane_best))

    centre, second = fold + lane, tl.maximum(other_lanes, other_folds)

    if MERGED:
        top = tl.max(best, 1, keep_dims=True)
        winner = tl.max(tl.where(best == top, centre, 0), 1, keep_dims=True)
        second = tl.max(tl.where(centre == winner, second, best), 1, keep_dims=True)
        best, centre, part = top, winner, span
    else:
        part = span * PARTS + tl.arange(0, PARTS)[None, :]
    leaders += count * part * 3 + slots[:, None]
    tl.store(leaders, best.to(tl.float32), exists[:, None])
    tl.store(leaders + count, centre.to(tl.float32, bitcast=True), exists[:, None])
    tl.store(leaders + 2 * count, second.to(tl.float32), exists[:, None])


@triton.jit
def _part_max(by_lane: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(by_lane, 3), 1)


@triton.jit
def read_leader(
    leaders: tl.tensor, part: tl.tensor, slots: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A part's best score, its centre, and its runner-up.

    If the two scores are equal, the centre is only some lane of the fold that holds a winner.
    """
    leaders += count * part * 3 + slots
    centre = tl.load(leaders + count).to(tl.int32, bitcast=True)
    return tl.load(leaders), centre, tl.load(leaders + 2 * count)


def screen(
    rows: Sketch,
    centres: Sketch,
    tiles: Tiles,
    order: Array | None = None,
    shortlists: bool = False,
) -> Array:
    """The leaders (part, 3, row) of the rows listed in `order`, or of all.

    A part adds at most one centre to a shortlist, so for those there are more parts.
    """
    count = rows.length if order is None else len(order)
    least = min(SHORTLIST_SPANS, centres.length // SHORTEST_SPAN) if shortlists else 1
    spans = Spans.of(count, centres.length, tiles, least)
    return _launch(rows, centres, order, None, count, spans, tiles, merged=not shortlists)


def screen_split(rows: Sketch, centres: Sketch, tiles: Tiles) -> Array:
    """The same from a library's products, written out for a batch of rows at a time."""
    tiles = reduction_tiles(tiles)
    padded = centres.values[: ceil_div(centres.length, LANES.value) * LANES.value]
    batch = min(rows.length, max(1, PRODUCT_BYTES // (4 * len(padded) * tiles.rows)) * tiles.rows)
    spans = Spans.of(batch, centres.length, tiles)
    leaders = []
    for start in range(0, rows.length, batch):
        values, edges = rows.values[start : start + batch], rows.edges[start : start + batch]
        some, products = Sketch(values, edges, len(values)), product(values, padded)
        leaders.append(
            _launch(some, centres, None, products, len(values), spans, tiles, merged=True)
        )
    return leaders[0] if len(leaders) == 1 else cp.concatenate(leaders, axis=2)


def _launch(
    rows: Sketch,
    centres: Sketch,
    order: Array | None,
    products: Array | None,
    count: int,
    spans: Spans,
    tiles: Tiles,
    merged: bool,
) -> Array:
    leaders = cp.empty((spans.number * (1 if merged else PARTS.value), 3, count), np.float32)
    arrays = leaders, rows.values, rows.edges, centres.values, centres.edges, order, products
    programs = ceil_div(count, tiles.rows) * spans.number
    _screen(
        programs,
        *arrays,
        count,
        centres.length,
        *spans,
        TILES=tiles,
        MERGED=merged,
        **tiles.options,
    )
    return leaders
