"""The memory that the GPU's operations take."""

from distgpu.backend.footprint import Footprint, Searching, Workspace
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.matrix_tiles import DEEPEST, FEWEST_OTHERS
from distgpu.backend.gpu.patches import MOST_PADDING
from distgpu.backend.gpu.recheck import MARK_BYTES
from distgpu.backend.gpu.screen import (
    PARTS,
    PRODUCT_BYTES,
    PROGRAMS_A_MULTIPROCESSOR,
    SHORTLIST_SPANS,
)
from distgpu.backend.gpu.tiles import CENTRE_PADDING, split_is_faster, tiles_for
from distgpu.backend.gpu.tracker import SHORTLIST_CENTRES

EDGE, CENTRE_EDGE, LEADER, LABEL, QUAD, STRIP, HASH = 12, 32, 12, 4, 16, 8, 8
LISTS = 96
"""Lists of rows and of moves, distances, and a sort's scratch."""
AUTO_PRODUCTS = 8 << 20
ROUNDING = 1 << 20
"""Counters, and what a pool adds to small arrays."""


def _matrix_footprint(searching: Searching) -> Footprint:
    """Both operations copy both sides, and a product lists the parts of rows that it must mend."""
    size, others = searching.precision.dtype.itemsize, searching.centres
    units = 2 * size
    staged = (searching.width + DEEPEST + 2) * size + units + HASH
    strips = STRIP * (others // FEWEST_OTHERS + 1)
    fixed = (others + 2 * MOST_PADDING) * staged + ROUNDING
    return Footprint(units * searching.metric.unit_rows, 0, staged + strips, fixed, ())


def _search_footprint(searching: Searching) -> Footprint:
    """Each side is sketched or turned, and may be copied without its repeated rows."""
    width, size = searching.width, searching.precision.dtype.itemsize
    padded = tiles_for(current_card().architecture, width, False).width
    row = (2 * padded + CENTRE_EDGE + width * size + LISTS) * (searching.method == "neighbours")
    padding = ROUNDING + 2 * MOST_PADDING * width * size
    return Footprint(0, 0, row, padding + searching.centres * row, ())


def footprint(searching: Searching) -> Footprint:
    if searching.method == "matrix":
        return _matrix_footprint(searching)
    if searching.method in ("within room", "neighbours"):
        return _search_footprint(searching)
    width, _, metric, precision, centres, method = searching
    card = current_card()
    tiles, shortlists = tiles_for(card.architecture, width, False), centres >= SHORTLIST_CENTRES
    sketch, padded = 2 * tiles.width + EDGE, centres + CENTRE_PADDING
    prepared = 2 * precision.dtype.itemsize * metric.unit_rows
    tracked = sketch + LABEL + QUAD * (3 if shortlists else 1)

    leader = LEADER * (PARTS.value if shortlists else 1)
    passing = sketch + leader * max(tiles.spans, SHORTLIST_SPANS * shortlists) + LISTS
    # Few rows are screened in more spans, to fill the card.
    filling = PROGRAMS_A_MULTIPROCESSOR * card.multiprocessors * tiles.rows * leader
    workspaces = [
        Workspace(leader * (padded // tiles.centres), filling),
        Workspace(padded // 8, max(MARK_BYTES, tiles.rows * padded // 8)),
    ]
    if method == "split" or split_is_faster(1, centres, width):
        products = PRODUCT_BYTES if method == "split" else AUTO_PRODUCTS
        workspaces.append(Workspace(8 * padded, 2 * max(products, 4 * tiles.rows * padded)))
    # The centres, and an eighth of them again when they move.
    sketches = (padded + centres // 8 + CENTRE_PADDING) * (2 * tiles.width + CENTRE_EDGE + prepared)
    return Footprint(prepared, tracked, passing, sketches + ROUNDING, tuple(workspaces))
