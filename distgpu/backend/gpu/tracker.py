"""Hamerly's bounds, with the centres that moved most scored again."""

import cupy as cp
import numpy as np
import triton.language as tl

from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.prove import BLOCK, at_least, prove
from distgpu.backend.gpu.recheck import recheck
from distgpu.backend.gpu.rows import append, form_of, tile_slots
from distgpu.backend.gpu.screen import read_leaders, screen
from distgpu.backend.gpu.sketch import (
    FAILED,
    HOPEFUL,
    ROW_EDGE,
    SQUARE,
    STALE,
    Sketch,
    find_frame,
    new_counters,
    sketch_centres,
    sketch_rows,
)
from distgpu.backend.gpu.tiles import tiles_for
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Drift, NonFiniteError, Rows, to_host

GROW = tl.constexpr(1 + 2.0**-17)
"""Covers the rounding of the bounds, of the drift, and of the reference distance."""


@Kernel
def _loosen(
    bounds: tl.tensor,
    hopeful: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    labels: tl.tensor,
    drift: tl.tensor,
    rest: tl.tensor,
    frame: tl.tensor,
    count: tl.tensor,
) -> None:
    """Allow for the drift of a row's own centre, and of all the others but the movers."""
    ids, exists = tile_slots(tl.program_id(0), count, BLOCK)
    scale = tl.load(frame)
    own = (tl.load(drift + tl.load(labels + ids)) * scale).to(tl.float32)
    upper = (tl.load(bounds + 2 * ids) + own) * GROW
    lower = (
        tl.load(bounds + 2 * ids + 1) * (1 / GROW) - (tl.load(rest) * scale).to(tl.float32) * GROW
    )
    holds = upper < lower
    tl.store(bounds + 2 * ids, upper, exists)
    tl.store(bounds + 2 * ids + 1, lower, exists)
    append(hopeful, counters + HOPEFUL, ids, exists & holds)
    append(stale, counters + STALE, ids, exists & ~holds)


@Kernel
def _confirm(
    bounds: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    hopeful: tl.tensor,
    labels: tl.tensor,
    leaders: tl.tensor,
    movers: tl.tensor,
    x_edges: tl.tensor,
    count: tl.tensor,
    spans: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Allow for the movers, from their new scores."""
    slots, exists = tile_slots(tl.program_id(0), count, BLOCK)
    ids = tl.load(hopeful + slots)
    best, second, winner = read_leaders(leaders, slots, spans)
    # A tie can name a place past the last mover, but then the two scores are equal.
    is_own = tl.load(movers + winner, best > second, -1) == tl.load(labels + ids)
    squares = tl.load(x_edges + ids * ROW_EDGE + SQUARE)
    nearest_mover = at_least(tl.where(is_own, second, best), squares, FORM)
    lower = tl.minimum(tl.load(bounds + 2 * ids + 1), nearest_mover)
    tl.store(bounds + 2 * ids + 1, lower, exists)
    append(stale, counters + STALE, ids, exists & (tl.load(bounds + 2 * ids) >= lower))


class Tracker:
    def __init__(self, rows: Rows, metric: Metric) -> None:
        count, width = rows.values.shape
        self.rows, self.metric, self.form = rows, metric, form_of(rows)
        self.tiles = tiles_for(current_card().architecture, width, False)
        self.frame, counters = find_frame(rows), new_counters()
        self.sketch = sketch_rows(rows, self.frame, counters, self.tiles, metric)
        if to_host(counters)[FAILED]:
            raise NonFiniteError
        self.labels, self.bounds = cp.empty(count, np.int64), cp.empty((count, 2), np.float32)

    def assign(self, centres: Rows, drift: Drift | None) -> Array:
        counters = new_counters()
        x, y = self.sketch, self._sketch(centres, counters)
        stale = cp.arange(x.length) if drift is None else self._stale(centres, drift, counters)
        if len(stale):
            leaders, labels = screen(x, y, self.tiles, stale), self.labels
            unproven = prove(
                labels, leaders, x, y, counters, self.form, self.metric, stale, self.bounds
            )
            recheck(
                labels,
                None,
                unproven,
                counters,
                (self.rows, centres),
                (x, y),
                self.tiles,
                self.metric,
            )
        return self.labels.copy()

    def _sketch(self, centres: Rows, counters: Array) -> Sketch:
        return sketch_centres(centres, self.frame, counters, self.tiles, self.metric)

    def _stale(self, centres: Rows, drift: Drift, counters: Array) -> Array:
        """The rows whose bounds no longer prove their label."""
        count = self.sketch.length
        hopeful, stale = cp.empty(count, np.int64), cp.empty(count, np.int64)
        arrays = self.bounds, hopeful, stale, counters, self.labels, drift.distances, drift.rest
        _loosen(ceil_div(count, BLOCK.value), *arrays, self.frame, count)
        movers = self._sketch(centres.take(drift.movers), counters)
        if count := int(to_host(counters)[HOPEFUL]):
            leaders = screen(self.sketch, movers, self.tiles, hopeful[:count])
            arrays = self.bounds, stale, counters, hopeful, self.labels, leaders, drift.movers
            sizes = count, leaders.shape[1]
            _confirm(
                ceil_div(count, BLOCK.value), *arrays, self.sketch.edges, *sizes, FORM=self.form
            )
        return stale[: to_host(counters)[STALE]]
