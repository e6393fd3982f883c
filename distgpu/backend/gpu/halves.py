"""Stage rows for a matrix product: centred, scaled, and split into two float16 halves."""

from typing import NamedTuple

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.digest import mixed
from distgpu.backend.gpu.launch import Kernel
from distgpu.backend.gpu.matrix_tiles import MatrixTiles
from distgpu.backend.gpu.reference import tree_sum
from distgpu.backend.gpu.rows import INFINITY, form_of, is_blank, load_rows
from distgpu.backend.gpu.sketch import FAILED
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows

TOP = tl.constexpr(2.0**14)
"""A row's largest coordinate is scaled to between this and twice this."""
RANGE = tl.constexpr(2.0**48)
"""Scales stay within this factor, so that the product of two is in range."""
FAINT = tl.constexpr(0.25)
"""The low half of a smaller coordinate underflows, and may be off by 2^-25..."""
DOUBT = tl.constexpr(2.0**13)
"""...which is under 2^-23 of any product that is larger than this."""
FINE = tl.constexpr(2.0**16)
"""Scaled coordinates are squared as integers in steps of its inverse, and so add up exactly."""
SPARE_BITS = tl.constexpr(255)
"""A size leaves these to its rest, so that the sum of two sizes is seldom rounded."""
EXPONENT_BITS = tl.constexpr(511)
"""Of an extra, those that hold the inverse of the scale. The rest can spare them."""
BLANK, WARPS = tl.constexpr(-8.0), 4


class Staged(NamedTuple):
    values: Array
    sizes: Array
    """Each row's squared length or, for products, its doubt. `BLANK` if it has no direction."""
    extras: Array
    """For `unpacked`: the inverse of each row's scale, and the rest of its squared length.

    Rounding that length would lose more than the product does.
    """
    hashes: Array
    """Of each row's values, unless it is for products."""


