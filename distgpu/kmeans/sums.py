"""Sums over all the rows that have the same bits however the rows are shared out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import add, iadd, sub

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.fixed_point import Grid, widest
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array, Backend, Moves, Rows
from distgpu.runtime.block import Block
from distgpu.runtime.columns import Columns
from distgpu.runtime.table import Table

SCALAR_FINEST = 2.0**-110
"""A scalar sum keeps its terms' bits down to this share of the largest term possible."""


@dataclass
class Totals:
    """Each cluster's rows: their weighted sum, their total weight and their number."""

    sums: Array
    weights: Array | None
    sizes: Array

    def __add__(self, other: "Totals") -> "Totals":
        return self._combined(add, other)

    def __iadd__(self, other: "Totals") -> "Totals":
        return self._combined(iadd, other)

    def __sub__(self, other: "Totals") -> "Totals":
        return self._combined(sub, other)

    def _combined(self, combine: Callable[[Array, Array], Array], other: "Totals") -> "Totals":
        weights = None if self.weights is None else combine(self.weights, other.weights)
        return Totals(combine(self.sums, other.sums), weights, combine(self.sizes, other.sizes))

    def copy(self) -> "Totals":
        return self.moved(lambda array: array.copy())

    def moved(self, move: Callable[[Array], Array]) -> "Totals":
        weights = None if self.weights is None else move(self.weights)
        return Totals(move(self.sums), weights, move(self.sizes))


@dataclass(frozen=True)
class Scales:
    """The fixed-point grids that hold a table's sums exactly."""

    rows: Grid
    weights: Grid | None
    weight_exponent: int

    @classmethod
    def of(cls, table: Table) -> "Scales":
        exponent = weight_exponent(table)
        extents = table.fold(_extents, _widest, exponent)
        grids = [Grid.covering(largest, finest, table.precision) for largest, finest in extents]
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
            column, anchors = _column(weights, rows.precision), self.weights.on(backend).anchors
            backend.accumulate(totals.weights, None, column, None, anchors, moves)

    def add(self, block: Block, totals: Totals, moves: Moves | None) -> None:
        weights = weights_of(block, self.weight_exponent)
        self.accumulate(block.backend, totals, block.rows, weights, moves)

    def means(
        self, backend: Backend, totals: Totals, precision: Precision
    ) -> tuple[Array, np.ndarray]:
        """Each cluster's mean, or zeros if it has no weight; and on the host, its scaled weight."""
        masses = self.weights.value(backend, totals.weights) if self.weights else totals.sizes
        means = backend.divide(totals.sums, masses, self.rows.on(backend).units, precision)
        return means, to_host(masses).ravel()


def _column(vector: Array, precision: Precision) -> Rows:
    return Rows(vector[:, None], precision)


def weight_exponent(table: Table) -> int:
    """Weights are divided by this power of two, so that no weighted value overflows."""
    if not table.weighted:
        return 0
    heaviest = table.fold(_heaviest, max)
    if heaviest == 0:
        raise ValueError("sample_weight is zero for every row. Give some row a positive weight.")
    return math.frexp(heaviest)[1]


def _heaviest(block: Block) -> float:
    assert block.weights is not None
    return float(block.weights.max())


def weights_of(block: Block, exponent: int) -> Array | None:
    return _scaled(block.weights, exponent, block.rows.precision)


def _scaled(weights: Array | None, exponent: int, precision: Precision) -> Array | None:
    if weights is None:
        return None
    return _halved(weights, exponent).astype(precision.dtype, copy=False)


def _halved(values: Array, times: int) -> Array:
    """In two steps, since 2 ** -times may be out of range by itself."""
    return values * 2.0 ** -(times // 2) * 2.0 ** (times // 2 - times)


def _extents(block: Block, exponent: int) -> list[np.ndarray]:
    precision = block.rows.precision
    weights = weights_of(block, exponent)
    extents = [block.backend.extent(block.rows, weights)]
    if weights is not None:
        extents.append(block.backend.extent(_column(weights, precision), None))
    return list(map(to_host, extents))


def _widest(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(widest, zip(first, second, strict=True)))


def deviation(table: Table, scales: Scales) -> float:
    """The root of the columns' mean variance."""

    def total(block: Block) -> Totals:
        scales.add(block, totals := scales.no_totals(block.backend, 1), None)
        return totals

    mean, mass = scales.means(table.backend, table.fold(total, add), table.precision)
    squares, scale = _scaled_sum(table, table.map(_distances, mean), scales.weight_exponent, 2)
    return np.ldexp((squares / mass.item() / table.width) ** 0.5, scale)


def _distances(block: Block, mean: Array) -> tuple[Array]:
    return (block.backend.matrix(block.rows, Rows(mean, block.rows.precision), EUCLIDEAN)[:, 0],)


def weighted_sum(table: Table, columns: Columns, exponent: int, power: int) -> float:
    """Sum the last column's values by weight, to the power of 1 or 2."""
    total, scale = _scaled_sum(table, columns, exponent, power)
    with np.errstate(over="ignore"):
        return float(np.ldexp(total, scale * power + exponent))


def _scaled_sum(table: Table, columns: Columns, exponent: int, power: int) -> tuple[float, int]:
    """`weighted_sum` by scaled weights and halved values, and how often those were halved."""
    backend, precision = table.backend, table.precision

    def counted(weights: Array | None, *arrays: Array) -> Array:
        """A row of no weight must not set the scale of the others."""
        return arrays[-1] if weights is None else backend.xp.where(weights > 0, arrays[-1], 0)

    def sum_terms(weights: Array | None, *arrays: Array) -> Array:
        terms, sums = _halved(counted(weights, *arrays), scale), grid.zeros(backend.xp, 1)
        column = _column(terms * terms if power == 2 else terms, precision)
        weights = _scaled(weights, exponent, precision)
        backend.accumulate(sums, None, column, weights, grid.on(backend).anchors, None)
        return sums

    largest = columns.fold(lambda *part: float(counted(*part).max()), max)
    if not 0 < largest < math.inf:
        return largest, 0
    scale = math.frexp(largest)[1]
    grid = Grid.covering(np.ones(1), np.full(1, SCALAR_FINEST), precision)
    return to_host(grid.value(backend, columns.fold(sum_terms, add))).item(), scale
