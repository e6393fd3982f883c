"""Exact k nearest: a sample gives thresholds, a screen sifts, and the reference ranks the rest."""

import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import cupy as cp
import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.gpu.candidates import measure, narrow
from distgpu.backend.gpu.device import current_card
from distgpu.backend.gpu.finite import find_non_finite
from distgpu.backend.gpu.launch import ceil_div
from distgpu.backend.gpu.least import choose, least
from distgpu.backend.gpu.reference import matrix
from distgpu.backend.gpu.rows import form_of
from distgpu.backend.gpu.scores import ROUNDING_ROWS, rounding_tiles, sides
from distgpu.backend.gpu.screen import LANES
from distgpu.backend.gpu.sift import GROUP, MOST_STEPS, lists_for, sift
from distgpu.backend.gpu.sketch import FAILED, UNPROVEN, Sketch
from distgpu.backend.gpu.thresholds import least_spans, set_thresholds
from distgpu.backend.gpu.tiles import Tiles, tiles_for
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, NonFiniteError, Rows, pulse
from distgpu.backend.selection import LEAST_BYTES, Neighbours

FEW_ROWS, FEW_PRODUCTS = 2, 1 << 26
"""Up to so many, measuring every pair takes less than sketching the others and sifting."""
SKETCHED_VALUES = 1 << 25
"""Up to so many in the others, a sketch costs less than rounding them on the way does."""
NOTE_PRODUCTS, LONGEST_STRIDE = 10_000, 32
"""A note costs about as much as so many terms of a product."""
GROWTH = 8
"""How much more room a crowded row gets at each try."""
MOST_WAVES, WAVE_PRODUCTS = 4, 1 << 17
"""Starting a program costs about as much as so many terms for each of its rows."""
NOTE_BYTES, LONGEST_TILE = 24, 1 << 28

_Found: TypeAlias = tuple[Neighbours, Array]
"""With the rows that were too crowded for their room."""


class _Cut(NamedTuple):
    """How a search is cut up. It changes the time, and never the answer."""

    stride: int
    """The sample is one tile of the others in so many."""
    capacity: int
    """The notes, and then the candidates, that a row has room for."""
    batch: int
    spans: int


