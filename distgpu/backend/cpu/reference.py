"""The reference distance, which defines what is nearest."""

import numpy as np

from distgpu.backend.cpu.device import blocks, borrowing, frozen, side_by_side
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision, sum_lanes
from distgpu.backend.protocol import NonFiniteError, Rows


@borrowing(forceinline=True)
def _term(a: float, b: float, boost: float, product: bool) -> float:
    difference = (a - b) * boost
    return a * b if product else difference * difference


@borrowing(forceinline=True)
def _four(totals: np.ndarray, at: int) -> float:
    a, b = totals[np.uintp(at)], totals[np.uintp(at + 1)]
    return (a + b) + (totals[np.uintp(at + 2)] + totals[np.uintp(at + 3)])


@borrowing(forceinline=True)
def sum_pair(x: np.ndarray, y: np.ndarray, boost: float, product: bool, lanes: np.ndarray) -> float:
    """Deal the terms to lanes with Kahan's compensation, then add neighbours until one is left.

    `lanes` is scratch, of shape (2, `sum_lanes(width)`).
    """
    width, left, totals, carries = len(x), lanes.shape[1], lanes[0], lanes[1]
    for lane in range(min(left, width)):
        term = _term(x[lane], y[lane], boost, product)
        totals[lane], carries[lane] = x.dtype.type(0) + term, term - term
    for lane in range(width, left):
        totals[np.uintp(lane)] = 0
    for start in range(left, width, left):
        for lane in range(min(left, width - start)):
            column = np.uintp(start + lane)  # an index that cannot wrap lets the loop vectorise
            term = _term(x[column], y[column], boost, product) - carries[lane]
            total = totals[lane] + term
            carries[lane] = (total - totals[lane]) - term
            totals[lane] = total
    while left >= 8:  # three levels of the tree at a time, which stay in registers
        left //= 8
        for lane in range(left):
            totals[lane] = _four(totals, 8 * lane) + _four(totals, 8 * lane + 4)
    if left == 4:
        return _four(totals, 0)
    return totals[0] + totals[1] if left == 2 else totals[0]


@borrowing
def _sum_pairs(
    sums: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    x_ids: np.ndarray,
    y_ids: np.ndarray,
    boosts: np.ndarray,
    product: bool,
    lanes: np.ndarray,
) -> None:
    for pair in range(len(sums)):
        sums[pair] = sum_pair(x[x_ids[pair]], y[y_ids[pair]], boosts[pair], product, lanes)


def new_lanes(rows: Rows) -> np.ndarray:
    return np.empty((2, sum_lanes(rows.values.shape[1])), rows.precision.dtype)


def _boosted_sums(
    rows: Rows, centres: Rows, row_ids: np.ndarray, centre_ids: np.ndarray, product: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's sum, and the power of two that kept its squares from under- or overflow."""
    precision, lanes = rows.precision, new_lanes(rows)
    sides = frozen(rows.values), frozen(centres.values)
    sums, boosts = np.empty(len(row_ids), precision.dtype), np.ones(len(row_ids), precision.dtype)
    _sum_pairs(sums, *sides, row_ids, centre_ids, boosts, product, lanes)
    if not product:
        again = np.flatnonzero(~((sums >= precision.tiny) & (sums < precision.largest)))
        boosts[again] = np.where(sums[again] < precision.tiny, precision.boost, 1 / precision.boost)
        boosted = sums[again]
        _sum_pairs(boosted, *sides, row_ids[again], centre_ids[again], boosts[again], False, lanes)
        sums[again] = boosted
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
