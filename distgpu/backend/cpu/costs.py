"""The reference distance as a cost, for compiled loops that choose their pairs as they go."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import borrowing, frozen
from distgpu.backend.cpu.reference import new_lanes, sum_pair
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Rows


def plain_doubt(width: int, precision: Precision) -> float:
    """The most by which a plain sum and the reference differ, as a share of the terms' sizes."""
    return (width + 16) * float(np.finfo(precision.dtype).eps) + precision.error


class Pairing(NamedTuple):
    """Two sides and their metric, in types that Numba takes. Each thread needs its own."""

    x: np.ndarray
    y: np.ndarray
    x_units: np.ndarray
    y_units: np.ndarray
    """Empty, unless the metric scales rows."""
    lanes: np.ndarray
    product: bool
    root: bool
    doubt: float
    factor: np.floating
    tiny: np.floating
    largest: np.floating
    boost: np.floating

    @classmethod
    def of(cls, x: Rows, y: Rows, metric: Metric) -> "Pairing":
        precision, none = y.precision, np.empty((0, 2), y.precision.dtype)
        x_units, y_units = (none if side.units is None else side.units for side in (x, y))
        arrays = frozen(x.values), frozen(y.values), x_units, y_units, new_lanes(y)
        doubt = plain_doubt(y.values.shape[1], precision)
        reals = metric.factor, precision.tiny, precision.largest, precision.boost
        return cls(*arrays, metric.product, metric.root, doubt, *map(precision.dtype.type, reals))


@borrowing(forceinline=True)
def _has_no_direction(pairing: Pairing, row: int, other: int) -> bool:
    return len(pairing.x_units) > 0 and not (pairing.x_units[row, 1] and pairing.y_units[other, 1])


@borrowing
def pair_cost(pairing: Pairing, row: int, other: int) -> float | np.floating:
    """From a row of x to one of y: the bits of `reference`, or the negative of a product."""
    if _has_no_direction(pairing, row, other):
        return pairing.factor + pairing.factor
    x, y, scale = pairing.x[row], pairing.y[other], pairing.x.dtype.type(1)
    total = sum_pair(x, y, scale, pairing.product, pairing.lanes)
    if pairing.product:
        cost = -total
    else:
        if not pairing.tiny <= total < pairing.largest:
            scale = pairing.boost if total < pairing.tiny else scale / pairing.boost
            total = sum_pair(x, y, scale, False, pairing.lanes)
        cost = np.sqrt(total) / scale if pairing.root else total * pairing.factor / scale / scale
    return x.dtype.type(np.inf) if np.isnan(cost) else cost


@borrowing(fastmath={"reassoc", "contract"}, forceinline=True)
def _plain_sums(x: np.ndarray, y: np.ndarray, product: bool) -> tuple[float, float]:
    """A pair's terms added in any order, and their sizes."""
    total = size = x.dtype.type(0)
    if product:
        for column in range(len(x)):
            term = x[column] * y[column]
            total, size = total + term, size + abs(term)
        return total, size
    for column in range(len(x)):
        difference = x[column] - y[column]
        total += difference * difference
    return total, total


@borrowing(forceinline=True)
def cost_span(pairing: Pairing, row: int, other: int) -> tuple[float, float]:
    """Bounds on `pair_cost`, which settle most comparisons in a fraction of its time."""
    total, size = _plain_sums(pairing.x[row], pairing.y[other], pairing.product)
    if not pairing.tiny <= size < pairing.largest or _has_no_direction(pairing, row, other):
        return -np.inf, np.inf
    low, high = total - size * pairing.doubt, total + size * pairing.doubt
    if pairing.product:
        return -high, -low
    if pairing.root:
        return np.sqrt(low), np.sqrt(high)
    return low * float(pairing.factor), high * float(pairing.factor)
