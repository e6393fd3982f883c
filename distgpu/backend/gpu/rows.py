"""What all kernels share: the form of the rows, and how to load and list them."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from distgpu.backend.precision import FLOAT64, Precision, sum_lanes
from distgpu.backend.protocol import Rows

TILE_VALUES, WARP_VALUES = 4096, 512
INFINITY = tl.constexpr(float("inf"))


@dataclass(frozen=True, eq=False)
class Form:
    """The compile-time facts of some rows."""

    width: int
    lanes: int
    """Columns are visited this many at a time."""
    levels: int
    chunks: int
    tile_rows: int
    real: tl.dtype
    bits: tl.dtype
    """The integer type of the same size as `real`."""
    precision: Precision

    @property
    def warp_rows(self) -> int:
        """How many pairs one warp measures at a time."""
        return min(32, WARP_VALUES // self.lanes)


def form_of(rows: Rows) -> Form:
    return _form(rows.values.shape[1], rows.precision)


@cache
def _form(width: int, precision: Precision) -> Form:
    lanes = sum_lanes(width)
    types = (tl.float64, tl.int64) if precision == FLOAT64 else (tl.float32, tl.int32)
    tile_rows = min(256, TILE_VALUES // lanes * 4 // precision.dtype.itemsize)
    return Form(
        width, lanes, lanes.bit_length() - 1, -(-width // lanes), tile_rows, *types, precision
    )


@triton.jit
def tile_slots(
    tile: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's positions, and which exist. The others repeat the last, so loads need no mask."""
    slots = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(slots, count - 1), slots < count


@triton.jit
def listed(order: tl.tensor, slots: tl.tensor) -> tl.tensor:
    if order is not None:
        slots = tl.load(order + slots)
    return slots


@triton.jit
def load_rows(
    values: tl.tensor, units: tl.tensor, ids: tl.tensor, columns: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """A tile as the metric sees it, with zeros past the width."""
    pointers = values + ids[:, None] * FORM.width + columns[None, :]
    tile = tl.load(pointers, columns[None, :] < FORM.width, 0.0).to(FORM.real)
    if units is not None:
        tile = tile * tl.load(units + 2 * ids)[:, None] * tl.load(units + 2 * ids + 1)[:, None]
    return tile


@triton.jit
def is_blank(units: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.load(units + 2 * ids + 1) == 0


@triton.jit
def lowest_bit(words: tl.tensor) -> tl.tensor:
    """Its position, read from the exponent of its value."""
    return ((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def append(items: tl.tensor, length: tl.tensor, ids: tl.tensor, chosen: tl.tensor) -> None:
    """Add the chosen ids to a list. Its order varies from run to run, and reaches no result."""
    ones = chosen.to(tl.int32)
    start = tl.atomic_add(length, tl.sum(ones).to(tl.int64), sem="relaxed")
    tl.store(items + start + tl.cumsum(ones) - 1, ids, chosen)
