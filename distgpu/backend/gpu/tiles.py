"""How the screen cuts up its work: measured on an H100, with a safe choice for other cards."""

from dataclasses import dataclass, replace
from functools import cache

from distgpu.backend.precision import power_of_two

HOPPER = 90
CENTRE_PADDING = 256
"""Centres are stored in whole tiles of the widest kind."""


@dataclass(frozen=True, eq=False)
class Tiles:
    rows: int
    centres: int
    warps: int
    stages: int
    registers: int | None = None
    depth: int = 0
    """Columns in one product. If that is all of them, a tile of rows is loaded only once."""
    spans: int = 1
    """Programs that share a tile of rows, so that the rows in flight stay in the L2 cache."""
    ahead: int = 0
    """How many rows ahead of its own a program fetches listed rows."""
    resident: int = 2
    """Programs that one multiprocessor runs at once."""
    width: int = 0
    """The padded width."""
    integers: bool = False

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# The first entry that holds a row's bytes is taken; the last is for all wider rows.
_HOPPER = {
    128: Tiles(128, 64, warps=4, stages=3, registers=168, resident=3),
    256: Tiles(128, 64, warps=4, stages=3, ahead=3 << 14),
    512: Tiles(128, 64, warps=8, stages=4, resident=1),
    None: Tiles(128, 256, warps=8, stages=3, spans=4, resident=1),
}
_SAFE = {
    256: Tiles(128, 64, warps=4, stages=2),
    None: Tiles(128, 64, warps=4, stages=3, spans=4),
}
# From this width, up to this many pairs: too few tiles to fill the card, and each of them long.
_SPLIT_WINS = [(4096, 1 << 20)]
_DEPTH_BYTES, _LEAST_DEPTH_BYTES = 128, 32


@cache
def tiles_for(architecture: int, width: int, integers: bool) -> Tiles:
    table, size = _HOPPER if architecture == HOPPER else _SAFE, 1 if integers else 2
    most = next(most for most in table if most is None or width * size <= most)
    depth = max(power_of_two(width), _LEAST_DEPTH_BYTES // size) if most else _DEPTH_BYTES // size
    return replace(table[most], depth=depth, width=-(-width // depth) * depth, integers=integers)


@cache
def reduction_tiles(tiles: Tiles) -> Tiles:
    """For the split method, whose kernel only reads products."""
    return replace(tiles, rows=64, centres=64, warps=4, stages=3, registers=None, spans=1)


def split_is_faster(rows: int, centres: int, width: int) -> bool:
    """Where `method="auto"` takes a library product and then a reduction."""
    return any(width >= least and rows * centres <= pairs for least, pairs in _SPLIT_WINS)
