"""Score every pair on tensor cores, and keep each row's two best scores."""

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

LANES = tl.constexpr(64)
PROGRAMS_A_MULTIPROCESSOR = 2
PRODUCT_BYTES = 256 << 20


class Spans(NamedTuple):
    """Centres are cut into spans when there are too few tiles of rows to fill the card."""

    number: int
    length: int

    @classmethod
    def of(cls, rows: int, centres: int, tiles: Tiles) -> "Spans":
        programs = PROGRAMS_A_MULTIPROCESSOR * current_card().multiprocessors
        wanted = max(tiles.spans, programs // ceil_div(rows, tiles.rows))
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
def hold_rows(
    x: tl.tensor, x_edges: tl.tensor, ids: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What stays loaded while the centres pass: the rows, or pointers if they are wide, and edges."""
    held = x + ids[:, None] * TILES.width + tl.arange(0, TILES.depth)[None, :]
    if TILES.depth == TILES.width:
        held = tl.load(held)
    part = tl.arange(0, CENTRE_EDGE)[None, :]
    errors = tl.load(x_edges + ids * ROW_EDGE + ERROR)[:, None]
    return held, tl.where(part == REACH, errors, (part < REACH).to(tl.float32)).to(tl.bfloat16)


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
) -> None:
    """Store each row's best score in a span, its runner-up, and the best's centre.

    Centres are sorted two ways: into lanes by their number modulo 64, and into groups, each with
    at most one centre of a lane. The runner-up is in another lane or another group than the winner,
    so two running maxima find both, with no index for each score. A group is what one thread holds.
    """
    ROWS: tl.constexpr = TILES.rows
    FOLDS: tl.constexpr = TILES.centres // LANES
    SCORE: tl.constexpr = tl.int32 if TILES.integers else tl.float32
    LOWEST: tl.constexpr = 2 * LOWEST_INTEGER if TILES.integers else -INFINITY
    tile, span, first, end = locate(spans, length, centres)
    slots, exists = tile_slots(tile, count, ROWS)
    held, edge = hold_rows(x, x_edges, listed(order, slots), TILES)

    lane_best = tl.full((ROWS, LANES), LOWEST, SCORE)
    group_best = tl.full((ROWS, FOLDS * 4), LOWEST, SCORE)
    group_second = tl.full((ROWS, FOLDS * 4), LOWEST, SCORE)
    group_start = tl.zeros((ROWS, FOLDS * 4), tl.int32)
    for start in range(first, end, TILES.centres):
        if products is None:
            scores = multiply(held, y, start, TILES)
        else:
            row_starts = slots * (tl.cdiv(centres, LANES) * LANES) + start
            pointers = products + tl.multiple_of(row_starts, LANES)[:, None]
            scores = tl.load(pointers + tl.arange(0, TILES.centres)[None, :])
        scores = add_edges(scores, edge, y_edges, start, TILES)
        lane_best = tl.maximum(lane_best, tl.max(tl.reshape(scores, (ROWS, FOLDS, LANES)), 1))
        groups = tl.max(tl.max(tl.reshape(scores, (ROWS, FOLDS, LANES // 8, 4, 2)), 4), 2)
        groups = tl.reshape(groups, (ROWS, FOLDS * 4))
        group_second = tl.maximum(group_second, tl.minimum(group_best, groups))
        group_start = tl.where(groups > group_best, start, group_start)
        group_best = tl.maximum(group_best, groups)

    best, lanes = tl.max(group_best, 1), tl.arange(0, LANES)[None, :]
    group_start += tl.arange(0, FOLDS * 4)[None, :] // 4 * LANES
    lane = tl.max(tl.where(lane_best == best[:, None], lanes, 0), 1)
    fold = tl.max(tl.where(group_best == best[:, None], group_start, 0), 1)
    other_lanes = tl.max(tl.where(lanes == lane[:, None], LOWEST, lane_best), 1)
    other_groups = tl.max(tl.where(group_start == fold[:, None], group_second, group_best), 1)
    leaders += (slots * spans + span) * 3
    tl.store(leaders, best.to(tl.float32), exists)
    tl.store(leaders + 1, tl.maximum(other_lanes, other_groups).to(tl.float32), exists)
    tl.store(leaders + 2, (fold + lane).to(tl.float32, bitcast=True), exists)


@triton.jit
def read_leaders(
    leaders: tl.tensor, slots: tl.tensor, spans: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best score over all spans, the runner-up, and the best's centre."""
    leaders += slots * spans * 3
    best, second, label = tl.load(leaders), tl.load(leaders + 1), tl.load(leaders + 2)
    for span in range(1, spans):
        rival = tl.load(leaders + span * 3)
        second = tl.maximum(
            tl.maximum(second, tl.load(leaders + span * 3 + 1)), tl.minimum(best, rival)
        )
        label = tl.where(rival > best, tl.load(leaders + span * 3 + 2), label)
        best = tl.maximum(best, rival)
    return best, second, label.to(tl.int32, bitcast=True).to(tl.int64)


def screen(rows: Sketch, centres: Sketch, tiles: Tiles, order: Array | None = None) -> Array:
    """The leaders (row, span, 3) of the rows listed in `order`, or of all."""
    count = rows.length if order is None else len(order)
    spans = Spans.of(count, centres.length, tiles)
    leaders = cp.empty((count, spans.number, 3), np.float32)
    _launch(leaders, rows, centres, order, None, spans, tiles)
    return leaders


def screen_split(rows: Sketch, centres: Sketch, tiles: Tiles) -> Array:
    """The same from a library's products, written out for a batch of rows at a time."""
    tiles = reduction_tiles(tiles)
    padded = centres.values[: ceil_div(centres.length, LANES.value) * LANES.value]
    batch = min(rows.length, max(1, PRODUCT_BYTES // (4 * len(padded) * tiles.rows)) * tiles.rows)
    spans = Spans.of(batch, centres.length, tiles)
    leaders = cp.empty((rows.length, spans.number, 3), np.float32)
    for start in range(0, rows.length, batch):
        values, edges = rows.values[start : start + batch], rows.edges[start : start + batch]
        part, products = Sketch(values, edges, len(values)), product(values, padded)
        _launch(leaders[start : start + batch], part, centres, None, products, spans, tiles)
    return leaders


def _launch(
    leaders: Array,
    rows: Sketch,
    centres: Sketch,
    order: Array | None,
    products: Array | None,
    spans: Spans,
    tiles: Tiles,
) -> None:
    arrays = leaders, rows.values, rows.edges, centres.values, centres.edges, order, products
    programs = ceil_div(len(leaders), tiles.rows) * spans.number
    _screen(programs, *arrays, len(leaders), centres.length, *spans, TILES=tiles, **tiles.options)
