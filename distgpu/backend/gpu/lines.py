"""Store a tile of products from the threads that hold it, with nothing passed between them.

Tensor cores give a thread two columns of each eight, and a store wants four side by side. So the
others are dealt to a product's columns in another order, and the tile is read as lines of 16.
On a card that deals threads differently, the result is the same and Triton moves the values.
"""

import triton
import triton.language as tl

LINE, SHARED_ROWS = tl.constexpr(16), tl.constexpr(8)


@triton.jit
def dealt(TILES: tl.constexpr) -> tl.tensor:
    """Which of a tile's others each column of the product is."""
    columns = tl.arange(0, TILES.others)
    return columns & 0xFFF1 | (columns & 6) << 1 | (columns & 8) >> 2


@triton.jit
def as_lines(products: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """By a thread's own rows, by its lines, by the rows that threads share out, and by column."""
    PASSES: tl.constexpr = TILES.rows // (2 * SHARED_ROWS * TILES.warps)
    LINES: tl.constexpr = TILES.others // LINE
    products = tl.reshape(products, (PASSES, TILES.warps, 2, SHARED_ROWS, LINES, 2, 4, 2))
    products = tl.permute(products, (0, 2, 4, 1, 3, 6, 5, 7))
    return tl.reshape(products, (2 * PASSES, LINES, SHARED_ROWS * TILES.warps, LINE))


@triton.jit
def _row(own: tl.tensor, shared: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    warp = own // 2 * TILES.warps + shared // SHARED_ROWS
    return (warp * 2 + own % 2) * SHARED_ROWS + shared % SHARED_ROWS


@triton.jit
def line_places(TILES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column in the tile of each value of `as_lines`."""
    own = tl.arange(0, TILES.rows // (SHARED_ROWS * TILES.warps))[:, None, None, None]
    shared = tl.arange(0, SHARED_ROWS * TILES.warps)[None, None, :, None]
    lines = tl.arange(0, TILES.others // LINE)[None, :, None, None]
    return _row(own, shared, TILES), lines * LINE + tl.arange(0, LINE)[None, None, None, :]


@triton.jit
def store_lines(
    corner: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """In two dimensions, where Triton deals threads as they are. Streamed, it spares the cache.

    With a `STEP` of 1 the rows are not aligned, and a line would mostly fill parts of memory
    sectors. Lines are then written in pairs.
    """
    SPAN: tl.constexpr = 2 * LINE if STEP == 1 else LINE
    SPANS: tl.constexpr = TILES.others // SPAN
    SHARED: tl.constexpr = values.shape[2]
    spans = tl.arange(0, values.numel // SPAN)[:, None]
    rows = _row(spans // SHARED // SPANS, spans % SHARED, TILES)
    columns = spans // SHARED % SPANS * SPAN + tl.arange(0, SPAN)[None, :]
    if STEP == 1:
        values = tl.reshape(values, (values.shape[0] * SPANS, 2, SHARED, LINE))
        values = tl.permute(values, (0, 2, 1, 3))
    exists, values = (rows < height) & (columns < width), tl.reshape(values, columns.shape)
    tl.store(corner + rows * stride + columns, values, exists, cache_modifier=".cs")