@lru_cache
def _spans(count: int, length: int, tiles: Tiles, slots: int) -> int:
    """Into how many programs a tile of rows is cut, so that the last wave of them is about full."""
    down, fewest = ceil_div(count, tiles.rows), ceil_div(length, MOST_STEPS * tiles.centres)
    most = ceil_div(length, tiles.centres)

    def cost(spans: int) -> float:
        return ceil_div(down * spans, slots) * (length * tiles.width / spans + WAVE_PRODUCTS)

    first = ceil_div(down * max(fewest, tiles.spans), slots)
    options = (waves * slots // down for waves in range(first, first + MOST_WAVES))
    return min((min(spans, most) for spans in options), key=cost)


def _cut(count: int, length: int, k: int, tiles: Tiles, room: int, slack: int) -> _Cut | None:
    """None if a screen would discard too little, or has no room."""
    sampled = length // (tiles.centres * least_spans(k))
    stride = math.isqrt(length * tiles.width // (k * NOTE_PRODUCTS))
    stride = max(1, min(stride, LONGEST_STRIDE, sampled))
    notes = (4 * k + 32) * stride * slack
    if length // tiles.centres * LANES.value < 2 * k or (slack > 1 and notes > length):
        return None
    slots = tiles.resident * current_card().multiprocessors
    batch = ceil_div(count, ceil_div(count * 2 * notes * NOTE_BYTES, 2 * room))
    batch = min(count, batch + -batch % tiles.rows)
    while batch:
        spans = _spans(batch, length, tiles, slots)
        # Lists differ in length by chance, and each also stands for some of the sample's lanes.
        capacity = notes + lists_for(spans, tiles) * GROUP.value // 2
        if batch * capacity * NOTE_BYTES <= room:
            return _Cut(stride, capacity, batch, spans)
        batch = (batch * 3 // 4) // tiles.rows * tiles.rows or batch // 2
    return None


def tile_length(width: int, precision: Precision, room: int) -> int:
    """As many as int32 can number, since the plan counts their sketches apart from the room."""
    return LONGEST_TILE


class _Question(NamedTuple):
    rows: Rows
    limits: Array | None
    others: Rows
    k: int
    metric: Metric

    @property
    def is_rounding(self) -> bool:
        """Limits would leave some others unread, and so unchecked."""
        is_long = self.others.values.size > SKETCHED_VALUES
        return is_long and len(self.rows.values) <= ROUNDING_ROWS and self.limits is None

    def of(self, rows: Array) -> "_Question":
        limits = None if self.limits is None else self.limits[rows]
        return self._replace(rows=self.rows.take(rows), limits=limits)


def top_k(
    rows: Rows,
    others: Rows,
    k: int,
    metric: Metric,
    room: int,
    gives_up: bool,
    limits: Array | None = None,
) -> _Found:
    return _search(_Question(rows, limits, others, k, metric), room, 1 if gives_up else GROWTH)


def _search(question: _Question, room: int, slack: int) -> _Found:
    (count, width), length = question.rows.values.shape, len(question.others.values)
    tiles = tiles_for(current_card().architecture, width, False)
    tiles = rounding_tiles(tiles) if question.is_rounding else tiles
    is_small = count <= FEW_ROWS or count * length * width <= FEW_PRODUCTS
    if is_small or not (cut := _cut(count, length, question.k, tiles, room, slack)):
        return _measure_all(question, room), ()
    best, crowded = _sift_all(question, tiles, cut)
    if slack == 1 or not len(crowded):
        return best, crowded
    best.put(crowded, _search(question.of(crowded), room, slack * GROWTH)[0])
    return best, ()


def _sift_all(question: _Question, tiles: Tiles, cut: _Cut) -> _Found:
    rows, _, others, k, metric = question
    form, (x, y, counters) = form_of(rows), sides(rows, others, tiles, metric, question.is_rounding)
    best = Neighbours.empty(cp, x.length, k, rows.precision.dtype)
    counts = cp.empty(x.length, np.int32)
    for start in range(0, x.length, cut.batch):
        pulse.get()()
        own = slice(start, min(start + cut.batch, x.length))
        some, part = Sketch(x.values[own], x.edges[own], own.stop - start), question.of(own)
        set_thresholds(some, y, part.limits, k, cut.stride, cut.spans, tiles, form, metric)
        notes = sift(some, y, part.limits, cut.spans, cut.capacity, tiles)
        candidates = narrow(notes, some, y, counts[own], counters, k, cut.stride, form, metric)
        measure(candidates, part.rows, others, metric)
        choose(best.take(own), *candidates)
        del notes, candidates
    is_failed, is_crowded = to_host(counters)[[FAILED.value, UNPROVEN.value]]
    if is_failed:
        raise NonFiniteError
    return best, cp.flatnonzero(counts == 0) if is_crowded else ()


def _is_spoiled(values: Array) -> bool:
    return find_non_finite(values) is not None


def _measure_all(question: _Question, room: int) -> Neighbours:
    rows, _, others, k, metric = question
    entry_bytes, parts = rows.precision.dtype.itemsize + LEAST_BYTES, []
    step = max(1, room // (entry_bytes * len(others.values)))
    for start in range(0, len(rows.values), step):
        pulse.get()()
        some, limits, *_ = question.of(slice(start, start + step))
        costs = matrix(some, others, metric)
        # The costs are the quickest to scan, but they may also have overflowed.
        if _is_spoiled(costs) and (_is_spoiled(some.values) or _is_spoiled(others.values)):
            raise NonFiniteError
        if metric.product:
            cp.negative(costs, out=costs)
        if limits is not None:
            cp.copyto(costs, np.inf, where=cp.arange(costs.shape[1]) >= limits[:, None])
        parts.append(least(costs, k))
    return Neighbours.stacked(cp, parts)
