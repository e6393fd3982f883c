"""How a matrix product is cut up: measured on an H100, with a safe choice for other cards."""

from dataclasses import dataclass, replace
from functools import cache

from distgpu.backend.gpu.launch import ceil_div
from distgpu.backend.gpu.tiles import HOPPER
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import FLOAT32, Precision

WARPS_A_MULTIPROCESSOR = 24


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
    """The most tiles of the others that one program meets. If several, it holds its rows."""
    parts: int = 2
    """A row is staged whole, or as two float16 halves. A third part has what those leave."""
    has_both_lows: bool = False
    """Whether the product of the two low halves is added too."""
    width: int = 0
    """The padded width."""

    @property
    def is_split(self) -> bool:
        return self.parts > 1

    def steps_for(self, count: int, length: int, multiprocessors: int) -> int:
        """Fewer where the card would not be filled. It changes no bit."""
        steps, wanted = self.steps, WARPS_A_MULTIPROCESSOR * multiprocessors
        warps = ceil_div(count, self.rows) * self.warps
        while steps > 1 and warps * ceil_div(length, steps * self.others) < wanted:
            steps //= 2
        return steps

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# The first entry that holds a row's columns is taken; the last is for all wider rows.
# A tile needs more threads than either side has rows, or Triton finishes it in a slower layout.
_HOPPER = {
    32: MatrixTiles(64, 64, depth=32, warps=4, stages=3, registers=128, steps=16),
    128: MatrixTiles(128, 64, depth=64, warps=8, stages=3, steps=16),
    None: MatrixTiles(128, 128, depth=64, warps=8, stages=3),
}
_SAFE = {None: MatrixTiles(128, 64, depth=32, warps=8, stages=3)}
_WHOLE = MatrixTiles(64, 64, depth=16, warps=4, stages=2, parts=1)
EXACTING_DEPTH = 32
"""For inner products and cosines, whose bounds leave less room for truncation."""
SHORT_WIDTH, SHORTER_WIDTH, SHORT_DEPTH = 48, 24, 16
"""A short plain product loses so little that halves match it only with all four of their products
in short runs, and a shorter one only with a third part."""

_ALL = [*_HOPPER.values(), *_SAFE.values(), _WHOLE]
DEEPEST, FEWEST_OTHERS = max(tiles.depth for tiles in _ALL), min(tiles.others for tiles in _ALL)


@cache
def matrix_tiles(
    architecture: int, width: int, metric: Metric, precision: Precision
) -> MatrixTiles:
    table = _HOPPER if architecture == HOPPER else _SAFE
    tiles = next(tiles for most, tiles in table.items() if most is None or width <= most)
    if precision != FLOAT32:
        tiles = _WHOLE
    elif metric.product and width <= SHORTER_WIDTH:
        tiles = replace(tiles, rows=128, warps=8, depth=SHORT_DEPTH, has_both_lows=True, parts=3)
    elif metric.product and width <= SHORT_WIDTH:
        tiles = replace(tiles, depth=SHORT_DEPTH, has_both_lows=True)
    elif metric.product or metric.unit_rows:
        tiles = replace(tiles, depth=min(tiles.depth, EXACTING_DEPTH))
    return replace(tiles, width=ceil_div(width, tiles.depth) * tiles.depth)
