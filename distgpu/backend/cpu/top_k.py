"""Exact k nearest: screen all pairs, and measure those that may reach a row's k-th best.

A few queries are quicker by a scan, and narrow rows by a tree. All three give the same bits.
"""

import numpy as np

from distgpu.backend.cpu import scan_search, tree_search
from distgpu.backend.cpu.contest import RUN, Contest, Slack, capacity, enter
from distgpu.backend.cpu.costs import Pairing
from distgpu.backend.cpu.device import side_by_side, thread_count
from distgpu.backend.cpu.least import best_first
from distgpu.backend.cpu.screen import Frame, Screen
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Rows
from distgpu.backend.selection import PAIR_BYTES, Neighbours

BLOCK_ROWS, TILE_SCORES = 384, 384 * 1024
"""A tile of scores is read while it is still in the cache."""
TILE_COPIES = 3
"""A tile of the others is widened, scaled, and placed in a screen's frame."""


def tile_length(width: int, precision: Precision, room: int) -> int:
    """Half of the room is for a tile, and half for searching it."""
    return max(1, room // 2 // (TILE_COPIES * width * precision.dtype.itemsize + 2 * PAIR_BYTES))


def top_k(
    rows: Rows,
    others: Rows,
    k: int,
    metric: Metric,
    room: int,
    gives_up: bool,
    limits: np.ndarray | None = None,
) -> tuple[Neighbours, np.ndarray]:
    if limits is None and scan_search.pays(rows, k):
        found = scan_search.top_k(rows, others, k, metric)
        if scan_search.is_decided(found, rows, others, metric):
            return found, np.empty(0, np.int64)
    if limits is not None or not tree_search.pays(rows, others, k, metric):
        return _screened(rows, others, k, metric, room, gives_up, limits)
    found, left = tree_search.top_k(rows, others, k, metric, room)
    if len(left) and not gives_up:
        found.put(left, _screened(rows.take(left), others, k, metric, room, False, None)[0])
        left = left[:0]
    return found, left


def _screened(
    rows: Rows,
    others: Rows,
    k: int,
    metric: Metric,
    room: int,
    gives_up: bool,
    limits: np.ndarray | None,
) -> tuple[Neighbours, np.ndarray]:
    row_frame = Frame.around(rows, centred=False) if metric.product else None
    screen = Screen(others, metric, Frame.around(others), row_frame)
    (count, width), length = rows.values.shape, len(others.values)
    limits = np.full(count, length) if limits is None else limits.astype(np.int64)
    if rows.units is not None:
        limits[rows.units[:, 1] == 0] = k  # it is as far from all
    found = Neighbours.empty(np, count, k, rows.precision.dtype)
    # Half of a thread's room is for its scores, and half for its rows and their candidates.
    half = room // 2 // thread_count() // 2
    step = max(1, min(BLOCK_ROWS, half // (12 * capacity(length, k) + 4 * width + PAIR_BYTES)))
    error = 0.0 if metric.product else rows.precision.error

    def search(start: int, stop: int) -> None:
        own, size = slice(start, stop), stop - start
        placed, squares = screen.place(rows, np.arange(start, stop))
        slack = Slack(screen.spread(squares), screen.reach, screen.doubt, squares, error)
        contest, pairing = Contest.of(limits[own], k), Pairing.of(rows.take(own), others, metric)
        met = limits[own].max()
        columns = min(met, max(1, min(TILE_SCORES, half // 4) // size // RUN) * RUN)
        buffer = np.empty(size * columns, np.float32)
        for first in range(0, met, columns):
            tile = screen.placed[first : min(first + columns, met)]
            scores = np.matmul(placed, tile.T, out=buffer[: size * len(tile)].reshape(size, -1))
            enter(contest, scores, first, slack, pairing, found.take(own), gives_up)
        found.put(own, best_first(found.take(own), k))

    side_by_side(search, [(start, min(start + step, count)) for start in range(0, count, step)])
    return found, np.flatnonzero(limits == 0)
