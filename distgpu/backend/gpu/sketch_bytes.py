"""Sketches of int8 and uint8 rows, which integer tensor cores multiply exactly."""

import cupy as cp
import numpy as np
import triton.language as tl

from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import form_of, load_rows, tile_slots
from distgpu.backend.gpu.sketch import ERROR, LOWEST_INTEGER, ROW_EDGE, SQUARE, Sketch
from distgpu.backend.gpu.tiles import CENTRE_PADDING, Tiles
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows

MAX_WIDTH = 1 << 14
"""Wider rows could overflow int32."""


@Kernel
def _shift_bytes(
    sketch: tl.tensor,
    edges: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    stored: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """Bytes need no rounding. Unsigned ones are moved by 128, which the biases make good."""
    SHIFT: tl.constexpr = 128 * (values.dtype.element_ty == tl.uint8)
    slots, exists = tile_slots(tl.program_id(0), stored, FORM.tile_rows)
    ids = tl.minimum(slots, count - 1)
    squares, sizes = tl.zeros(ids.shape, tl.int32), tl.zeros(ids.shape, tl.int32)
    for first in range(0, TILES.width, FORM.lanes):
        columns = first + tl.arange(0, FORM.lanes)
        tile = load_rows(values, None, ids, columns, FORM).to(tl.int32)
        shifted = tl.where(columns[None, :] < FORM.width, tile - SHIFT, 0)
        inside = exists[:, None] & (columns[None, :] < TILES.width)
        tl.store(sketch + slots[:, None] * TILES.width + columns[None, :], shifted, inside)
        squares += tl.sum(shifted * shifted, 1)
        sizes += tl.sum(tl.abs(tile), 1)
    if edges.dtype.element_ty == tl.float32:
        # Products are exact but the reference's are not, and a bias is rounded up by a half.
        errors = sizes.to(tl.float32) * (255 * FORM.precision.error * PRODUCT) + 0.5
        tl.store(edges + slots * ROW_EDGE + ERROR, errors, exists)
        tl.store(edges + slots * ROW_EDGE + SQUARE, squares.to(tl.float32), exists)
    else:
        biases = SHIFT * (sizes - SHIFT * FORM.width) if PRODUCT else -(squares >> 1)
        tl.store(edges + slots, tl.where(slots < count, biases, LOWEST_INTEGER), exists)


def are_bytes(rows: Rows, centres: Rows) -> bool:
    x, y = rows.values, centres.values
    return x.itemsize == 1 and x.dtype == y.dtype and rows.units is None and x.shape[1] <= MAX_WIDTH


def sketch_bytes(rows: Rows, centres: Rows, tiles: Tiles, metric: Metric) -> tuple[Sketch, Sketch]:
    form = form_of(rows)

    def shift(values: Array, edges: Array) -> Sketch:
        shifted = cp.empty((len(edges), tiles.width), np.int8)
        _shift_bytes(
            ceil_div(len(edges), form.tile_rows),
            *(shifted, edges, values, len(values), len(edges)),
            FORM=form,
            TILES=tiles,
            PRODUCT=metric.product,
        )
        return Sketch(shifted, edges, len(values))

    padded = ceil_div(len(centres.values), CENTRE_PADDING) * CENTRE_PADDING
    x = shift(rows.values, cp.empty((len(rows.values), ROW_EDGE.value), np.float32))
    return x, shift(centres.values, cp.empty(padded, np.int32))
