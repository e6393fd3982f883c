"""The reference distance, in the order of operations that the CPU backend defines."""

import cupy as cp
import triton
import triton.language as tl

from distgpu.backend.gpu.arithmetic import square_root
from distgpu.backend.gpu.launch import Kernel, ceil_div
from distgpu.backend.gpu.rows import INFINITY, form_of, is_blank, listed, load_rows, tile_slots
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Rows


@triton.jit
def tree_sum(
    x: tl.tensor,
    x_units: tl.tensor,
    x_ids: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    y_ids: tl.tensor,
    boosts: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    totals = tl.full((x_ids.shape[0], FORM.lanes), 0, FORM.real)
    carries = tl.full((x_ids.shape[0], FORM.lanes), 0, FORM.real)
    for first in range(0, FORM.width, FORM.lanes):
        columns = first + tl.arange(0, FORM.lanes)
        terms = load_rows(x, x_units, x_ids, columns, FORM)
        if PRODUCT:
            terms *= load_rows(y, y_units, y_ids, columns, FORM)
        else:
            if y is not None:
                terms -= load_rows(y, y_units, y_ids, columns, FORM)
            terms *= boosts[:, None]
            terms *= terms
        terms -= carries
        sums = totals + terms
        carries = (sums - totals) - terms
        totals = tl.where(columns[None, :] < FORM.width, sums, totals)
    # Sums of two fix the tree, whatever layout the compiler picks.
    for _ in tl.static_range(tl.constexpr(FORM.levels)):
        totals = tl.sum(tl.reshape(totals, (totals.shape[0], totals.shape[1] // 2, 2)), 2)
    return tl.reshape(totals, (x_ids.shape[0],))


@triton.jit
def boosts_for(sums: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that keeps each sum of squares in range, and its inverse."""
    ones = tl.full(sums.shape, 1, FORM.real)
    small, fits = sums < FORM.precision.tiny, sums < FORM.precision.largest
    up, down = ones * FORM.precision.boost, ones * (1 / FORM.precision.boost)
    boosts = tl.where(small, up, tl.where(fits, ones, down))
    return boosts, tl.where(small, down, tl.where(fits, ones, up))


@triton.jit
def _boosted_squares(
    x: tl.tensor,
    x_units: tl.tensor,
    x_ids: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    y_ids: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sums of squares, and their `boosts_for`."""
    ones = tl.full(x_ids.shape, 1, FORM.real)
    sums = tree_sum(x, x_units, x_ids, y, y_units, y_ids, ones, FORM, False)
    boosts, undo = boosts_for(sums, FORM)
    if tl.max((boosts != 1).to(tl.int32)) > 0:
        sums = tree_sum(x, x_units, x_ids, y, y_units, y_ids, boosts, FORM, False)
    return sums, boosts, undo


@triton.jit
def reference(
    x: tl.tensor,
    x_units: tl.tensor,
    x_ids: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    y_ids: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
) -> tl.tensor:
    if METRIC.product:
        result = tree_sum(x, x_units, x_ids, y, y_units, y_ids, None, FORM, True)
    else:
        sums, _, undo = _boosted_squares(x, x_units, x_ids, y, y_units, y_ids, FORM)
        sums = tl.where(sums == sums, sums, INFINITY)  # a difference overflowed
        if x_units is not None and y_units is not None:
            blank = is_blank(x_units, x_ids) | is_blank(y_units, y_ids)
            sums, undo = tl.where(blank, 2.0, sums), tl.where(blank, 1.0, undo)
        result = square_root(sums) * undo if METRIC.root else sums * METRIC.factor * undo * undo
    return result


@Kernel
def _measure(
    out: tl.tensor,
    x: tl.tensor,
    x_units: tl.tensor,
    y: tl.tensor,
    y_units: tl.tensor,
    order: tl.tensor,
    labels: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    FORM: tl.constexpr,
    METRIC: tl.constexpr,
) -> None:
    """One distance for each row, or with `columns` a matrix of so many for each."""
    slots, exists = tile_slots(tl.program_id(0), count, FORM.tile_rows)
    if columns is None:
        x_ids, y_ids = listed(order, slots), listed(labels, slots).to(tl.int64)
    else:
        x_ids, y_ids = slots // columns, slots % columns
    tl.store(out + slots, reference(x, x_units, x_ids, y, y_units, y_ids, FORM, METRIC), exists)


@Kernel
def _find_units(units: tl.tensor, x: tl.tensor, count: tl.tensor, FORM: tl.constexpr) -> None:
    ids, exists = tile_slots(tl.program_id(0), count, FORM.tile_rows)
    sums, boosts, _ = _boosted_squares(x, None, ids, None, None, None, FORM)
    lengths = square_root(sums)
    inverses = 1 / lengths if FORM.real == tl.float64 else tl.div_rn(1.0, lengths)
    tl.store(units + 2 * ids, boosts, exists)
    # A row that is not finite must not pass for an all-zero one.
    tl.store(units + 2 * ids + 1, tl.where(sums > 0, inverses, 0.0) + (sums - sums), exists)


def prepare(values: Array, metric: Metric, precision: Precision) -> Rows:
    rows = Rows(values, precision)
    if not metric.unit_rows:
        return rows
    form, units = form_of(rows), cp.empty((len(values), 2), precision.dtype)
    _find_units(
        ceil_div(len(values), form.tile_rows), units, values, len(values), FORM=form, num_warps=8
    )
    return Rows(values, precision, units)


def _distances(
    rows: Rows,
    centres: Rows,
    order: Array | None,
    labels: Array | None,
    columns: int | None,
    metric: Metric,
) -> Array:
    form, count = form_of(rows), len(rows.values if order is None else order) * (columns or 1)
    out = cp.empty(count, rows.precision.dtype)
    arrays = out, rows.values, rows.units, centres.values, centres.units, order, labels
    _measure(
        ceil_div(count, form.tile_rows),
        *arrays,
        count,
        columns,
        FORM=form,
        METRIC=metric,
        num_warps=8,
    )
    return out


def pair_distances(
    rows: Rows, centres: Rows, labels: Array | None, metric: Metric, order: Array | None = None
) -> Array:
    return _distances(rows, centres, order, labels, None, metric)


def matrix(rows: Rows, centres: Rows, metric: Metric) -> Array:
    columns = len(centres.values)
    return _distances(rows, centres, None, None, columns, metric).reshape(-1, columns)
