"""Round rows to what tensor cores take, and bound what the rounding cost.

The product of a row's sketch and a centre's, edges included, is an upper bound on the true
score. docs/accuracy.md derives the bounds.
"""

from typing import Any, NamedTuple

import cupy as cp
import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div, read_counter
from distgpu.backend.gpu.rows import INFINITY, form_of, is_blank, load_rows, tile_slots
from distgpu.backend.gpu.tiles import CENTRE_PADDING, Tiles
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, NonFiniteError, Rows

# A row's edge: its error, its squared length, and later the score that a candidate must reach.
ROW_EDGE = tl.constexpr(3)
ERROR, SQUARE, THRESHOLD = map(tl.constexpr, range(3))
# A centre's edge, in bfloat16: its bias in three parts, its reach, its doubt, and zeros.
CENTRE_EDGE = tl.constexpr(16)
REACH, DOUBT = tl.constexpr(3), tl.constexpr(4)
# The counters of one search.
FAILED, UNPROVEN, HOPEFUL, CONTESTED, STALE = map(tl.constexpr, range(5))
COUNTERS = tl.constexpr(8)

SAMPLE_ROWS = tl.constexpr(32)
WIDE_CHUNKS = tl.constexpr(4)
"""One program finds the frame, so for wide rows it has so many times the threads."""
TYPICAL = tl.constexpr(8.0)
"""What a typical row's largest coordinate is scaled to: float16 has room on both sides."""
WILD = tl.constexpr(2.0**40)
"""Coordinates are clamped here, so that squares stay finite. A clamped row proves nothing."""
HUGE = tl.constexpr(2.0**126)
FLOAT16_MAX = tl.constexpr(65504.0)
RESIDUE = tl.constexpr(2.0**-12)
"""About the share of a vector's length that float16 rounds away."""
LOWEST_INTEGER = tl.constexpr(-(1 << 30))


class Sketch(NamedTuple):
    values: Array
    edges: Array
    length: int


_ABSENT = Sketch(None, None, 0)


def new_counters() -> Array:
    return cp.zeros(COUNTERS.value, np.int64)


def require_finite(counters: Array, after: Any = None) -> None:
    if read_counter(counters, FAILED, after):
        raise NonFiniteError


@triton.jit
def square_error(FORM: tl.constexpr) -> tl.tensor:
    """Bounds the relative error of a sketch's squared length."""
    return (FORM.chunks + 24) * 2.0**-23


@triton.jit
def score_error(row_errors: tl.tensor, reaches: tl.tensor, doubts: tl.tensor) -> tl.tensor:
    """How far a score may be above the truth."""
    return 2.01 * row_errors * reaches + doubts


