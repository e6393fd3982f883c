"""Deal a matrix's pairs to threads and lay out its rows, for sums that use no tensor cores."""

from dataclasses import dataclass

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import WARP, Kernel, ceil_div
from distgpu.backend.gpu.rows import tile_slots
from distgpu.backend.gpu.sketch import FAILED
from distgpu.backend.protocol import Array, Rows

THREADS, VECTOR = 256, 4
WARPS, MOST_PADDING = THREADS // WARP, THREADS
TURNED_COLUMNS = tl.constexpr(32)


@dataclass(frozen=True)
class Patch:
    """The pairs that one thread sums, and how many columns it loads at once."""

    rows: int
    others: int
    unrolled: int = 1
    down: int = 16
    """A program's threads form a rectangle of this height."""
    registers: int | None = None

    @property
    def across(self) -> int:
        return THREADS // self.down

    @property
    def tile_rows(self) -> int:
        return self.down * self.rows

    @property
    def tile_others(self) -> int:
        return self.across * self.others

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": WARPS, "maxnreg": self.registers}

    def programs(self, count: int, length: int) -> int:
        return ceil_div(count, self.tile_rows) * ceil_div(length, self.tile_others)


def vector_for(length: int) -> int:
    """How many values one load or store can take, in rows of this length."""
    return 1 if length % VECTOR else VECTOR


@triton.jit
def patch_tile(
    count: tl.tensor, length: tl.tensor, PATCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's first row and first other, and how many of each it has.

    Programs that run together share a tile of the side that is not turned, if there is one.
    """
    if PATCH.down == 1:
        tiles = tl.cdiv(count, PATCH.tile_rows).to(tl.int32)
        x_tile, y_tile = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    else:
        tiles = tl.cdiv(length, PATCH.tile_others).to(tl.int32)
        x_tile, y_tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    x_first, y_first = (
        x_tile.to(tl.int64) * PATCH.tile_rows,
        y_tile.to(tl.int64) * PATCH.tile_others,
    )
    height = tl.minimum(count - x_first, PATCH.tile_rows).to(tl.int32)
    return x_first, y_first, height, tl.minimum(length - y_first, PATCH.tile_others).to(tl.int32)


@triton.jit
def patch_places(PATCH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where each pair's row and other are in their tiles.

    Triton deals the last two axes to threads, so the first two are a thread's own.
    """
    i = tl.arange(0, PATCH.rows)[:, None, None, None] * PATCH.down
    j = tl.arange(0, PATCH.others)[None, :, None, None] * PATCH.across
    down, across = tl.arange(0, PATCH.down), tl.arange(0, PATCH.across)
    return i + down[None, None, :, None], j + across[None, None, None, :]


@triton.jit
def store_patch(
    corner: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PATCH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """From the threads that hold it, `STEP` at a time. The others were `turned` with that step."""
    LINES: tl.constexpr = PATCH.others // STEP
    LINE: tl.constexpr = PATCH.across * STEP
    values = tl.reshape(values, (PATCH.rows, LINES, STEP, PATCH.down, PATCH.across))
    values = tl.reshape(tl.permute(values, (0, 1, 3, 4, 2)), (values.numel // LINE, LINE))
    lines = tl.arange(0, values.shape[0])[:, None]
    rows = lines // (LINES * PATCH.down) * PATCH.down + lines % PATCH.down
    columns = lines // PATCH.down % LINES * LINE + tl.arange(0, LINE)[None, :]
    exists = (rows < height) & (columns < width)
    tl.store(corner + rows * stride + columns, values, exists, cache_modifier=".cs")


@triton.jit
def check_finite(counters: tl.tensor, values: tl.tensor) -> None:
    tl.store(counters + FAILED + tl.full(values.shape, 0, tl.int32), 1, values - values != 0)


@Kernel
def _turn(
    panels: tl.tensor,
    counters: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    padded: tl.tensor,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    parts = tl.cdiv(padded, TURNED_COLUMNS)
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    ids, _ = tile_slots(tile, count, ROWS)
    columns = part * TURNED_COLUMNS + tl.arange(0, TURNED_COLUMNS)[None, :]
    loaded = tl.load(values + ids[:, None] * width + columns, columns < width, 0)
    loaded = loaded.to(panels.dtype.element_ty)
    if counters is not None:
        check_finite(counters, loaded)
    own = tl.arange(0, ROWS)[:, None]
    if STEP > 1:
        own = (
            own // (THREADS * STEP) * (THREADS * STEP)
            + own % STEP * THREADS
            + own // STEP % THREADS
        )
    tl.store(panels + (tile * padded + columns) * ROWS + own, loaded, columns < padded)


def turned(
    rows: Rows, each: int, threads: int, padded: int, counters: Array | None, step: int = 1
) -> Array:
    """Each tile of rows column by column, so that threads side by side read side by side.

    A tile has `each` rows for each of some threads, which get `step` successive ones at a time.
    """
    (count, width), tile_rows = rows.values.shape, each * threads
    panels = cp.empty((ceil_div(count, tile_rows), padded, tile_rows), rows.precision.dtype)
    _turn(
        len(panels) * ceil_div(padded, TURNED_COLUMNS.value),
        *(panels, counters, rows.values, count, width, padded),
        ROWS=tile_rows,
        THREADS=threads,
        STEP=step,
    )
    return panels
