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
BLANK, WARPS = tl.constexpr(-8.0), 4


class Staged(NamedTuple):
    values: Array
    sizes: Array
    """Each row's squared length or, for products, its doubt. `BLANK` if it has no direction."""
    undo: Array
    """The inverse of each row's scale."""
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
def _squares(
    values: tl.tensor, units: tl.tensor, frame: tl.tensor, ids: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Infinity for a row whose distances must all be measured directly."""
    gains = tl.full(ids.shape, 1, FORM.real)
    if frame is None:
        squares = tree_sum(values, units, ids, None, None, None, gains, FORM, False)
    else:
        if FORM.real == tl.float32:
            gains *= gain_of(frame)
        squares = tree_sum(values, units, ids, frame + 2, None, ids * 0, gains, FORM, False)
    if units is not None:
        squares = tl.where(is_blank(units, ids), BLANK, squares)
    return tl.where(squares < FORM.precision.largest / 8, squares, INFINITY)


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
    staged, all_sizes, all_undo, all_hashes, counters = outputs
    sizes = tl.full(ids.shape, 0, FORM.real)
    if not PRODUCT:
        sizes = _squares(values, units, frame, ids, FORM)
    if TILES.parts == 2:
        largest = tl.full(ids.shape, 1 / RANGE, tl.float32)
        for first in range(0, FORM.width, FORM.lanes):
            tile = _placed(values, units, frame, ids, first + tl.arange(0, FORM.lanes), FORM)
            largest = tl.maximum(largest, tl.max(tl.abs(tile), 1))
        undo = _power_below(tl.minimum(largest, RANGE)) * (1 / TOP)
        scales = tl.where(largest < RANGE, inverse_power(undo), 0.0)
        sizes = tl.where(largest < RANGE, sizes, INFINITY)
        tl.store(all_undo + slots, undo)

    hashes, spoiled = tl.full(ids.shape, 0, tl.uint64), tl.full(ids.shape, 0, FORM.real)
    for first in range(0, TILES.width, FORM.lanes):
        columns = first + tl.arange(0, FORM.lanes)
        tile = _placed(values, units, frame, ids, columns, FORM)
        loaded = load_rows(values, units, ids, columns, FORM)
        spoiled += tl.sum(loaded - loaded, 1)
        if not PRODUCT:
            hashes += tl.sum(mixed(loaded.to(FORM.bits, bitcast=True), columns[None, :]), 1)
        places = staged + slots[:, None] * (TILES.parts * TILES.width) + columns[None, :]
        if TILES.is_turned:
            places = (slots // TILES.rows)[:, None] * TILES.width + columns[None, :]
            places = staged + places * TILES.rows + slots[:, None] % TILES.rows
        inside = columns[None, :] < TILES.width
        if TILES.parts == 2:
            scaled = tile * scales[:, None]
            high = scaled.to(tl.float16)
            tl.store(places, high, inside)
            tl.store(places + TILES.width, (scaled - high.to(tl.float32)).to(tl.float16), inside)
            if PRODUCT:
                sizes += tl.sum(tl.where((tile != 0) & (tl.abs(scaled) < FAINT), DOUBT, 0.0), 1)
        else:
            tl.store(places, tile, inside)
    tl.store(all_sizes + slots, sizes)
    tl.store(counters + FAILED + 0 * ids, 1, spoiled != 0)
    if not PRODUCT:
        tl.store(all_hashes + slots, hashes)


@Kernel
def _stage(
    staged: tl.tensor,
    all_sizes: tl.tensor,
    all_undo: tl.tensor,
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
    outputs = staged, all_sizes, all_undo, all_hashes, counters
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
    form, count, length, real = (
        form_of(rows),
        len(rows.values),
        len(others.values),
        rows.precision.dtype,
    )
    tile_rows = WARPS * form.warp_rows // 2
    step = max(tiles.rows, tiles.others, tile_rows)
    y_start = 0 if rows is others else count + -count % step
    end = y_start + length + -length % step
    staged = Staged(
        cp.empty((end, tiles.parts, tiles.width), np.float16 if tiles.parts == 2 else real),
        cp.empty(end, real),
        cp.empty(end, real),
        cp.empty(end, np.uint64),
    )
    _stage(
        end // tile_rows,
        *(*staged, counters, frame, rows.values, rows.units, others.values, others.units),
        *(count, length, y_start),
        FORM=form,
        TILES=tiles,
        PRODUCT=metric.product,
        ROWS=tile_rows,
        num_warps=WARPS,
    )
    return staged, y_start
