"""Sums over all the rows that have the same bits however the rows are shared out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.fixed_point import Grid, widest
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, Moves, Rows
from distgpu.runtime.shard import Shard
from distgpu.runtime.table import Table, add, maximum

SCALAR_FINEST = 2.0**-110
"""A scalar sum keeps its terms' bits down to this share of the largest term possible."""


@dataclass
class Totals:
    """Each cluster's rows: their weighted sum, their total weight and their number."""

    sums: Array
    weights: Array | None
    sizes: Array

    def __add__(self, other: "Totals") -> "Totals":
        weights = None if self.weights is None else self.weights + other.weights
        return Totals(self.sums + other.sums, weights, self.sizes + other.sizes)

    def copy(self) -> "Totals":
        weights = None if self.weights is None else self.weights.copy()
        return Totals(self.sums.copy(), weights, self.sizes.copy())


@dataclass(frozen=True)
class Scales:
    """The fixed-point grids that hold a table's sums exactly."""

    rows: Grid
    weights: Grid | None
    weight_exponent: int

    @classmethod
    def of(cls, table: Table) -> "Scales":
        exponent = weight_exponent(table)
        extents = table.fetch(list, table.fold(_extents, _widest, exponent))
        grids = [Grid.covering(largest, finest, table.job.precision) for largest, finest in extents]
        return cls(grids[0], grids[1] if table.weighted else None, exponent)

    def no_totals(self, backend: Backend, n_clusters: int) -> Totals:
        xp = backend.xp
        weights = self.weights and self.weights.zeros(xp, n_clusters)
        return Totals(self.rows.zeros(xp, n_clusters), weights, xp.zeros(n_clusters, np.int64))

    def accumulate(
        self, backend: Backend, totals: Totals, rows: Rows, weights: Array, moves: Moves | None
    ) -> None:
        anchors = self.rows.on(backend).anchors
        backend.accumulate(totals.sums, totals.sizes, rows, weights, anchors, moves)
        if self.weights:
            column, anchors = _column(weights, rows), self.weights.on(backend).anchors
            backend.accumulate(totals.weights, None, column, None, anchors, moves)

    def means(
        self, backend: Backend, totals: Totals, precision: Precision
    ) -> tuple[Array, np.ndarray]:
        """Each cluster's mean, or zeros if it has no weight; and on the host, its scaled weight."""
        masses = self.weights.value(backend, totals.weights) if self.weights else totals.sizes
        means = backend.divide(totals.sums, masses, self.rows.on(backend).units, precision)
        return means, to_host(masses).ravel()


def _column(vector: Array, like: Rows) -> Rows:
    return Rows(vector[:, None], like.precision)


def weight_exponent(table: Table) -> int:
    """Weights are divided by this power of two, so that no weighted value overflows."""
    if not table.weighted:
        return 0
    heaviest = table.fetch(float, table.fold(_heaviest, maximum))
    if heaviest == 0:
        raise ValueError("sample_weight is zero for every row. Give some row a positive weight.")
    return math.frexp(heaviest)[1]


def _heaviest(shard: Shard) -> float:
    assert shard.weights is not None
    return float(shard.weights.max())


def scaled_weights(shard: Shard, exponent: int) -> Array | None:
    if shard.weights is None:
        return None
    scaled = _halved(shard.weights, exponent)
    return scaled.astype(shard.job.precision.dtype, copy=False)


def _halved(values: Array, times: int) -> Array:
    """In two steps, since 2 ** -times may be out of range by itself."""
    return values * 2.0 ** -(times // 2) * 2.0 ** (times // 2 - times)


def _extents(shard: Shard, exponent: int) -> list[np.ndarray]:
    weights = scaled_weights(shard, exponent)
    extents = [shard.backend.extent(shard.rows, weights)]
    if weights is not None:
        extents.append(shard.backend.extent(_column(weights, shard.rows), None))
    return list(map(to_host, extents))


def _widest(backend: Backend, parts: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    return list(map(widest, zip(*parts, strict=True)))


def weighted_sum(
    table: Table, exponent: int, power: int, function: Callable[..., Array], *args: Any
) -> float:
    """Sum `function(shard, *args) ** power` over the rows, by weight. The power is 1 or 2."""
    total, scale = scaled_sum(table, exponent, power, function, *args)
    with np.errstate(over="ignore"):
        return float(np.ldexp(total, scale * power + exponent))


def scaled_sum(
    table: Table, exponent: int, power: int, function: Callable[..., Array], *args: Any
) -> tuple[float, int]:
    """The same by scaled weights, with the values halved so many times that it stays in range."""
    largest = table.fetch(float, table.fold(_largest, maximum, function, *args))
    if not 0 < largest < math.inf:
        return largest, 0
    scale = math.frexp(largest)[1]
    grid = Grid.covering(np.ones(1), np.full(1, SCALAR_FINEST), table.job.precision)
    sums = table.fold(_sum_terms, add, grid, exponent, scale, power, function, *args)
    return table.fetch(_item, table.apply(_value, grid, sums)), scale


def _value(backend: Backend, grid: Grid, sums: Array) -> Array:
    return grid.value(backend, sums)


def _item(array: Array) -> float:
    return to_host(array).item()


def _counted(shard: Shard, values: Array) -> Array:
    """A row of no weight must not set the scale of the others."""
    return values if shard.weights is None else shard.backend.xp.where(shard.weights > 0, values, 0)


def _largest(shard: Shard, function: Callable[..., Array], *args: Any) -> float:
    return float(_counted(shard, function(shard, *args)).max())


def _sum_terms(
    shard: Shard,
    grid: Grid,
    exponent: int,
    scale: int,
    power: int,
    function: Callable[..., Array],
    *args: Any,
) -> Array:
    backend, terms = shard.backend, _halved(_counted(shard, function(shard, *args)), scale)
    column = _column(terms * terms if power == 2 else terms, shard.rows)
    sums, weights = grid.zeros(backend.xp, 1), scaled_weights(shard, exponent)
    backend.accumulate(sums, None, column, weights, grid.on(backend).anchors, None)
    return sums