@triton.jit
def _power_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & (255 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def inverse_power(x: tl.tensor) -> tl.tensor:
    """Exact for a power of two, which a card's division need not be."""
    return (-x.to(tl.int32, bitcast=True) + (254 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def gain_of(frame: tl.tensor) -> tl.tensor:
    """The frame's scale as a power of two, which changes no digit."""
    return _power_below(tl.maximum(tl.load(frame), 2.0**-126))


@triton.jit
def _placed(
    values: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    ids: tl.tensor,
    columns: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    tile = load_rows(values, units, ids, columns, FORM)
    if frame is not None:
        tile -= tl.load(frame + 2 + columns, columns < FORM.width, 0.0)[None, :]
        if FORM.real == tl.float32:
            tile *= gain_of(frame)
    return tile


@triton.jit
def _in_two(squares: tl.tensor, undo: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A squared length in fixed point, as a size and its rest."""
    bits = squares.to(tl.float32).to(tl.int32, bitcast=True) & ~SPARE_BITS
    size, unit = bits.to(tl.float32, bitcast=True), undo * (1 / FINE)
    return size * unit * undo, (squares - size.to(tl.int64)).to(tl.float32) * unit * undo


@triton.jit
def unpacked(extras: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverses of some rows' scales and their rests, which one load has brought."""
    return (extras << 23).to(tl.float32, bitcast=True), extras.to(tl.float32, bitcast=True)


@triton.jit
def _stage_tile(
    outputs: tl.tuple,
    values: tl.tensor,
    units: tl.tensor,
    frame: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    staged, all_sizes, all_extras, all_hashes, counters = outputs
    SHAPE: tl.constexpr = (ids.shape[0], FORM.lanes)
    sizes = tl.full(ids.shape, 0, FORM.real)
    if TILES.is_split:
        highest = tl.full(SHAPE, 1 / RANGE, tl.float32)
        for first in range(0, FORM.width, FORM.lanes):
            tile = _placed(values, units, frame, ids, first + tl.arange(0, FORM.lanes), FORM)
            highest = tl.maximum(highest, tl.abs(tile))
        largest = tl.max(highest, 1)
        undo = _power_below(tl.minimum(largest, RANGE)) * (1 / TOP)
        scales = tl.where(largest < RANGE, inverse_power(undo), 0.0)
    elif not PRODUCT:
        origin = None if frame is None else frame + 2
        sizes = tree_sum(values, units, ids, origin, None, ids * 0, sizes + 1, FORM, False)

    hashes, spoiled = tl.full(SHAPE, 0, tl.uint64), tl.full(SHAPE, 0, FORM.real)
    sums = tl.full(SHAPE, 0, tl.int64)  # of faint coordinates, or of squares
    for first in range(0, TILES.width, FORM.lanes):
        columns = first + tl.arange(0, FORM.lanes)
        tile = _placed(values, units, frame, ids, columns, FORM)
        loaded = load_rows(values, units, ids, columns, FORM)
        spoiled += loaded - loaded
        if not PRODUCT:
            hashes += mixed(loaded.to(FORM.bits, bitcast=True), columns[None, :])
        places = staged + slots[:, None] * (TILES.parts * TILES.width) + columns[None, :]
        inside = columns[None, :] < TILES.width
        if TILES.is_split:
            scaled = tile * scales[:, None]
            left = scaled
            for part in tl.static_range(tl.constexpr(TILES.parts)):
                tl.store(places + part * TILES.width, left.to(tl.float16), inside)
                left -= left.to(tl.float16).to(tl.float32)
            if PRODUCT:
                sums += (tile != 0) & (tl.abs(scaled) < FAINT)
            else:
                steps = (scaled * FINE).to(tl.int32).to(tl.int64)
                sums += steps * steps >> 16
        else:
            tl.store(places, tile, inside)

    # With a size of infinity, all of a row's entries are measured directly.
    if TILES.is_split:
        extras = undo.to(tl.int32, bitcast=True) >> 23
        if PRODUCT:
            sizes = tl.sum(sums, 1).to(tl.float32) * DOUBT
        else:
            sizes, rests = _in_two(tl.sum(sums, 1), undo)
            extras |= rests.to(tl.int32, bitcast=True) & ~EXPONENT_BITS
        tl.store(all_extras + slots, extras)
        sizes = tl.where(largest < RANGE, sizes, INFINITY)
    else:
        sizes = tl.where(sizes < FORM.precision.largest / 8, sizes, INFINITY)
    if units is not None:
        sizes = tl.where(is_blank(units, ids), BLANK, sizes)
    tl.store(all_sizes + slots, sizes)
    tl.store(counters + FAILED + 0 * ids, 1, tl.sum(spoiled, 1) != 0)
    if not PRODUCT:
        tl.store(all_hashes + slots, tl.sum(hashes, 1))


@Kernel
def _stage(
    staged: tl.tensor,
    all_sizes: tl.tensor,
    all_extras: tl.tensor,
    all_hashes: tl.tensor,
    counters: tl.tensor,
    frame: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    y_start: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    PRODUCT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first = tl.cast(tl.program_id(0), tl.int64) * ROWS
    slots = first + tl.arange(0, ROWS)
    outputs = staged, all_sizes, all_extras, all_hashes, counters
    if first < y_start:
        ids = tl.minimum(slots, count - 1)
        _stage_tile(outputs, x, x_units, frame, slots, ids, FORM, TILES, PRODUCT)
    else:
        ids = tl.minimum(slots - y_start, length - 1)
        _stage_tile(outputs, y, y_units, frame, slots, ids, FORM, TILES, PRODUCT)


def stage(
    rows: Rows,
    others: Rows,
    frame: Array | None,
    counters: Array,
    tiles: MatrixTiles,
    metric: Metric,
) -> tuple[Staged, int]:
    """The rows, then the others, and where those start. Last rows are repeated up to whole tiles.

    Each row has a scale of its own, so an outlier costs the others no digits.
    """
    count, length, real = len(rows.values), len(others.values), rows.precision.dtype
    step = _step(rows, tiles)
    y_start = 0 if rows is others else count + -count % step
    end = y_start + length + -length % step
    staged = Staged(
        cp.empty((end, tiles.parts, tiles.width), np.float16 if tiles.is_split else real),
        cp.empty(end, real),
        cp.empty(end, np.int32),
        cp.empty(end, np.uint64),
    )
    _fill(staged, y_start, end, rows, others, frame, counters, tiles, metric)
    return staged, y_start


def restage(
    staged: Staged,
    rows: Rows,
    frame: Array | None,
    counters: Array,
    tiles: MatrixTiles,
    metric: Metric,
) -> None:
    """Put new rows, and no more of them, in place of those before the others."""
    end = len(rows.values) + -len(rows.values) % _step(rows, tiles)
    _fill(staged, end, end, rows, rows, frame, counters, tiles, metric)


def _tile_rows(rows: Rows) -> int:
    return WARPS * form_of(rows).warp_rows // 2


def _step(rows: Rows, tiles: MatrixTiles) -> int:
    return max(tiles.rows, tiles.others, _tile_rows(rows))


def _fill(
    staged: Staged,
    y_start: int,
    end: int,
    rows: Rows,
    others: Rows,
    frame: Array | None,
    counters: Array,
    tiles: MatrixTiles,
    metric: Metric,
) -> None:
    tile_rows = _tile_rows(rows)
    _stage(
        end // tile_rows,
        *(*staged, counters, frame, rows.values, rows.units, others.values, others.units),
        *(len(rows.values), len(others.values), y_start),
        FORM=form_of(rows),
        TILES=tiles,
        PRODUCT=metric.product,
        ROWS=tile_rows,
        num_warps=WARPS,
    )
