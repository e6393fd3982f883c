"""Lloyd's algorithm over a table."""

from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.kmeans.assignment import measure_rows, total_clusters
from distgpu.kmeans.repairs import fill_empty_clusters, split_large_clusters
from distgpu.kmeans.seeding import seed_centres
from distgpu.kmeans.sums import Scales, Totals, scaled_sum, scaled_weights, weighted_sum
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shard import Job, Shard
from distgpu.runtime.table import Handle, Table, add


@dataclass(frozen=True)
class Options:
    n_clusters: int
    init: str | np.ndarray
    n_init: int
    max_iter: int
    tol: float
    balanced: bool
    seed: int


class Fit(NamedTuple):
    centres: np.ndarray
    inertia: float
    sizes: np.ndarray
    n_iter: int


class Change(NamedTuple):
    shift: float
    """The length of all the centres' moves, taken as one vector."""
    empty: np.ndarray
    """The clusters that have no mean, or under cosine no direction."""
    was_split: bool


def fit_kmeans(table: Table, options: Options) -> Fit:
    """The fit of the lowest inertia, and of equal ones the first."""
    report(Advanced("reading"))
    table.fetch(int, table.fold(_rehearse, add, options.n_clusters))
    scales = Scales.of(table)
    tolerance = options.tol and options.tol**0.5 * _deviation(table, scales)
    runs = (_run(table, options, scales, tolerance, run) for run in range(options.n_init))
    return min(runs, key=lambda fit: fit.inertia)


def _rehearse(shard: Shard, n_clusters: int) -> int:
    shard.backend.rehearse(shard.rows, shard.job.metric, n_clusters)
    return 0


def _run(table: Table, options: Options, scales: Scales, tolerance: float, run: int) -> Fit:
    prefix = f"run {run + 1} of {options.n_init}: " * (options.n_init > 1)
    report(Advanced(prefix + "seeding"))
    random = np.random.default_rng([options.seed, run])
    centres = seed_centres(table, options.init, options.n_clusters, scales.weight_exponent, random)

    for n_iter in range(1, options.max_iter + 1):
        balance = options.balanced and n_iter < options.max_iter
        centres, change = _round(table, centres, scales, balance)
        report(Advanced(prefix + "rounds", n_iter, options.max_iter))
        if change.shift <= tolerance and not change.was_split:
            break

    sizes = table.fetch(_sizes, table.fold(total_clusters, add, centres, scales))
    total = inertia(table, centres, scales.weight_exponent)
    return Fit(table.fetch(to_host, centres), total, sizes, n_iter)


def _round(table: Table, centres: Handle, scales: Scales, balance: bool) -> tuple[Handle, Change]:
    def move(totals: Handle) -> tuple[Handle, Change]:
        moved = table.apply(_move_centres, table.job, centres, totals, scales, balance)
        return table.apply(_first, moved), table.fetch(itemgetter(1), moved)

    totals = table.fold(total_clusters, add, centres, scales)
    moved, change = move(totals)
    if len(change.empty):
        return move(fill_empty_clusters(table, centres, totals, scales, change.empty))
    return moved, change


def _move_centres(
    backend: Backend, job: Job, centres: Array, totals: Totals, scales: Scales, balance: bool
) -> tuple[Array, Change]:
    means, masses = scales.means(backend, totals, job.precision)
    is_empty = masses <= 0
    was_split = balance and split_large_clusters(backend, Rows(means, job.precision), masses)
    if job.metric.unit_rows:
        directions = backend.prepare(means, job.metric, job.precision)
        assert directions.units is not None
        means, is_empty = directions.dense(), to_host(directions.units)[:, 1] == 0
    if len(empty := np.flatnonzero(is_empty).astype(np.int32)):
        ids = backend.asarray(empty)
        means[ids] = centres[ids]
    pair = Rows(means, job.precision), Rows(centres, job.precision)
    shifts = to_host(backend.pair_distances(*pair, None, EUCLIDEAN)).astype(float)
    return means, Change(_length(shifts), empty, was_split)


def _length(vector: np.ndarray) -> float:
    """Without overflow, and without BLAS, whose bits depend on its threads."""
    largest = vector.max()
    return largest * np.square(vector / largest).sum() ** 0.5 if 0 < largest < np.inf else largest


def _first(backend: Backend, pair: tuple[Array, Change]) -> Array:
    return pair[0]


def _sizes(totals: Totals) -> np.ndarray:
    return to_host(totals.sizes)


def inertia(table: Table, centres: Handle, weight_exponent: int) -> float:
    """The weighted sum of squared Euclidean distances, or of cosine distances."""
    power = 2 if table.job.metric.root else 1
    return weighted_sum(table, weight_exponent, power, measure_rows, centres)


def _deviation(table: Table, scales: Scales) -> float:
    """The root of the columns' mean variance, which gives `tol` its unit."""
    totals = table.fold(_total_all, add, scales)
    mean = table.apply(_mean, table.job, totals, scales)
    mass = table.fetch(itemgetter(1), mean)
    squares, scale = scaled_sum(table, scales.weight_exponent, 2, _distances_from_mean, mean)
    return np.ldexp((squares / mass / table.width) ** 0.5, scale)


def _total_all(shard: Shard, scales: Scales) -> Totals:
    totals = scales.no_totals(shard.backend, 1)
    weights = scaled_weights(shard, scales.weight_exponent)
    scales.accumulate(shard.backend, totals, shard.rows, weights, None)
    return totals


def _mean(backend: Backend, job: Job, totals: Totals, scales: Scales) -> tuple[Array, float]:
    mean, mass = scales.means(backend, totals, job.precision)
    return mean, mass.item()


def _distances_from_mean(shard: Shard, mean: tuple[Array, float]) -> Array:
    return shard.backend.matrix(shard.rows, Rows(mean[0], shard.job.precision), EUCLIDEAN)[:, 0]
