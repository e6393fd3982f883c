"""How a matrix product is cut up: measured on an H100, with a safe choice for other cards."""

from dataclasses import dataclass, replace
from functools import cache

from distgpu.backend.gpu.launch import ceil_div
from distgpu.backend.gpu.tiles import HOPPER
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import FLOAT32, Precision


@dataclass(frozen=True, eq=False)
class MatrixTiles:
    rows: int
    others: int
    depth: int
    """Columns in one run. Tensor cores truncate as they add, so runs are summed outside them."""
    warps: int
    stages: int
    registers: int | None = None
    steps: int = 1
    """Tiles of the others that one program meets. With more than one, it holds its rows."""
    parts: int = 2
    """A row is staged as two float16 halves, or whole."""
    is_turned: bool = False
    """Whether a tile is staged column by column, to be summed without tensor cores."""
    has_both_lows: bool = False
    """Whether the product of the two low halves is added too."""
    width: int = 0
    """The padded width."""

    @property
    def strip(self) -> int:
        return self.others * self.steps

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# The first entry that holds a row's columns is taken; the last is for all wider rows.
# A tile needs more threads than either side has rows, or Triton finishes it in a slower layout.
_HOPPER = {
    32: MatrixTiles(64, 64, depth=32, warps=4, stages=3, registers=128, steps=8),
    128: MatrixTiles(128, 64, depth=64, warps=8, stages=3, steps=8),
    None: MatrixTiles(128, 128, depth=64, warps=8, stages=3),
}
_SAFE = {None: MatrixTiles(128, 64, depth=32, warps=8, stages=3)}
_WHOLE = MatrixTiles(64, 64, depth=16, warps=4, stages=2, parts=1)
_TURNED = replace(_WHOLE, stages=1, steps=8, is_turned=True)
EXACTING_DEPTH = 32
"""For inner products and cosines, whose bounds leave less room for truncation."""
PLAIN_WIDTH, SHORT_WIDTH, SHORT_DEPTH = 24, 48, 16
"""A short plain product loses so little that halves match it only with all four of their products
in short runs, and a shorter one not at all."""

_ALL = [*_HOPPER.values(), *_SAFE.values(), _WHOLE]
DEEPEST, FEWEST_OTHERS = max(tiles.depth for tiles in _ALL), min(tiles.others for tiles in _ALL)


@cache
def matrix_tiles(
    architecture: int, width: int, metric: Metric, precision: Precision
) -> MatrixTiles:
    if precision != FLOAT32:
        tiles = _WHOLE
    elif metric.product and width <= PLAIN_WIDTH:
        tiles = _TURNED
    else:
        table = _HOPPER if architecture == HOPPER else _SAFE
        tiles = next(tiles for most, tiles in table.items() if most is None or width <= most)
    is_exacting = metric.product or metric.unit_rows
    depth = min(tiles.depth, EXACTING_DEPTH) if is_exacting else tiles.depth
    if is_short := metric.product and width <= SHORT_WIDTH:
        depth = SHORT_DEPTH
    return replace(tiles, depth=depth, has_both_lows=is_short, width=ceil_div(width, depth) * depth)
