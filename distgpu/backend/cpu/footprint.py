"""The memory that the CPU's operations take."""

from distgpu.backend.cpu.device import BLOCK_VALUES, thread_count
from distgpu.backend.cpu.nearest import LEAST_BLOCK_ROWS, PAIR_VALUES
from distgpu.backend.cpu.pairwise import tile_shape
from distgpu.backend.footprint import Footprint, Searching, Workspace

TRACKED = 20
"""A label and two bounds."""
PASSING = 160
"""Ids, scores and bounds, most of them eight bytes each."""
ENTRY = 88
"""A matrix entry that has to be measured directly."""


def footprint(searching: Searching) -> Footprint:
    width, dtype, metric, precision, centres, method = searching
    size, threads = precision.dtype.itemsize, thread_count()
    prepared = width * size * (dtype != precision.dtype) + (width + 2) * size * metric.unit_rows
    if method in ("within room", "neighbours"):
        return Footprint(prepared, 0, 0, 0, ())
    if method == "matrix":
        # A thread holds a tile of each side and their product, in float64, and a mark an entry.
        height, others = tile_shape(centres)
        tiles = threads * (8 * (width + 2) * (height + others) + 9 * height * others)
        entries = Workspace(ENTRY * others, threads * ENTRY * height * others)
        return Footprint(prepared, 0, PASSING, tiles + centres * (width + 2) * size, (entries,))
    # A thread holds some rows in a screen's frame, their scores, and copies of the unproven ones.
    values = centres + 2 * width + 4
    scores = Workspace(4 * values, 4 * threads * max(2 * BLOCK_VALUES, LEAST_BLOCK_ROWS * values))
    pair_bytes = 4 * PAIR_VALUES
    most_pairs = threads * max(BLOCK_VALUES // (2 * PAIR_VALUES), centres)
    pairs = Workspace(pair_bytes * centres, pair_bytes * most_pairs)
    # The centres in that frame, and an eighth of them again when they move.
    screens = centres * (5 * width + PASSING + (width + 2) * size * metric.unit_rows)
    return Footprint(prepared, TRACKED, PASSING, screens, (scores, pairs))
