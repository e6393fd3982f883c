"""Choose a row's links from its candidates. One warp has one row."""

import cupy as cp
import numpy as np
import triton
import triton.language as tl

from distgpu.backend.gpu.launch import WARP, Kernel
from distgpu.backend.gpu.reference import reference
from distgpu.backend.gpu.rows import INFINITY, form_of
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import power_of_two
from distgpu.backend.protocol import Array, Rows
from distgpu.backend.selection import Neighbours


@triton.jit
def costs_between(
    x: tl.tensor,
    x_units: tl.tensor,
    row: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    others: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
) -> tl.tensor:
    """From one row of x to some of y: the reference, or the negative of a product."""
    rows = tl.broadcast_to(row, others.shape)
    costs = reference(x, x_units, rows, y, y_units, others, FORM, METRIC)
    if METRIC.product:
        costs = tl.where(costs == costs, -costs, INFINITY)
    return costs


@Kernel
def _prune(
    kept_costs: tl.tensor,
    kept: tl.tensor,
    costs: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    length: tl.tensor,
    most: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.cast(tl.program_id(0), tl.int64)
    kept_costs, kept, count = kept_costs + row * most, kept + row * most, tl.full((), 0, tl.int32)
    for place in range(row * length, (row + 1) * length):
        cost, candidate = tl.load(costs + place), tl.load(ids + place)
        stays, first = (candidate >= 0) & (count < most), tl.full((), 0, tl.int32)
        while stays & (first < count):
            others = tl.load(kept + tl.minimum(first + tl.arange(0, PAIRS), count - 1))
            gaps = costs_between(values, units, candidate, values, units, others, FORM, METRIC)
            stays, first = tl.min(gaps) >= cost, first + PAIRS
        if stays:
            tl.store(kept_costs + count, cost)
            tl.store(kept + count, candidate)
            count += 1
            tl.debug_barrier()


def prune(rows: Rows, candidates: Neighbours, most: int, metric: Metric) -> Neighbours:
    (count, length), form = candidates.ids.shape, form_of(rows)
    shape, real = (count, most), rows.precision.dtype
    kept = Neighbours(cp.full(shape, np.inf, real), cp.full(shape, -1, np.int64))
    _prune(
        count,
        *(*kept, *candidates, rows.values, rows.units, length, most),
        FORM=form,
        METRIC=metric,
        PAIRS=form.warp_rows,
        num_warps=1,
    )
    return kept


@Kernel
def _first_distinct(
    out: tl.tensor, ids: tl.tensor, length: tl.tensor, most: tl.tensor, SLOTS: tl.constexpr
) -> None:
    row, slots = tl.cast(tl.program_id(0), tl.int64), tl.arange(0, SLOTS)
    listed, count = tl.full((SLOTS,), -1, tl.int32), tl.full((), 0, tl.int32)
    for place in range(row * length, (row + 1) * length):
        other = tl.load(ids + place).to(tl.int32)
        is_new = (other >= 0) & (tl.max((listed == other).to(tl.int32)) == 0)
        listed = tl.where(is_new & (slots == count), other, listed)
        count += is_new.to(tl.int32)
    tl.store(out + row * most + slots, listed, slots < most)


def first_distinct(ids: Array, most: int) -> Array:
    out, slots = cp.empty((len(ids), most), np.int32), max(WARP, power_of_two(most))
    _first_distinct(len(ids), out, ids, ids.shape[1], most, SLOTS=slots, num_warps=1)
    return out