@triton.jit
def threshold_for(
    scores: tl.tensor,
    errors: tl.tensor,
    squares: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The score that a rival must reach, and the longest squared distance that these allow."""
    threshold = tl.where(squares < INFINITY, scores - errors - tl.abs(scores) * 2.0**-21, -INFINITY)
    farthest = squares * (1 + square_error(FORM)) - 2 * threshold
    if not PRODUCT:
        # A rival within the reference's own rounding could still tie, or win.
        threshold -= farthest * FORM.precision.error
    return threshold, farthest


@triton.jit
def _bfloat16_part(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _round_up(x: tl.tensor) -> tl.tensor:
    """To a bfloat16 value that also covers the rounding in `x` itself."""
    return _bfloat16_part(x * (1 + 2.0**-7 + 2.0**-10))


@triton.jit
def _ranks(x: tl.tensor) -> tl.tensor:
    return tl.sum((x[None, :] < x[:, None]).to(tl.int32), 1)


@triton.jit
def _spreads(
    frame: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Store a weighted mean as the origin, and return half of each row's largest offset from it."""
    spreads = tl.zeros(ids.shape, FORM.real)
    STEP: tl.constexpr = FORM.lanes * (WIDE_CHUNKS if FORM.chunks >= WIDE_CHUNKS else 1)
    for first in range(0, FORM.width, STEP):
        columns = first + tl.arange(0, STEP)
        tile = load_rows(values, units, ids, columns, FORM)
        origin = tl.sum(tile * shares[:, None], 0)
        tl.store(frame + 2 + columns, origin, columns < FORM.width)
        spreads = tl.maximum(spreads, tl.max(tl.abs(tile * 0.5 - origin[None, :] * 0.5), 1))
    return spreads


@Kernel
def _find_frame(
    frame: tl.tensor,
    counters: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    count: tl.tensor,
    FORM: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    """A trimmed mean and a median spread of a few rows, which outliers cannot move."""
    tl.store(counters + tl.arange(0, COUNTERS), 0)
    ids = tl.arange(0, SAMPLE_ROWS).to(tl.int64) * count // SAMPLE_ROWS
    shares = tl.full(ids.shape, CENTRED / SAMPLE_ROWS, FORM.real)
    spreads = _spreads(frame, values, units, ids, shares, FORM)
    if CENTRED:
        inner = (_ranks(spreads) < SAMPLE_ROWS * 3 // 4).to(FORM.real)
        spreads = _spreads(frame, values, units, ids, inner / tl.sum(inner), FORM)
    zeros = tl.sum((spreads == 0).to(tl.int32))
    median = tl.max(tl.where(_ranks(spreads) < (SAMPLE_ROWS + zeros + 1) // 2, spreads, 0.0))
    median = tl.maximum(tl.where(median > 0, median, 1.0), 64 / FORM.precision.largest)
    if units is not None:
        median = tl.maximum(median, 1 / WILD)  # so that the square of a whole unit stays finite
    tl.store(frame, 1 / median * (TYPICAL / 2))
    tl.store(frame + 1, tl.minimum(median * WILD, FORM.precision.largest))


@triton.jit
def round_columns(
    values: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    ids: tl.tensor,
    columns: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile in float16, the same unrounded, what that lost, and the origin's coordinates."""
    scale, limit = tl.load(frame), tl.load(frame + 1)
    tile = load_rows(values, units, ids, columns, FORM)
    origin = tl.load(frame + 2 + columns, columns < FORM.width, 0.0)
    placed = tl.minimum(tl.maximum(tile - origin[None, :], -limit), limit) * scale
    placed = (placed + (tile - tile)).to(tl.float32)  # NaN unless the value is finite
    rounded = tl.minimum(tl.maximum(placed, -FLOAT16_MAX), FLOAT16_MAX).to(tl.float16)
    return rounded, placed, placed - rounded.to(tl.float32), (origin * scale).to(tl.float32)


@triton.jit
def measure_rounding(
    counters: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    ids: tl.tensor,
    squares: tl.tensor,
    residues: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """From sums of squares: each row's squared length, length and residue, and if it is clamped."""
    scale, limit = tl.load(frame), tl.load(frame + 1)
    tl.store(counters + FAILED + 0 * ids, 1, squares != squares)
    if units is not None:
        # An all-zero row is a unit vector along an axis of its own.
        squares += tl.where(is_blank(units, ids), (scale * scale).to(tl.float32), 0.0)
    lengths = tl.sqrt(squares)
    wild = lengths > (limit * scale).to(tl.float32) * 0.99
    return squares, lengths, tl.sqrt(residues) + lengths * 2.0**-22 + 2.0**-21, wild


@triton.jit
def centre_edges(
    measures: tl.tuple,
    offset: tl.tensor,
    exists: tl.tensor,
    error: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """From `measure_rounding`, the origin's squared coordinates, and a `square_error`."""
    squares, lengths, residues, wild = measures
    reaches = tl.maximum(lengths + residues, residues / RESIDUE)
    if PRODUCT:
        # The reference rounds the uncentred products.
        reaches += (lengths + tl.sqrt(tl.sum(offset))) * (FORM.precision.error / RESIDUE)
        wild |= reaches > WILD * 2.0**22
        biases, doubts = tl.where(wild, HUGE / 64, 0.0), 0 * lengths
        reaches = tl.where(wild, 1.0, reaches)
    else:
        doubts = squares * error
        biases = (doubts - squares) / 2
    biases = tl.where(exists, biases, -HUGE)
    high = _bfloat16_part(biases)
    middle = _bfloat16_part(biases - high)
    doubts = tl.where(wild, HUGE, _round_up(doubts))
    part = tl.arange(0, CENTRE_EDGE)[None, :]
    edge = tl.where(part == 0, high[:, None], 0.0)
    edge = tl.where(part == 1, middle[:, None], edge)
    edge = tl.where(part == 2, (biases - high - middle)[:, None], edge)
    edge = tl.where(part == REACH, _round_up(reaches)[:, None], edge)
    return tl.where(part == DOUBT, doubts[:, None], edge).to(tl.bfloat16)


@triton.jit
def _round_tile(
    number: tl.tensor,
    counters: tl.tensor,
    sketch: tl.tensor,
    edges: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    count: tl.tensor,
    stored: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    slots, exists = tile_slots(number, stored, FORM.tile_rows)
    ids = tl.minimum(slots, count - 1)
    squares, residues = tl.zeros(ids.shape, tl.float32), tl.zeros(ids.shape, tl.float32)
    offset = tl.full((FORM.lanes,), 0, tl.float32)
    for first in range(0, TILES.width, FORM.lanes):
        columns = first + tl.arange(0, FORM.lanes)
        rounded, placed, lost, shift = round_columns(values, units, frame, ids, columns, FORM)
        inside = exists[:, None] & (columns[None, :] < TILES.width)
        tl.store(sketch + slots[:, None] * TILES.width + columns[None, :], rounded, inside)
        squares += tl.sum(placed * placed, 1)
        residues += tl.sum(lost * lost, 1)
        offset += shift * shift

    measures = measure_rounding(counters, units, frame, ids, squares, residues)
    if edges.dtype.element_ty == tl.float32:
        squares, lengths, residues, wild = measures
        accumulation = (TILES.width + 16) * 2.0**-23
        errors = residues + (RESIDUE + accumulation) * (lengths + residues)
        squares = tl.where(wild, INFINITY, squares)
        if units is not None:
            squares = tl.where(is_blank(units, ids), -1.0, squares)
        tl.store(edges + slots * ROW_EDGE + ERROR, _round_up(errors), exists)
        tl.store(edges + slots * ROW_EDGE + SQUARE, squares, exists)
    else:
        edge = centre_edges(measures, offset, slots < count, square_error(FORM), FORM, PRODUCT)
        part = tl.arange(0, CENTRE_EDGE)[None, :]
        tl.store(edges + slots[:, None] * CENTRE_EDGE + part, edge, exists[:, None])


@Kernel
def _round(
    counters: tl.tensor,
    x_sketch: tl.tensor,
    x_edges: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    x_frame: tl.tensor,
    y_sketch: tl.tensor,
    y_edges: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    y_frame: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    padded: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """Rows, centres, or both: a small call cannot afford a launch for each."""
    y_tile = tl.program_id(0) - tl.cdiv(n, FORM.tile_rows)
    if x is not None:  # noqa: SIM102, since this test is made when compiling
        if y_tile < 0:
            _round_tile(
                tl.program_id(0),
                counters,
                x_sketch,
                x_edges,
                x,
                x_units,
                x_frame,
                n,
                n,
                FORM,
                TILES,
                PRODUCT,
            )
    if y is not None:  # noqa: SIM102
        if y_tile >= 0:
            _round_tile(
                y_tile,
                counters,
                y_sketch,
                y_edges,
                y,
                y_units,
                y_frame,
                m,
                padded,
                FORM,
                TILES,
                PRODUCT,
            )


def find_frame(rows: Rows, centred: bool = True) -> tuple[Array, Array]:
    """A scale, a limit and an origin. They decide how much is proven, never what is found.

    With them come new counters, since a small call cannot afford a launch to clear those.
    """
    form, values = form_of(rows), rows.values
    frame, counters = (
        cp.empty(form.width + 2, rows.precision.dtype),
        cp.empty(COUNTERS.value, np.int64),
    )
    _find_frame(
        1,
        frame,
        counters,
        values,
        rows.units,
        len(values),
        FORM=form,
        CENTRED=centred,
        num_warps=4 * (WIDE_CHUNKS.value if form.chunks >= WIDE_CHUNKS.value else 1),
    )
    return frame, counters


def sketch(
    rows: Rows | None,
    centres: Rows | None,
    frames: tuple[Array, Array],
    counters: Array,
    tiles: Tiles,
    metric: Metric,
) -> tuple[Sketch, Sketch]:
    """The sketches of rows and of centres, each in its frame. An absent one's is empty."""
    x = y = _ABSENT
    x_given: tuple[Array, ...] = (None, None, None)
    y_given = x_given
    padded = 0
    if rows:
        form, count = form_of(rows), len(rows.values)
        edges = cp.empty((count, ROW_EDGE.value), np.float32)
        x = Sketch(cp.empty((count, tiles.width), np.float16), edges, count)
        x_given = rows.values, rows.units, frames[0]
    if centres:
        form, count = form_of(centres), len(centres.values)
        padded = ceil_div(count, CENTRE_PADDING) * CENTRE_PADDING
        edges = cp.empty((padded, CENTRE_EDGE.value), ml_dtypes.bfloat16)
        y = Sketch(cp.empty((padded, tiles.width), np.float16), edges, count)
        y_given = centres.values, centres.units, frames[1]
    _round(
        ceil_div(x.length, form.tile_rows) + ceil_div(padded, form.tile_rows),
        *(counters, x.values, x.edges, *x_given, y.values, y.edges, *y_given),
        *(x.length, y.length, padded),
        FORM=form,
        TILES=tiles,
        PRODUCT=metric.product,
    )
    return x, y


def find_frames(rows: Rows, centres: Rows, metric: Metric) -> tuple[tuple[Array, Array], Array]:
    """The frames for one search, and its counters."""
    frame, counters = find_frame(centres)
    # Moving the rows would change which product is largest.
    return (find_frame(rows, centred=False)[0] if metric.product else frame, frame), counters


def sketch_both(
    rows: Rows, centres: Rows, tiles: Tiles, metric: Metric
) -> tuple[Sketch, Sketch, Array]:
    """The sketches for one search, and its counters."""
    frames, counters = find_frames(rows, centres, metric)
    return *sketch(rows, centres, frames, counters, tiles, metric), counters
