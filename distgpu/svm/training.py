"""Train every pair of classes. In a turn, each worker fetches one pair's rows and solves it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.block import Block
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import Shelf, runs
from distgpu.runtime.table import Table
from distgpu.svm import linear
from distgpu.svm.cache import Cache
from distgpu.svm.classes import Classes
from distgpu.svm.kernel import Kernel
from distgpu.svm.sizes import working_rows
from distgpu.svm.smo import FEW_ROWS, Descent, Solver, Stop


class Problem(NamedTuple):
    classes: Classes
    costs: np.ndarray
    """For each row, C times its weights."""
    kernel: Kernel
    stop: Stop
    cache_bytes: int


class Machines(NamedTuple):
    """What the pairs have learnt.

    A turn writes its own pairs' cells in place. That spoils no earlier snapshot, since a job that
    resumes from one writes the same there again.
    """

    coefficients: np.ndarray
    """For each row, one against each of the other classes."""
    intercepts: np.ndarray
    steps: np.ndarray
    gaps: np.ndarray
    solved: int = 0
    done: bool = False


class Trained(NamedTuple):
    gamma: float
    support: np.ndarray
    vectors: np.ndarray
    machines: Machines
    """With the coefficients of the support vectors alone."""


def train(table: Table, problem: Problem) -> tuple[Trained, None]:
    report(Advanced("reading"))
    shelf, classes = table.shelves.of_rows(Block.finite_values), problem.classes
    problem = problem._replace(kernel=problem.kernel.with_gamma(table, shelf))
    # Pairs of like size share a turn, so that no worker waits long.
    order = np.argsort(-classes.sizes[classes.pairs].sum(axis=1), kind="stable")

    def start() -> Machines:
        coefficients, count = np.zeros((len(classes.sizes) - 1, table.n_rows)), len(order)
        return Machines(coefficients, np.zeros(count), np.zeros(count, np.int64), np.zeros(count))

    def turn(machines: Machines) -> Machines:
        pairs = order[machines.solved :][: table.peers.size].tolist()
        own = pairs[table.peers.rank] if table.peers.rank < len(pairs) else None
        ids = np.empty(0, np.int64) if own is None else classes.rows_of(own)
        (values,) = table.shelves.take(range(len(ids)) if len(order) == 1 else ids, shelf)
        descent = None if own is None else _solve(table, problem, own, ids, values)
        machines = _writable(machines)
        for solved in filter(None, table.peers.share(descent)):
            _record(machines, classes, solved)
        count = machines.solved + len(pairs)
        report(Advanced("pairs of classes", count, len(order)))
        return machines._replace(solved=count, done=count == len(order))

    machines = _writable(table.iterate(Machines, start, turn))
    support = np.flatnonzero(machines.coefficients.any(axis=0))
    support = support[np.argsort(classes.codes[support], kind="stable")]
    if not len(support):
        raise ValueError(f"C times the weights is too small for {table.precision.name}. Raise it.")
    machines = machines._replace(coefficients=machines.coefficients[:, support])
    vectors = _rows_on_host(table, shelf, support)
    return Trained(float(problem.kernel.gamma), support, vectors, machines), None


def _solve(table: Table, problem: Problem, pair: int, ids: np.ndarray, values: Array) -> Descent:
    backend, classes, costs = table.backend, problem.classes, problem.costs[ids]
    signs = 2 * (classes.codes[ids] == int(classes.pairs[pair, 0])).astype(np.int8) - 1
    if problem.kernel.name != "linear":
        return _descend(table, problem, pair, _solver(table, problem, values, signs, costs))
    values = values.astype(table.precision.dtype, copy=False)
    values = values - (centre := linear.centre_of(backend, values))
    descent = _descend(table, problem, pair, _solver(table, problem, values, signs, costs))
    return linear.moved_back(backend, descent, costs, values, centre)


def _solver(
    table: Table, problem: Problem, values: Array, signs: np.ndarray, costs: np.ndarray
) -> Solver:
    backend, real, length = table.backend, table.precision.dtype, len(values)
    metric, finish = problem.kernel.entry(real)
    size = length if length <= FEW_ROWS else min(backend.svm.WORKING_ROWS, working_rows(length))
    gram = backend.svm.Gram(backend.prepare(values, metric, table.precision), metric, finish, size)
    assert table.work.shelving
    spare = min(problem.cache_bytes, table.shelves.room - table.work.shelving.least_bytes)
    capacity = min(length, size + spare // (length * real.itemsize))
    return Solver(backend, Cache(backend, gram, (capacity, length), real), signs, costs, size)


def _descend(table: Table, problem: Problem, pair: int, solver: Solver) -> Descent:
    def step(descent: Descent) -> Descent:
        descent = solver.step(problem.stop, descent)
        if len(problem.classes.pairs) == 1:
            report(Advanced("steps", descent.steps, measure=("gap", max(descent.gap, 0.0))))
        return descent

    # A snapshot has the first worker's pair, and the other workers start theirs again.
    start = partial(solver.start, pair)
    descent = table.iterate(
        Descent, start, step, lambda kept: solver.resume(kept) if kept.pair == pair else start()
    )
    return descent._replace(errors=None)


def _writable(machines: Machines) -> Machines:
    """On the host. A snapshot's arrays arrive on the device, or in a read-only message."""
    return Machines._make(
        np.require(to_host(field), requirements="W") if np.ndim(field) else field
        for field in machines
    )


def _record(machines: Machines, classes: Classes, descent: Descent) -> None:
    pair, support = descent.pair, np.flatnonzero(descent.coefficients != 0)
    ids, (first, second) = classes.rows_of(pair)[support], classes.pairs[pair]
    against = np.where(classes.codes[ids] == first, second - 1, first)
    machines.coefficients[against, ids] = descent.coefficients[support]
    machines.intercepts[pair], machines.steps[pair] = descent.intercept, descent.steps
    machines.gaps[pair] = descent.gap


def _rows_on_host(table: Table, shelf: Shelf, ids: np.ndarray) -> np.ndarray:
    """Only the first worker gets them, but all must call it."""
    wanted = ids[:0] if table.peers.rank else ids
    rows = np.empty((len(wanted), table.width), table.precision.dtype)
    for run in runs(range(len(ids)), max(1, table.shelves.room // (4 * shelf.row_bytes))):
        part = slice(run.start, run.stop)
        rows[part] = to_host(table.shelves.take(wanted[part], shelf)[0])
    return rows
