"""Follow the nearest centres from round to round, and screen only the rows that need it.

A row keeps its label without a screen if its best listed centre is nearer than every unlisted one.
The unlisted centres that moved most are scored again; the others came no nearer than they moved.
"""

from collections.abc import Iterator

import cupy as cp
import numpy as np

from distgpu.backend.gpu.bounds import Bounds
from distgpu.backend.gpu.contest import contest
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import read_counter
from distgpu.backend.gpu.loosen import loosen, sort_out
from distgpu.backend.gpu.prove import prove
from distgpu.backend.gpu.recheck import recheck
from distgpu.backend.gpu.screen import BATCH_ROWS, screen
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import (
    HOPEFUL,
    STALE,
    Sketch,
    find_frame,
    new_counters,
    require_finite,
    sketch,
)
from distgpu.backend.gpu.tiles import tiles_for
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Drift, Rows

SHORTLIST_CENTRES = 2048
"""With fewer centres, a shortlist costs more to keep than the screens that it saves."""
SKIPPING_PRODUCTS = 1 << 35
"""A smaller screen takes less time than the launches that would skip some of it."""


def skipping_pays(count: int, n_centres: int, width: int) -> bool:
    # With few centres or columns, reading rows and comparing scores set the pace.
    return count * max(n_centres, 128) * max(width, 64) >= SKIPPING_PRODUCTS


def track(rows: Rows, metric: Metric, n_centres: int) -> "Tracker":
    count, width = rows.values.shape
    return Tracker(rows, metric, n_centres, skipping_pays(count, n_centres, width))


class Tracker:
    def __init__(self, rows: Rows, metric: Metric, n_centres: int, skips_rows: bool) -> None:
        count, width = rows.values.shape
        self.rows, self.metric, self.skips_rows = rows, metric, skips_rows
        self.tiles = tiles_for(current_card().architecture, width, False)
        self.frame, counters = find_frame(rows)
        self.sketch = sketch(rows, None, (self.frame, None), counters, self.tiles, metric)[0]
        self.shortlists = n_centres >= SHORTLIST_CENTRES
        if skips_rows:
            self.labels = cp.empty(count, np.int32)
            self.bounds = Bounds.empty(count, self.shortlists)
        require_finite(counters)

    def assign(self, centres: Rows, drift: Drift | None) -> Array:
        counters, count = new_counters(), self.sketch.length
        x, y = self.sketch, self._sketch(centres, counters)
        labels = self.labels if self.skips_rows else cp.empty(count, np.int32)
        search = Search(self.rows, centres, x, y, self.tiles, self.metric, labels, counters)
        if not self.skips_rows:
            recheck(search, prove(search, screen(x, y, self.tiles)))
            return labels
        for order in _batches(cp.arange(count) if drift is None else self._stale(search, drift)):
            self._screen(search, order)
        return labels.copy()

    def _stale(self, search: Search, drift: Drift) -> Array:
        """Settle the rows that their bounds and shortlists can, and list the others."""
        hopeful, stale = (cp.empty(len(self.labels), np.int64) for _ in range(2))
        sort_out(search, self.bounds, self.frame, drift, hopeful, stale)
        movers = None
        if len(drift.movers):
            movers = self._sketch(search.centres.take(drift.movers), search.counters)
        hopeful = hopeful[: read_counter(search.counters, HOPEFUL)]
        contested = self._contested(hopeful)
        for order in _batches(hopeful):
            leaders = (
                screen(self.sketch, movers, self.tiles, order, self.shortlists)
                if movers
                else cp.empty(0, np.float32)
            )
            loosen(search, self.bounds, self.frame, drift, order, leaders, contested, stale)
        if contested is not None:
            contest(search, self.bounds, self.frame, contested, stale)
        return stale[: read_counter(search.counters, STALE)]

    def _screen(self, search: Search, order: Array) -> None:
        leaders = screen(search.x, search.y, self.tiles, order, self.shortlists)
        search, contested = search._replace(counters=new_counters()), self._contested(order)
        unproven = prove(search, leaders, order, self.bounds, contested)
        if contested is not None:
            # The screen has ruled out the unlisted centres, so the list of stale rows is dropped.
            contest(search, self.bounds, self.frame, contested, cp.empty_like(order))
        recheck(search, unproven)

    def _sketch(self, centres: Rows, counters: Array) -> Sketch:
        return sketch(None, centres, (None, self.frame), counters, self.tiles, self.metric)[1]

    def _contested(self, ids: Array) -> Array | None:
        return cp.empty_like(ids) if self.shortlists else None


def _batches(ids: Array) -> Iterator[Array]:
    return (ids[start : start + BATCH_ROWS] for start in range(0, len(ids), BATCH_ROWS))
