"""The job that fits HDBSCAN, and its size. Making one reads none of its rows.

The rows and their search are spread over the workers. Each worker holds all the known edges, and
grows the same forest.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.cpu.dendrogram import Node, point_away_from_first
from distgpu.backend.metrics import EUCLIDEAN, Distance
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.hdbscan.boruvka import Forest, grow
from distgpu.hdbscan.hierarchy import Hierarchy, condensed, outlier_scores
from distgpu.hdbscan.reachability import Reachability, first_forest
from distgpu.hdbscan.selection import Rule, Selection, select
from distgpu.hdbscan.sources import ENTRY_BYTES, FromGraph, FromMatrix, FromRows, Source
from distgpu.neighbors.book import Goal
from distgpu.neighbors.jobs import graph_job
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults
from distgpu.runtime.table import Table

SPARE_NEIGHBOURS = 16
"""Those past a row's core distance let the graph prove most edges."""
ROUND_BYTES, TREE_BYTES = 160, 240
"""For each row: in a round beside the known edges, and on the host while the tree is condensed."""
AMPLE_ROWS = 1024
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
    """None if the rows are precomputed distances."""

    def list_length(self, n_rows: int) -> int:
        return min(self.min_samples - 1 + SPARE_NEIGHBOURS, n_rows - 1)


class Fitting(NamedTuple):
    job: Job
    source: Callable[[Table, int], Source]
    held_bytes: int
    """Of the job's room, what the forest takes."""


class Learnt(NamedTuple):
    tree: Hierarchy
    labels: np.ndarray
    """Of the tree's clusters."""
    unproven: int
    """How many edges the lists alone did not prove."""


def fitting_rows(rows: Input, order: Order) -> Fitting:
    n_rows, k = rows.shape[0], order.list_length(rows.shape[0])
    if order.distance:
        goal = Goal(order.distance, k, "exact", 1.0, 0)
        return _with_forest(graph_job(rows, goal), k, partial(FromRows, goal))
    return _with_forest(_one_device_job(rows, ENTRY_BYTES * n_rows), k, partial(FromMatrix, k))


def fitting_graph(distances: Input, indices: Input) -> Fitting:
    job = _one_device_job(distances, 0)._replace(companions=(indices,))
    return _with_forest(job, distances.shape[1], FromGraph)


def _one_device_job(distances: Input, row_bytes: int) -> Job:
    """`row_bytes` is the scratch for one row of the distances, which are worked on in batches."""
    n_rows, precision = distances.shape[0], precision_for(distances.dtype)
    least, ample = row_bytes, row_bytes * min(n_rows, AMPLE_ROWS)
    shelving = Shelving(0, False, least, ample).on_one_device(n_rows)
    work = Work(1, (), 0, method="within room", shelving=shelving)
    return Job(distances, EUCLIDEAN, precision, work)


def _with_forest(job: Job, k: int, source: Callable[[Table, int], Source]) -> Fitting:
    """With room for the lists and the edges that are made of them, or for two sets of edges."""
    n_rows, real, work = job.rows.shape[0], job.precision.dtype, job.work
    assert work.shelving
    size, whole = n_rows * ((k + 1) * (24 + 4 * real.itemsize) + ROUND_BYTES), np.dtype(np.int32)
    shelving = work.shelving._replace(
        least_bytes=work.shelving.least_bytes + size, ample_bytes=work.shelving.ample_bytes + size
    )
    results = whole, real, real, real, real, whole, real, np.dtype((float, (3,)))
    host = work.host_bytes + n_rows * TREE_BYTES
    work = work._replace(results=results, host_bytes=host, shelving=shelving)
    return Fitting(job._replace(work=work), source, size)


def cluster_table(
    table: Table, order: Order, source: Callable[[Table, int], Source], held_bytes: int
) -> tuple[Learnt, RowResults]:
    report(Advanced("reading"))
    forest = _spanning_forest(table, order, source(table, table.shelves.room - held_bytes))
    report(Advanced("condensing"))
    rising = table.backend.xp.argsort(forest.heights, kind="stable")
    pairs, heights = to_host(forest.pairs[rising]).view(Node), to_host(forest.heights[rising])
    point_away_from_first(pairs)
    tree, exits = condensed(pairs, heights, order.min_cluster_size)
    labels = select(tree, exits, order.rule)
    labelled = Selection.of(tree, labels, order.rule.epsilon).label(np, exits)
    edges = np.zeros((table.n_rows, 3))
    edges[:-1, :2], edges[:-1, 2] = pairs, heights
    arrays = *labelled, outlier_scores(tree, exits), *forest.cores, *exits, edges

    def results(own: range) -> list[Array]:
        return [table.backend.asarray(array[own.start : own.stop].copy()) for array in arrays]

    return Learnt(tree, labels, int(forest.unproven)), results


def _spanning_forest(table: Table, order: Order, source: Source) -> Forest:
    backend = table.backend

    def start() -> Forest:
        return first_forest(backend, source.lists(), order.min_samples, order.alpha)

    def step(forest: Forest) -> Forest:
        report(Advanced("spanning tree", len(forest.pairs), table.n_rows - 1))
        reachability = Reachability(backend, forest.cores[0], order.alpha)
        return grow(backend, source.finder(reachability), forest)

    return table.iterate(Forest, start, step)
