"""Follow the nearest centres from round to round, and screen only the rows that need it.

A row keeps its label without a screen if its best listed centre is nearer than every unlisted one.
The unlisted centres that moved most are scored again; the others came no nearer than they moved.
"""

from collections.abc import Iterator

import cupy as cp
import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.bounds import Bounds
from distgpu.backend.gpu.contest import contest
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.loosen import loosen, sort_out
from distgpu.backend.gpu.prove import prove
from distgpu.backend.gpu.recheck import recheck
from distgpu.backend.gpu.screen import BATCH_ROWS, screen
from distgpu.backend.gpu.search import Search
from distgpu.backend.gpu.sketch import (
    FAILED,
    HOPEFUL,
    STALE,
    Sketch,
    find_frame,
    new_counters,
    sketch_centres,
    sketch_rows,
)
from distgpu.backend.gpu.tiles import tiles_for
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Drift, NonFiniteError, Rows

SHORTLIST_CENTRES = 2048
"""With fewer centres, a shortlist costs more to keep than the screens that it saves."""


class Tracker:
    def __init__(self, rows: Rows, metric: Metric, n_centres: int) -> None:
        count, width = rows.values.shape
        self.rows, self.metric = rows, metric
        self.tiles = tiles_for(current_card().architecture, width, False)
        self.frame, counters = find_frame(rows), new_counters()
        self.sketch = sketch_rows(rows, self.frame, counters, self.tiles, metric)
        self.labels = cp.empty(count, np.int32)
        self.shortlists = n_centres >= SHORTLIST_CENTRES
        self.bounds = Bounds.empty(count, self.shortlists)
        if to_host(counters)[FAILED]:
            raise NonFiniteError

    def assign(self, centres: Rows, drift: Drift | None) -> Array:
        counters = new_counters()
        sketches = self.sketch, self._sketch(centres, counters)
        search = Search(
            self.rows, centres, *sketches, self.tiles, self.metric, self.labels, counters
        )
        stale = cp.arange(len(self.labels)) if drift is None else self._stale(search, drift)
        for order in _batches(stale):
            self._screen(search, order)
        return self.labels.copy()

    def _stale(self, search: Search, drift: Drift) -> Array:
        """Settle the rows that their bounds and shortlists can, and list the others."""
        hopeful, stale = (cp.empty(len(self.labels), np.int64) for _ in range(2))
        sort_out(search, self.bounds, self.frame, drift, hopeful, stale)
        movers = None
        if len(drift.movers):
            movers = self._sketch(search.centres.take(drift.movers), search.counters)
        hopeful = hopeful[: to_host(search.counters)[HOPEFUL]]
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
        return stale[: to_host(search.counters)[STALE]]

    def _screen(self, search: Search, order: Array) -> None:
        leaders = screen(search.x, search.y, self.tiles, order, self.shortlists)
        search, contested = search._replace(counters=new_counters()), self._contested(order)
        unproven = prove(search, leaders, order, self.bounds, contested)
        if contested is not None:
            # The screen has ruled out the unlisted centres, so the list of stale rows is dropped.
            contest(search, self.bounds, self.frame, contested, cp.empty_like(order))
        recheck(search, unproven)

    def _sketch(self, centres: Rows, counters: Array) -> Sketch:
        return sketch_centres(centres, self.frame, counters, self.tiles, self.metric)

    def _contested(self, ids: Array) -> Array | None:
        return cp.empty_like(ids) if self.shortlists else None


def _batches(ids: Array) -> Iterator[Array]:
    return (ids[start : start + BATCH_ROWS] for start in range(0, len(ids), BATCH_ROWS))
