"""Lloyd's algorithm: assign each row to its nearest centre, and move each centre to its mean.

A run is a seeding and its rounds. A fit is the best of `n_init` runs.
"""

from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN, Metric
from distgpu.backend.protocol import Array, Rows
from distgpu.kmeans.assignment import Tally, label_rows
from distgpu.kmeans.repairs import fill_empty_clusters, split_large_clusters
from distgpu.kmeans.seeding import seed_centres
from distgpu.kmeans.sums import Scales, deviation, weight_exponent, weighted_sum
from distgpu.kmeans.work import fit_work, with_limbs
from distgpu.runtime.columns import Columns
from distgpu.runtime.inputs import load
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.table import Table


@dataclass(frozen=True)
class Options:
    n_clusters: int
    init: str | np.ndarray
    n_init: int
    max_iter: int
    tol: float
    balanced: bool
    seed: int
    split_every: int = 1
    """A balanced fit splits clusters in one round of so many, and in none of the last so many."""


class Fit(NamedTuple):
    centres: Array = None
    inertia: float = 0.0
    sizes: Array = None
    n_iter: int = 0
    runs: int = 0
    """How many seedings this is the best of."""
    tolerance: float = 0.0
    done: bool = False


class Run(NamedTuple):
    centres: Array
    n_iter: int = 0
    done: bool = False


class Change(NamedTuple):
    shift: float
    """The length of all the centres' moves, taken as one vector."""
    empty: np.ndarray
    """The clusters that have no mean, or under cosine no direction."""
    was_split: bool


def fit_kmeans(table: Table, options: Options) -> tuple[Fit, Columns]:
    """The fit of the lowest inertia, and of equal ones the first, with its labels and distances."""
    report(Advanced("reading"))
    table.peek(lambda block: block.backend.rehearse(block.rows, block.metric, options.n_clusters))
    scales = Scales.of(table)
    work = with_limbs(table.work, table.width, table.precision, len(scales.rows.units))
    table.require(work._replace(cause="X's values span so wide a range that its sums are large. "))
    tally = Tally(table, scales, options.n_clusters)

    def start() -> Fit:
        return Fit(tolerance=options.tol and options.tol**0.5 * deviation(table, scales))

    def try_again(best: Fit) -> Fit:
        centres, n_iter, _ = _run(table, tally, options, best.tolerance, best.runs)
        labelled = table.map(label_rows, centres)
        inertia = _inertia(table, labelled, scales.weight_exponent)
        if not best.runs or inertia < best.inertia:
            sizes = _sizes(table, labelled, options.n_clusters)
            best = best._replace(centres=centres, inertia=inertia, sizes=sizes, n_iter=n_iter)
        return best._replace(runs=best.runs + 1, done=best.runs + 1 == options.n_init)

    fit = table.iterate(Fit, start, try_again)
    labelled = table.map(label_rows, fit.centres)
    return fit._replace(centres=to_host(fit.centres), sizes=to_host(fit.sizes)), labelled


def fit_aside(table: Table, rows: Array, metric: Metric, options: Options) -> Fit:
    """K-means within another job, on some rows that this worker holds."""
    work = fit_work(rows.shape, table.precision, options.n_clusters, options.init, options.max_iter)
    return table.aside(rows, metric, work, fit_kmeans, options)


def score_kmeans(table: Table, centres: np.ndarray) -> tuple[float, None]:
    labelled = table.map(label_rows, load(centres, table.backend))
    return _inertia(table, labelled, weight_exponent(table)), None


def _run(table: Table, tally: Tally, options: Options, tolerance: float, number: int) -> Run:
    prefix = f"run {number + 1} of {options.n_init}: " * (options.n_init > 1)

    def seed() -> Run:
        report(Advanced(prefix + "seeding"))
        random = np.random.default_rng([options.seed, number])
        exponent = tally.scales.weight_exponent
        return Run(seed_centres(table, options.init, options.n_clusters, exponent, random))

    def step(run: Run) -> Run:
        n_iter = run.n_iter + 1
        has_splits = options.balanced and n_iter + options.split_every <= options.max_iter
        is_waiting = has_splits and run.n_iter % options.split_every > 0
        centres, change = _round(table, tally, run.centres, has_splits and not is_waiting)
        report(Advanced(prefix + "rounds", n_iter, options.max_iter, ("shift", change.shift)))
        is_still = change.shift <= tolerance and not change.was_split and not is_waiting
        return Run(centres, n_iter, is_still or n_iter == options.max_iter)

    return table.iterate(Run, seed, step)


def _round(table: Table, tally: Tally, centres: Array, balance: bool) -> tuple[Array, Change]:
    """Move the centres to their means. If one has no rows, give it a far row, and do so again."""
    totals, scales = tally.at(centres), tally.scales
    # A split moves centres too far from their means for an estimate of those to help.
    means = tally.means.of(totals, centres, None if balance else tally.anticipate)
    moved, change = _move_centres(table, centres, *means, balance)
    if not len(change.empty):
        return moved, change
    totals = fill_empty_clusters(table, centres, totals, scales, change.empty)
    return _move_centres(table, centres, *tally.means.of(totals, centres), balance)


def _move_centres(
    table: Table, centres: Array, means: Array, masses: np.ndarray, balance: bool
) -> tuple[Array, Change]:
    backend, precision, is_empty = table.backend, table.precision, masses <= 0
    was_split = balance and split_large_clusters(backend, Rows(means, precision), masses)
    if table.metric.unit_rows:
        directions = backend.prepare(means, table.metric, precision)
        assert directions.units is not None
        means, is_empty = directions.dense(), to_host(directions.units)[:, 1] == 0
    if len(empty := np.flatnonzero(is_empty).astype(np.int32)):
        ids = backend.asarray(empty)
        means[ids] = centres[ids]
    pair = Rows(means, precision), Rows(centres, precision)
    shifts = to_host(backend.pair_distances(*pair, None, EUCLIDEAN)).astype(float)
    return means, Change(float(_length(shifts)), empty, was_split)


def _length(vector: np.ndarray) -> float:
    """Without overflow, and without BLAS, whose bits depend on its threads."""
    largest = vector.max()
    return largest * np.square(vector / largest).sum() ** 0.5 if 0 < largest < np.inf else largest


def _sizes(table: Table, labelled: Columns, n_clusters: int) -> np.ndarray:
    return labelled.fold(lambda _, labels, __: table.backend.count_labels(labels, n_clusters), add)


def _inertia(table: Table, labelled: Columns, exponent: int) -> float:
    """The weighted sum of squared Euclidean distances, or of cosine distances."""
    return weighted_sum(table, labelled, exponent, 2 if table.metric.root else 1)
