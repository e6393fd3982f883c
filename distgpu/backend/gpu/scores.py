"""A tile of a search's scores: from the others' sketch, or from the others, rounded on the way.

One tile of rows meets each other once, so writing a sketch and reading it would double the traffic.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cupy as cp
import ml_dtypes
import triton
import triton.language as tl

from distgpu.backend.gpu.rows import Form, form_of
from distgpu.backend.gpu.screen import LANES, add_edges, hold_rows, multiply, row_edges
from distgpu.backend.gpu.sketch import (
    CENTRE_EDGE,
    Sketch,
    centre_edges,
    find_frames,
    measure_rounding,
    round_columns,
    sketch,
    sketch_both,
    square_error,
)
from distgpu.backend.gpu.tiles import Tiles
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows

ROUNDING_ROWS = 128
"""So many make one tile."""
DEPTH = 32
"""Columns that are rounded together. Few threads then share a row, and its sums cost little."""
HELD_WIDTH = tl.constexpr(128)
"""Rows up to this wide are loaded only once."""


@dataclass(frozen=True)
class Rounding:
    form: Form
    product: bool


class Others(NamedTuple):
    """A sketch, or with `rounding` the rows themselves, whose edges the kernels then write."""

    values: Array
    edges: Array
    length: int
    rounding: Rounding | None = None
    units: Array | None = None
    frame: Array | None = None
    counters: Array | None = None

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return self.values, self.edges, self.units, self.frame, self.counters


@triton.jit
def hold(
    x: tl.tensor, x_edges: tl.tensor, ids: tl.tensor, TILES: tl.constexpr, ROUNDING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `hold_rows`."""
    if ROUNDING is None or TILES.width > HELD_WIDTH:
        held, edge = hold_rows(x, x_edges, ids, TILES)
    else:
        pointers = x + ids[:, None] * TILES.width + tl.arange(0, TILES.depth)[None, :]
        held, edge = (), row_edges(x_edges, ids)
        for first in tl.static_range(0, tl.constexpr(TILES.width), tl.constexpr(TILES.depth)):
            held += (tl.load(pointers + first),)
    return held, edge


@triton.jit
def _round_more(
    y: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    sums: tl.tuple,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    squares, residues, offset = sums
    columns = first + tl.arange(0, squares.shape[1])
    rounded, placed, lost, shift = round_columns(y, units, frame, ids, columns, FORM)
    squares, residues = tl.fma(placed, placed, squares), tl.fma(lost, lost, residues)
    return rounded, (squares, residues, offset + shift * shift)


@triton.jit
def scores_at(
    held: tl.tensor,
    edge: tl.tensor,
    y: tl.tensor,
    y_edges: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    counters: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    TILES: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """Against the tile of others from `start` on."""
    if ROUNDING is None:
        scores = add_edges(multiply(held, y, start, TILES), edge, y_edges, start, TILES)
    else:
        FORM: tl.constexpr = ROUNDING.form
        slots = tl.cast(start, tl.int64) + tl.arange(0, TILES.centres)
        ids, zeros = (
            tl.minimum(slots, length - 1),
            tl.full((TILES.centres, TILES.depth), 0, tl.float32),
        )
        sums = zeros, zeros, tl.full((TILES.depth,), 0, tl.float32)
        scores = tl.full((TILES.rows, TILES.centres), 0, tl.float32)
        if TILES.width > HELD_WIDTH:
            for first in range(0, TILES.width, TILES.depth):
                rounded, sums = _round_more(y, units, frame, ids, first, sums, FORM)
                scores = tl.dot(tl.load(held + first), rounded.T, scores)
        else:
            parts: tl.tuple = ()
            for index in tl.static_range(len(held)):
                rounded, sums = _round_more(y, units, frame, ids, index * TILES.depth, sums, FORM)
                parts += (rounded,)
            for index in tl.static_range(len(held)):
                scores = tl.dot(held[index], parts[index].T, scores)
        squares, residues = tl.sum(sums[0], 1), tl.sum(sums[1], 1)
        measures = measure_rounding(counters, units, frame, ids, squares, residues)
        error = 2 * square_error(FORM)  # a lane adds four times as many terms as a sketch's
        y_edge = centre_edges(measures, sums[2], slots < length, error, FORM, ROUNDING.product)
        places = slots[:, None] * CENTRE_EDGE + tl.arange(0, CENTRE_EDGE)[None, :]
        tl.store(y_edges + places, y_edge)
        scores = tl.dot(edge, y_edge.T, scores)
    return scores


@cache
def rounding_tiles(tiles: Tiles) -> Tiles:
    # Held rows leave no shared memory to fetch ahead into, so more programs hide the wait.
    stages, resident = (1, 3) if tiles.width <= HELD_WIDTH.value else (3, 2)
    depth = min(tiles.depth, DEPTH)
    return Tiles(
        ROUNDING_ROWS, LANES.value, 4, stages, depth=depth, resident=resident, width=tiles.width
    )


def sides(
    rows: Rows, others: Rows, tiles: Tiles, metric: Metric, is_rounding: bool
) -> tuple[Sketch, Others, Array]:
    """Both sides of a search, and its counters."""
    if not is_rounding:
        x, y, counters = sketch_both(rows, others, tiles, metric)
        return x, Others(*y), counters
    (frames, counters), length = find_frames(rows, others, metric), len(others.values)
    x, _ = sketch(rows, None, frames, counters, tiles, metric)
    edges = cp.empty((length + -length % tiles.centres, CENTRE_EDGE.value), ml_dtypes.bfloat16)
    rounding = Rounding(form_of(others), metric.product)
    return (
        x,
        Others(others.values, edges, length, rounding, others.units, frames[1], counters),
        counters,
    )
