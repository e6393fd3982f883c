"""The reference distance, which defines what is nearest."""

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision, sum_lanes
from distgpu.backend.protocol import NonFiniteError, Rows


@compiled
def _sum_pairs(
    x: np.ndarray,
    y: np.ndarray,
    x_ids: np.ndarray,
    y_ids: np.ndarray,
    boosts: np.ndarray,
    product: bool,
    lanes: int,
) -> np.ndarray:
    """Deal the terms to lanes with Kahan's compensation, then add neighbours until one is left.

    There are no slices here, since counting their references costs more than a narrow row.
    """
    sums, width = np.empty(len(x_ids), x.dtype), x.shape[1]
    totals, carries = np.empty(lanes, x.dtype), np.empty(lanes, x.dtype)
    for pair in range(len(sums)):
        x_id, y_id, boost = x_ids[pair], y_ids[pair], boosts[pair]
        for lane in range(lanes):
            totals[lane] = carries[lane] = 0
        for start in range(0, width, lanes):
            for lane in range(min(lanes, width - start)):
                column = np.uintp(start + lane)  # an index that cannot wrap lets the loop vectorise
                a, b = x[x_id, column], y[y_id, column]
                difference = (a - b) * boost
                term = (a * b if product else difference * difference) - carries[lane]
                total = totals[lane] + term
                carries[lane] = (total - totals[lane]) - term
                totals[lane] = total
        left = lanes
        while left > 1:
            left //= 2
            for lane in range(left):
                carries[lane] = totals[np.uintp(2 * lane)] + totals[np.uintp(2 * lane + 1)]
            for lane in range(left):
                totals[lane] = carries[lane]
        sums[pair] = totals[0]
    return sums


def _boosted_sums(
    rows: Rows, centres: Rows, row_ids: np.ndarray, centre_ids: np.ndarray, product: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's sum, and the power of two that kept its squares from under- or overflow."""
    precision, lanes = rows.precision, sum_lanes(rows.values.shape[1])
    boosts = np.ones(len(row_ids), precision.dtype)
    sums = _sum_pairs(rows.values, centres.values, row_ids, centre_ids, boosts, product, lanes)
    if not product:
        boosts[sums < precision.tiny] = precision.boost
        boosts[~(sums < precision.largest)] = 1 / precision.boost
        again = np.flatnonzero(boosts != 1)
        sums[again] = _sum_pairs(
            rows.values,
            centres.values,
            row_ids[again],
            centre_ids[again],
            boosts[again],
            False,
            lanes,
        )
    return sums, boosts


def reference(
    rows: Rows, centres: Rows, row_ids: np.ndarray, centre_ids: np.ndarray, metric: Metric
) -> np.ndarray:
    """The distance of each listed pair."""
    sums, boosts = _boosted_sums(rows, centres, row_ids, centre_ids, metric.product)
    if metric.product:
        return sums
    sums[np.isnan(sums)] = np.inf  # a difference overflowed
    if rows.units is not None and centres.units is not None:
        blank = (rows.units[row_ids, 1] == 0) | (centres.units[centre_ids, 1] == 0)
        sums[blank], boosts[blank] = 2, 1
    with np.errstate(over="ignore", under="ignore"):
        return np.sqrt(sums) / boosts if metric.root else sums * metric.factor / boosts / boosts


def prepare(values: np.ndarray, metric: Metric, precision: Precision) -> Rows:
    rows = Rows(values.astype(precision.dtype, copy=False), precision)
    if not metric.unit_rows:
        return rows
    origin = Rows(np.zeros_like(rows.values[:1]), precision)
    scaled, units = np.empty_like(rows.values), np.ones((len(values), 2), precision.dtype)

    def scale(start: int, stop: int) -> None:
        ids = np.arange(start, stop)
        sums, boosts = _boosted_sums(rows, origin, ids, np.zeros_like(ids), product=False)
        if not np.isfinite(sums).all():
            raise NonFiniteError
        inverses = np.divide(1, np.sqrt(sums), out=np.zeros_like(sums), where=sums > 0)
        scaled[start:stop] = rows.values[start:stop] * boosts[:, None] * inverses[:, None]
        units[start:stop, 1] = sums > 0

    side_by_side(scale, blocks(*values.shape))
    return Rows(scaled, precision, units)


def pair_distances(
    rows: Rows,
    centres: Rows,
    labels: np.ndarray | None,
    metric: Metric,
    order: np.ndarray | None = None,
) -> np.ndarray:
    def measure(start: int, stop: int) -> np.ndarray:
        ids = np.arange(start, stop)
        sides = (ids if side is None else side[ids].astype(int) for side in (order, labels))
        return reference(rows, centres, next(sides), next(sides), metric)

    count = len(rows.values if order is None else order)
    return np.concatenate(side_by_side(measure, blocks(count, rows.values.shape[1])))


def matrix(rows: Rows, centres: Rows, metric: Metric) -> np.ndarray:
    out = np.empty((len(rows.values), len(centres.values)), rows.precision.dtype)

    def measure(start: int, stop: int) -> None:
        row_ids, centre_ids = np.divmod(np.arange(start, stop), out.shape[1])
        out.ravel()[start:stop] = reference(rows, centres, row_ids, centre_ids, metric)

    side_by_side(measure, blocks(out.size, max(rows.values.shape[1], 32)))
    return out
