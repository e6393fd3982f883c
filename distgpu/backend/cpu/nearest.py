"""Exact nearest centres: screen all pairs, and measure directly what the screen leaves open."""

import numpy as np

from distgpu.backend.cpu.device import blocks, side_by_side
from distgpu.backend.cpu.leaders import FUSED_WIDTH, TILE_ROWS, leaders
from distgpu.backend.cpu.reference import pair_distances, reference
from distgpu.backend.cpu.screen import Frame, Screen, at_least, at_most
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Drift, Rows

LEAST_BLOCK_ROWS = 64
"""BLAS needs this many rows to keep busy, however many centres there are."""
PAIR_VALUES = 16
"""Measuring a listed pair takes as much memory as this many scores."""


def _search(
    rows: Rows, ids: np.ndarray, centres: Rows, metric: Metric, screen: Screen
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Labels, with an upper bound on the distance to that centre and a lower one to any other."""
    placed, squares = screen.place(rows, ids)
    labels, best, others = leaders(placed, screen.placed)

    threshold = screen.least(best, squares, labels)
    if not metric.product:
        upper = at_most(threshold, squares)
        threshold -= rows.precision.error * upper**2
    if rows.units is not None:
        blank = rows.units[ids, 1] == 0
        labels[blank], threshold[blank] = 0, np.inf

    unproven = np.flatnonzero(others >= threshold)
    others[unproven] = best[unproven]
    for start, stop in blocks(len(unproven), 2 * PAIR_VALUES * len(screen.placed)):
        slots = unproven[start:stop]
        candidates = placed[slots] @ screen.placed.T >= threshold[slots, None]
        slot, centre = np.divmod(np.flatnonzero(candidates), len(screen.placed))
        distances = reference(rows, centres, ids[slots[slot]], centre, metric)
        order = np.lexsort((-distances if metric.product else distances, slot))
        labels[slots] = centre[order[np.searchsorted(slot, np.arange(len(slots)))]]
    if metric.product:
        return labels, best, others
    return labels, upper, at_least(others, squares)


def _blocks(count: int, screen: Screen) -> list[tuple[int, int]]:
    centres, width = screen.placed.shape
    if width <= FUSED_WIDTH:  # no products are stored, so a block's size need only share the work
        return blocks(count, max(64, centres // 16), TILE_ROWS)
    return blocks(count, centres + width, LEAST_BLOCK_ROWS)


def nearest(
    rows: Rows, centres: Rows, metric: Metric, method: str
) -> tuple[np.ndarray, np.ndarray]:
    """Both methods are one here: a block's products are reduced while they are in the cache."""
    row_frame = Frame.around(rows, centred=False) if metric.product else None
    screen = Screen(centres, metric, Frame.around(centres), row_frame)

    def label(start: int, stop: int) -> np.ndarray:
        return _search(rows, np.arange(start, stop), centres, metric, screen)[0]

    labels = np.concatenate(side_by_side(label, _blocks(len(rows.values), screen)))
    return pair_distances(rows, centres, labels, metric), labels


class Tracker:
    """Hamerly's bounds, with the centres that moved most scored again."""

    skips_rows = True

    def __init__(self, rows: Rows, metric: Metric, n_centres: int) -> None:
        self.rows, self.metric, self.frame = rows, metric, Frame.around(rows)
        count = len(rows.values)
        self.labels = np.empty(count, np.int32)
        self.upper, self.lower = np.empty(count), np.empty(count)

    def assign(self, centres: Rows, drift: Drift | None) -> np.ndarray:
        screen = Screen(centres, self.metric, self.frame)
        stale = np.arange(len(self.labels)) if drift is None else self._stale(centres, drift)

        def search(start: int, stop: int) -> None:
            ids = stale[start:stop]
            found = _search(self.rows, ids, centres, self.metric, screen)
            self.labels[ids], self.upper[ids], self.lower[ids] = found

        side_by_side(search, _blocks(len(stale), screen))
        return self.labels.copy()

    def _stale(self, centres: Rows, drift: Drift) -> np.ndarray:
        """Loosen the bounds by the drift, and list the rows whose label they no longer prove."""
        grow = 1 + 4 * self.rows.precision.error
        self.upper += drift.distances.astype(float)[self.labels] * self.frame.scale
        self.upper *= grow
        with np.errstate(invalid="ignore"):  # infinite bounds prove nothing, and nor does NaN
            self.lower -= float(drift.rest[0]) * self.frame.scale * grow
        if len(drift.movers):
            self._score_movers(centres, drift)
        return np.flatnonzero(~(self.upper < self.lower))

    def _score_movers(self, centres: Rows, drift: Drift) -> None:
        hopeful = np.flatnonzero(self.upper < self.lower)
        screen = Screen(centres.take(drift.movers), self.metric, self.frame)

        def confirm(start: int, stop: int) -> None:
            ids = hopeful[start:stop]
            placed, squares = screen.place(self.rows, ids)
            labels, best, second = leaders(placed, screen.placed)
            others = np.where(drift.movers[labels] == self.labels[ids], second, best)
            self.lower[ids] = np.minimum(self.lower[ids], at_least(others, squares))

        side_by_side(confirm, _blocks(len(hopeful), screen))


track = Tracker
