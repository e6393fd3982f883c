"""Turn each row's notes into a short list of candidates, and measure those."""

from typing import NamedTuple

import cupy as cp
import numpy as np
import triton.language as tl

from distgpu.backend.gpu.bisection import crew_for
from distgpu.backend.gpu.launch import Kernel, ceil_div, warp_programs
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import INFINITY, Form, form_of
from distgpu.backend.gpu.scores import Others
from distgpu.backend.gpu.sift import Notes, pop_member, read_notes
from distgpu.backend.gpu.sketch import (
    CENTRE_EDGE,
    DOUBT,
    ERROR,
    REACH,
    ROW_EDGE,
    SQUARE,
    UNPROVEN,
    Sketch,
    score_error,
)
from distgpu.backend.gpu.thresholds import kth_threshold
from distgpu.backend.metrics import Metric
from distgpu.backend.protocol import Array, Rows


class Candidates(NamedTuple):
    costs: Array
    ids: Array
    counts: Array
    """0 for a row whose notes or candidates did not fit."""


@Kernel
def _narrow(
    costs: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    counters: tl.tensor,
    notes: tl.tensor,
    ends: tl.tensor,
    x_edges: tl.tensor,
    y_edges: tl.tensor,
    capacity: tl.tensor,
    lists: tl.tensor,
    k: tl.tensor,
    stride: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
    CREW: tl.constexpr,
) -> None:
    """The k-th best group gives a threshold that is far higher than the sample's."""
    row, chunk = tl.cast(tl.program_id(0), tl.int64), tl.arange(0, CREW.chunk)
    costs, ids, notes = costs + row * capacity, ids + row * capacity, notes + row * capacity
    ends, edge, lists = ends + row * lists, x_edges + row * ROW_EDGE, lists.to(tl.int32)
    costs, lasts = costs.to(tl.pointer_type(tl.float32)), 0 * chunk
    for first in range(0, lists, CREW.chunk):
        lasts = tl.maximum(
            lasts, tl.load(ends + first + chunk, first + chunk < lists, 0) - lists + 1
        )
    used = tl.max(lasts)
    used = tl.where(used > capacity, 0, used)

    bounded = tl.where(stride > 1, used, 0)  # a sample of all the others leaves nothing to gain
    for first in range(0, bounded, CREW.chunk):
        best, marks, firsts = read_notes(notes, ends, first + chunk, lists, used)
        errors = tl.where(marks != 0, 0.0, INFINITY)
        while tl.max(marks) != 0:  # any of them may be the best
            member, left = pop_member(marks, firsts)
            y_edge = y_edges + member.to(tl.int64) * CENTRE_EDGE
            reaches = tl.load(y_edge + REACH, marks != 0, 0.0).to(tl.float32)
            doubts = tl.load(y_edge + DOUBT, marks != 0, 0.0).to(tl.float32)
            errors = tl.maximum(errors, score_error(tl.load(edge + ERROR), reaches, doubts))
            marks = left
        tl.store(costs + first + chunk, errors - best, first + chunk < used)
    tl.debug_barrier()
    threshold = kth_threshold(costs, bounded, k, edge, FORM, PRODUCT, CREW.chunk)

    count = 0 * used
    for first in range(0, used, CREW.chunk):
        best, marks, firsts = read_notes(notes, ends, first + chunk, lists, used)
        marks = tl.where(best >= threshold, marks, 0)
        while tl.max(marks) != 0:
            member, left = pop_member(marks, firsts)
            ones = (marks != 0).to(tl.int32)
            places = count + tl.cumsum(ones) - 1
            tl.store(ids + places, member, (marks != 0) & (places < capacity))
            count, marks = count + tl.sum(ones), left
    if tl.load(edge + SQUARE) < 0:  # an all-zero row takes the first
        for first in range(0, k.to(tl.int32), CREW.chunk):
            tl.store(ids + first + chunk, first + chunk, first + chunk < k)
        count = k.to(tl.int32)
    is_crowded = (count > capacity) | (count < k)
    tl.store(counts + row, tl.where(is_crowded, 0, count))
    tl.store(counters + UNPROVEN, 1, is_crowded)


@Kernel
def _measure_candidates(
    costs: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    capacity: tl.tensor,
    shares: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    row, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    count, x_ids = tl.load(counts + row).to(tl.int64), tl.full((BATCH,), 0, tl.int64) + row
    for first in range(share * BATCH, count, shares * BATCH):
        places = first + tl.arange(0, BATCH)
        y_ids = tl.load(ids + row * capacity + tl.minimum(places, count - 1)).to(tl.int64)
        values = reference(x, x_units, x_ids, y, y_units, y_ids, FORM, METRIC)
        if METRIC.product:
            values = tl.where(values == values, -values, INFINITY)
        tl.store(costs + row * capacity + places, values, places < count)


def narrow(
    notes: Notes,
    x: Sketch,
    y: Others,
    counts: Array,
    counters: Array,
    k: int,
    stride: int,
    form: Form,
    metric: Metric,
) -> Candidates:
    (count, capacity), crew = notes.notes.shape, crew_for(k * stride)
    found = Candidates(
        cp.empty((count, capacity), form.precision.dtype),
        cp.empty((count, capacity), np.int32),
        counts,
    )
    _narrow(
        count,
        *(*found, counters, *notes, x.edges, y.edges, capacity, notes.ends.shape[1], k, stride),
        FORM=form,
        PRODUCT=metric.product,
        CREW=crew,
        num_warps=crew.warps,
    )
    return found


def measure(candidates: Candidates, rows: Rows, others: Rows, metric: Metric) -> None:
    """Several programs share a row if the rows are too few to fill the card."""
    (count, capacity), form = candidates.ids.shape, form_of(rows)
    shares = ceil_div(warp_programs(count * ceil_div(capacity, 4 * form.warp_rows)), count)
    _measure_candidates(
        count * shares,
        *(*candidates, rows.values, rows.units, others.values, others.units, capacity, shares),
        FORM=form,
        METRIC=metric,
        BATCH=form.warp_rows,
        num_warps=1,
    )
