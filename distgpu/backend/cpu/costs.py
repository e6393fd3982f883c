"""The reference distance as a cost, for compiled loops that choose their pairs as they go."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.cpu.device import compiled
from distgpu.backend.cpu.reference import _sum_pairs
from distgpu.backend.metrics import Metric
from distgpu.backend.precision import sum_lanes
from distgpu.backend.protocol import Rows


class Pairing(NamedTuple):
    """Two sides and their metric, in types that Numba takes."""

    x: np.ndarray
    y: np.ndarray
    x_units: np.ndarray
    y_units: np.ndarray
    """Empty, unless the metric scales rows."""
    product: bool
    root: bool
    lanes: int
    factor: np.floating
    tiny: np.floating
    largest: np.floating
    boost: np.floating

    @classmethod
    def of(cls, x: Rows, y: Rows, metric: Metric) -> "Pairing":
        precision, lanes = y.precision, sum_lanes(y.values.shape[1])
        none = np.empty((0, 2), precision.dtype)
        x_units, y_units = (none if side.units is None else side.units for side in (x, y))
        reals = metric.factor, precision.tiny, precision.largest, precision.boost
        sides = x.values, y.values, x_units, y_units
        return cls(*sides, metric.product, metric.root, lanes, *map(precision.dtype.type, reals))


@compiled
def costs_between(pairing: Pairing, row: int, others: np.ndarray) -> np.ndarray:
    """From one row of x to some of y: the bits of `reference`, or the negative of a product."""
    x, y, x_units, y_units, product, root, lanes, factor, tiny, largest, boost = pairing
    rows, boosts = np.full(len(others), row), np.ones(len(others), x.dtype)
    costs = _sum_pairs(x, y, rows, others, boosts, product, lanes)
    for pair, total in enumerate(costs):
        if product:
            cost = -total
        elif len(x_units) and not (x_units[row, 1] and y_units[others[pair], 1]):
            cost = factor + factor
        else:
            if not tiny <= total < largest:
                boosts[pair] = boost if total < tiny else 1 / boost
                one = slice(pair, pair + 1)
                total = _sum_pairs(x, y, rows[one], others[one], boosts[one], False, lanes)[0]
            scale = boosts[pair]
            cost = np.sqrt(total) / scale if root else total * factor / scale / scale
        costs[pair] = np.inf if np.isnan(cost) else cost
    return costs
