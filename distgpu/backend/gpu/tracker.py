"""Follow the nearest centres from round to round, and screen only the rows that need it.

A row keeps its label without a screen if its best listed centre is nearer than every unlisted one.
The unlisted centres that moved most are scored again; the others came no nearer than they moved.
"""

import cupy as cp
import numpy as np
import triton.language as tl

from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.prove import BLOCK, prove
from distgpu.backend.gpu.recheck import recheck
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import INFINITY, append, form_of, tile_slots
from distgpu.backend.gpu.screen import BATCH_ROWS, read_leader, screen
from distgpu.backend.gpu.shortlist import NOBODY, Shortlists, at_least, pack, quads, unpack
from distgpu.backend.gpu.sketch import (
    CONTESTED,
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
from distgpu.backend.protocol import Array, Drift, NonFiniteError, Rows, to_host

GROW = tl.constexpr(1 + 2.0**-17)
"""Covers the rounding of the bounds, of the drift, and of the reference distance."""
FAR = tl.constexpr(2.0**60)
SORT_BLOCK = tl.constexpr(1024)
CONTEST_ROWS, CONTEST_PROGRAMS = tl.constexpr(4), 32
SPAN_CENTRES, MOST_SPANS = 4096, 4
"""More spans make better shortlists, since a part lists one centre. Short spans are slow."""


@Kernel
def _sort_out(
    hopeful: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    bounds: tl.tensor,
    rest_drift: tl.tensor,
    frame: tl.tensor,
    count: tl.tensor,
) -> None:
    """A guess, which saves scoring the movers for rows that will be screened anyway."""
    ids, exists = tile_slots(tl.program_id(0), count, SORT_BLOCK)
    _, estimate, rest, _ = unpack(tl.load(quads(bounds, ids)))
    holds = estimate < rest - (tl.load(rest_drift) * tl.load(frame)).to(tl.float32)
    append(hopeful, counters + HOPEFUL, ids, exists & holds)
    append(stale, counters + STALE, ids, exists & ~holds)


@Kernel
def _loosen(
    contested: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    listed_centres: tl.tensor,
    lows: tl.tensor,
    bounds: tl.tensor,
    hopeful: tl.tensor,
    labels: tl.tensor,
    leaders: tl.tensor,
    drift: tl.tensor,
    movers: tl.tensor,
    rest_drift: tl.tensor,
    frame: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    n_movers: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Bring the bounds up to date, and list the rows whose label they no longer prove."""
    slots, exists = tile_slots(tl.program_id(0), count, BLOCK)
    ids, scale = tl.load(hopeful + slots), tl.load(frame) * GROW
    four = tl.load(quads(listed_centres, ids))
    upper, estimate, rest, squares = unpack(tl.load(quads(bounds, ids)))

    rival = tl.full((BLOCK,), -INFINITY, tl.float32)
    for part in range(parts):
        score, place, runner_up = read_leader(leaders, part, slots, count)
        mover = tl.load(movers + tl.minimum(place, n_movers - 1)).to(tl.int32)
        is_listed = tl.max((four == mover[:, None]).to(tl.int32), 1) > 0
        rival = tl.maximum(rival, tl.where(is_listed, runner_up, score))
    rest = rest * (1 / GROW) - (tl.load(rest_drift) * scale).to(tl.float32)
    rest = tl.minimum(rest, at_least(rival, squares, FORM))
    upper = upper * GROW + (tl.load(drift + tl.load(labels + ids)) * scale).to(tl.float32)
    low = tl.load(quads(lows, ids)) * (1 / GROW)
    low -= (tl.load(drift + four, four != NOBODY, 0.0) * scale).to(tl.float32)
    tl.store(quads(lows, ids), low, exists[:, None])
    tl.store(quads(bounds, ids), pack(upper, estimate, rest, squares), exists[:, None])

    in_reach = tl.sum(((four != NOBODY) & ~(low > upper[:, None])).to(tl.int32), 1)
    doubtful = exists & ~((upper < rest) & (in_reach == 1))
    append(contested, counters + CONTESTED, ids, doubtful & (estimate < rest))
    append(stale, counters + STALE, ids, doubtful & ~(estimate < rest))


@Kernel
def _contest(
    labels: tl.tensor,
    stale: tl.tensor,
    counters: tl.tensor,
    listed_centres: tl.tensor,
    lows: tl.tensor,
    bounds: tl.tensor,
    contested: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    frame: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
) -> None:
    """Measure the listed centres that are within reach, and take the best."""
    count, scale = tl.load(counters + CONTESTED), tl.load(frame)
    for tile in range(tl.program_id(0), tl.cdiv(count, CONTEST_ROWS), tl.num_programs(0)):
        slots, exists = tile_slots(tile, count, CONTEST_ROWS)
        ids = tl.load(contested + slots)
        four, low = tl.load(quads(listed_centres, ids)), tl.load(quads(lows, ids))
        upper, _, rest, squares = unpack(tl.load(quads(bounds, ids)))
        waiting = tl.where(low > upper[:, None], NOBODY, four)
        best, label = tl.full(ids.shape, INFINITY, FORM.real), tl.zeros(ids.shape, tl.int32)
        upper = tl.full(ids.shape, INFINITY, tl.float32)
        # From the highest centre down, so that the lowest of equals stays.
        centre = tl.max(waiting, 1)
        while tl.max(centre) != NOBODY:
            safe = tl.maximum(centre, 0).to(tl.int64)
            rival = reference(x, x_units, ids, y, y_units, safe, FORM, METRIC)
            chord = rival if METRIC.root else tl.sqrt(rival * (1 / METRIC.factor))
            length = (chord * scale).to(tl.float32)
            wins, measured = (centre != NOBODY) & (rival <= best), waiting == centre[:, None]
            best, label = tl.where(wins, rival, best), tl.where(wins, centre, label)
            upper = tl.where(wins, length * GROW, upper)
            length = tl.where(length < FAR, length * (1 / GROW), 0.0)
            low = tl.where(measured & (waiting != NOBODY), length[:, None], low)
            waiting = tl.where(measured, NOBODY, waiting)
            centre = tl.max(waiting, 1)
        tl.store(labels + ids, label, exists)
        tl.store(quads(lows, ids), low, exists[:, None])
        tl.store(quads(bounds, ids), pack(upper, upper, rest, squares), exists[:, None])
        lost = exists & ~(upper < rest)
        if tl.max(lost.to(tl.int32)) > 0:
            append(stale, counters + STALE, ids, lost)


class Tracker:
    def __init__(self, rows: Rows, metric: Metric) -> None:
        count, width = rows.values.shape
        self.rows, self.metric, self.form = rows, metric, form_of(rows)
        self.tiles = tiles_for(current_card().architecture, width, False)
        self.frame, counters = find_frame(rows), new_counters()
        self.sketch = sketch_rows(rows, self.frame, counters, self.tiles, metric)
        self.labels, self.shortlists = cp.empty(count, np.int64), Shortlists.empty(count)
        if to_host(counters)[FAILED]:
            raise NonFiniteError

    def assign(self, centres: Rows, drift: Drift | None) -> Array:
        counters = new_counters()
        x, y = self.sketch, self._sketch(centres, counters)
        stale = cp.arange(x.length) if drift is None else self._stale(centres, drift, counters)
        spans = min(MOST_SPANS, y.length // SPAN_CENTRES)
        for start in range(0, len(stale), BATCH_ROWS):
            order, counters = (
                stale[start : start + BATCH_ROWS],
                new_counters() if start else counters,
            )
            leaders, labels = screen(x, y, self.tiles, order, spans), self.labels
            unproven = prove(
                labels, leaders, x, y, counters, self.form, self.metric, order, self.shortlists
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
        """Settle the rows that their shortlists can, and list the others."""
        count, lists = self.sketch.length, self.shortlists
        hopeful, contested, stale = (cp.empty(count, np.int64) for _ in range(3))
        arrays = hopeful, stale, counters, lists.bounds, drift.rest, self.frame
        _sort_out(ceil_div(count, SORT_BLOCK.value), *arrays, count)
        movers = self._sketch(centres.take(drift.movers), counters)
        hopeful = hopeful[: to_host(counters)[HOPEFUL]]
        for start in range(0, len(hopeful), BATCH_ROWS):
            order = hopeful[start : start + BATCH_ROWS]
            leaders = screen(self.sketch, movers, self.tiles, order)
            _loosen(
                ceil_div(len(order), BLOCK.value),
                *(contested, stale, counters, *lists, order, self.labels, leaders, *drift),
                *(self.frame, len(order), len(leaders), movers.length),
                FORM=self.form,
            )
        _contest(
            CONTEST_PROGRAMS * current_card().multiprocessors,
            *(self.labels, stale, counters, *lists, contested),
            *(self.rows.values, self.rows.units, centres.values, centres.units, self.frame),
            FORM=self.form,
            METRIC=self.metric,
            num_warps=1,
        )
        return stale[: to_host(counters)[STALE]]
