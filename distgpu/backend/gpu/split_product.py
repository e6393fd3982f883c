"""A tile of a matrix product from staged rows, in runs of columns that are summed apart."""

import triton
import triton.language as tl

PLAIN_RUNS = tl.constexpr(16)
"""The sums of more runs than this are added with compensation."""


@triton.jit
def tile_at(staged: tl.tensor, first: tl.tensor, rows: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Pointers to the first run of some rows, which are counted from `first`."""
    STRIDE: tl.constexpr = TILES.parts * TILES.width
    return staged + first * STRIDE + (rows[:, None] * STRIDE + tl.arange(0, TILES.depth)[None, :])


@triton.jit
def _load_run(pointers: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(tl.constexpr(TILES.parts)):
        parts += (tl.load(pointers + part * TILES.width),)
    return parts


@triton.jit
def hold_runs(x: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """Rows that meet several tiles of the others are loaded once."""
    held: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(TILES.width // TILES.depth)):
        held += (_load_run(x + index * TILES.depth, TILES),)
    return held


@triton.jit
def _add_run(x: tl.tuple, y: tl.tuple, run: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    if TILES.is_split:
        # The small products come first, while the sum is too small to truncate them.
        if TILES.parts == 3:
            run = tl.dot(x[0], y[2].T, tl.dot(x[2], y[0].T, run))
        if TILES.has_both_lows:
            run = tl.dot(x[1], y[1].T, run)
        run = tl.dot(x[1], y[0].T, run)
        run = tl.dot(x[0], y[1].T, run)
    return tl.dot(x[0], y[0].T, run, input_precision="ieee", out_dtype=run.dtype)


@triton.jit
def products(x: tl.tensor, y: tl.tensor, REAL: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    """`x` is held runs or pointers, and `y` pointers."""
    zeros = tl.full((TILES.rows, TILES.others), 0, REAL)
    totals, carries = zeros, zeros
    # Triton would turn a plain addition into the tensor cores' own, so these are multiply-adds.
    if TILES.steps > 1:
        for index in tl.static_range(len(x)):
            run = _add_run(x[index], _load_run(y + index * TILES.depth, TILES), zeros, TILES)
            totals = tl.fma(run, 1.0, totals) if index else run
    else:
        for first in range(0, TILES.width, TILES.depth):
            x_run, y_run = _load_run(x + first, TILES), _load_run(y + first, TILES)
            if TILES.parts == 1 or TILES.width == TILES.depth:
                totals = _add_run(x_run, y_run, totals, TILES)
            elif TILES.width <= PLAIN_RUNS * TILES.depth:
                totals = tl.fma(_add_run(x_run, y_run, zeros, TILES), 1.0, totals)
            else:
                run = _add_run(x_run, y_run, carries, TILES)
                sums = totals + run
                totals, carries = sums, run - (sums - totals)
    return totals
