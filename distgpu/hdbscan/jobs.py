"""The job that fits HDBSCAN, and its size. Making one reads none of its rows.

The rows and their search are spread over the workers. Each worker holds all the known edges, and
grows the same forest.
"""

from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.cpu.dendrogram import point_away_from_first
from distgpu.backend.density import Edges
from distgpu.backend.metrics import EUCLIDEAN, Distance
from distgpu.backend.precision import power_of_two, precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.hdbscan.boruvka import Finder, Forest, grow
from distgpu.hdbscan.bridges import Bridges
from distgpu.hdbscan.hierarchy import Hierarchy, condensed, outlier_scores
from distgpu.hdbscan.reachability import Reachability, first_forest
from distgpu.hdbscan.selection import Rule, Selection, select
from distgpu.neighbors.book import Book, Goal
from distgpu.neighbors.build import Builder
from distgpu.neighbors.jobs import graph_job
from distgpu.neighbors.ladder import Progress
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults
from distgpu.runtime.table import Table

SPARE_NEIGHBOURS = 16
"""Those past a row's core distance let the graph prove most edges."""
ROUND_BYTES, TREE_BYTES = 160, 240
"""For each row: in a round beside the known edges, and on the host while the tree is condensed."""
RESULTS = (
    "labels",
    "probabilities",
    "outlier_scores",
    "core_distances",
    "inner_distances",
    "exit_clusters",
    "exit_levels",
    "minimum_spanning_tree",
)
"""The last has a row too many, since a tree has an edge fewer than it has rows."""


class Order(NamedTuple):
    min_cluster_size: int
    min_samples: int
    alpha: float
    rule: Rule
    distance: Distance | None
    """None if the job's rows are a graph's distances, and its companion the indices."""

    def goal(self, n_rows: int) -> Goal:
        assert self.distance
        k = min(self.min_samples - 1 + SPARE_NEIGHBOURS, n_rows - 1)
        return Goal(self.distance, k, "exact", 1.0, 0)


class Learnt(NamedTuple):
    tree: Hierarchy
    labels: np.ndarray
    """Of the tree's clusters."""
    unproven: int


def rows_job(rows: Input, order: Order) -> Job:
    goal = order.goal(rows.shape[0])
    return _with_forest(graph_job(rows, goal), goal.k)


def lists_job(distances: Input, indices: Input) -> Job:
    """It runs on one device."""
    (n_rows, k), precision = distances.shape, precision_for(distances.dtype)
    shelving = Shelving(0, False, 0, 0, stays=True, row_step=power_of_two(2 * n_rows))
    work = Work(1, (), 0, method="within room", shelving=shelving)
    return _with_forest(Job(distances, EUCLIDEAN, precision, work, None, (indices,)), k)


def _forest_bytes(n_rows: int, k: int, real: np.dtype) -> int:
    """The lists and the edges that are made of them, or two sets of edges."""
    return n_rows * ((k + 1) * (24 + 4 * real.itemsize) + ROUND_BYTES)


def _with_forest(job: Job, k: int) -> Job:
    n_rows, real, work = job.rows.shape[0], job.precision.dtype, job.work
    assert work.shelving
    size, whole = _forest_bytes(n_rows, k, real), np.dtype(np.int32)
    shelving = work.shelving._replace(
        least_bytes=work.shelving.least_bytes + size, ample_bytes=work.shelving.ample_bytes + size
    )
    results = whole, real, real, real, real, whole, real, np.dtype((float, (3,)))
    host = work.host_bytes + n_rows * TREE_BYTES
    return job._replace(work=work._replace(results=results, host_bytes=host, shelving=shelving))


def cluster_table(table: Table, order: Order) -> tuple[Learnt, RowResults]:
    report(Advanced("reading"))
    forest = _spanning_forest(table, order)
    report(Advanced("condensing"))
    rising = table.backend.xp.argsort(forest.heights, kind="stable")
    pairs, heights = to_host(forest.pairs[rising]).astype(np.int64), to_host(forest.heights[rising])
    point_away_from_first(pairs)
    tree, exits = condensed(pairs, heights, order.min_cluster_size)
    labels = select(tree, exits, order.rule)
    labelled = Selection.of(tree, labels, order.rule.epsilon).label(np, exits)
    edges = np.zeros((table.n_rows, 3))
    edges[:-1, :2], edges[:-1, 2] = pairs, heights
    arrays = *labelled, outlier_scores(tree, exits), *forest.cores, *exits, edges

    def results(own: range) -> list[Array]:
        return [table.backend.asarray(array[own.start : own.stop].copy()) for array in arrays]

    return Learnt(tree, labels, 0 if order.distance else forest.unproven), results


def _spanning_forest(table: Table, order: Order) -> Forest:
    backend, source = table.backend, _Rows(table, order) if order.distance else _Lists(table)

    def start() -> Forest:
        return first_forest(backend, source.lists(), order.min_samples, order.alpha)

    def step(forest: Forest) -> Forest:
        report(Advanced("spanning tree", len(forest.pairs), table.n_rows - 1))
        reachability = Reachability(backend, forest.cores[0], order.alpha)
        return grow(backend, source.finder(reachability), forest)

    return table.iterate(Forest, start, step)


class _Rows:
    def __init__(self, table: Table, order: Order) -> None:
        goal = order.goal(table.n_rows)
        self._table, self._book = table, Book(table, goal, goal.k)

    def lists(self) -> Neighbours:
        table, builder = self._table, Builder(self._book)
        lists = self._book.costs, self._book.entries
        table.iterate(Progress, builder.ladder.first_state, builder.step, shelves=lists)
        costs, entries = table.shelves.take(range(table.n_rows), *lists)
        return Neighbours(costs, entries >> 1)

    def finder(self, reachability: Reachability) -> Finder:
        table = self._table
        held = _forest_bytes(table.n_rows, self._book.length, table.precision.dtype)
        return Bridges(self._book, reachability, table.shelves.room - held).find


class _Lists:
    """A graph's edges are taken to be all that there are."""

    def __init__(self, table: Table) -> None:
        self._table, self._xp, self._real = table, table.backend.xp, table.precision.dtype
        self._distances = table.shelves.of_rows(_checked_distances).array

    def lists(self) -> Neighbours:
        (ids,) = self._table.companions(range(n_rows := self._table.n_rows))
        if int(ids.min()) < 0 or int(ids.max()) >= n_rows:
            raise ValueError("X's graph has a neighbour that is no row. Build it anew.")
        distances = self._xp.abs(self._distances.astype(self._real, copy=False))  # no -0.0
        return Neighbours(distances, ids.astype(np.int64, copy=False))

    def finder(self, reachability: Reachability) -> Finder:
        def find_none(rows: Array, components: Array) -> tuple[Array, Edges]:
            return rows, Edges(rows.astype(np.int32), self._xp.full(len(rows), np.inf, self._real))

        return find_none


def _checked_distances(block: Block) -> Array:
    if (is_bad := ~(block.values >= 0)).any():
        block.origin.refuse(int(is_bad.any(axis=1).argmax()), "a distance that is negative or NaN")
    return block.values
