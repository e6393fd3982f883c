"""The job that lays a graph out on one device, and its size. Making one reads none of its rows."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.graph_input import as_inputs, read_distances, require_rows
from distgpu.runtime.inputs import Home, Input, Origin
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults
from distgpu.runtime.spread import Spread
from distgpu.runtime.table import Table
from distgpu.tsne.affinities import joint_probabilities
from distgpu.tsne.descent import Descent, Layout, Schedule
from distgpu.tsne.repulsion import most_nodes

START_DEVIATION = 1e-4
SORTING_BYTES = 80
"""For each neighbour in each direction, while the affinities are made symmetric."""
NODE_VALUES = 32
"""For each node of a mesh, in its transforms."""
AXIS_BYTES, POINT_BYTES = 160, 512
"""For each coordinate's motion, and for a point's stencil or its cells."""
LEAST_BYTES = 1 << 20


class Order(NamedTuple):
    n_components: int
    perplexity: float
    init: str
    """One of "pca", "given" and "random". The job's last companion has the first two."""
    seed: int
    schedule: Schedule


def layout_job(graph: Neighbours, start: Input | None, order: Order) -> Job:
    rows, ids = as_inputs(graph)
    (n_rows, k), n_axes, precision = rows.shape, order.n_components, precision_for(rows.dtype)
    size, nodes = precision.dtype.itemsize, most_nodes(order.schedule.method, n_rows, n_axes)
    moving = n_rows * (2 * k * (4 + size) + POINT_BYTES) + nodes * NODE_VALUES * size
    least = LEAST_BYTES + max(n_rows * 2 * k * SORTING_BYTES, moving)
    kept = 8 * k + AXIS_BYTES * n_axes
    shelving = Shelving(kept, True, least, least).on_one_device(n_rows)
    results = (np.dtype((precision.dtype, (n_axes,))),)
    cause = "t-SNE lays out all the rows on one device. "
    work = Work(order.schedule.max_iter, results, 0, method="within room", shelving=shelving)
    work = work._replace(cause=cause, host_bytes=8 * n_rows * (k + n_axes))
    others = [ids] if start is None else [ids, start]
    companions = tuple(own if rows.home is Home.DEVICE else own.on_host() for own in others)
    return Job(rows, EUCLIDEAN, precision, work, None, companions)


def lay_out(table: Table, order: Order) -> tuple[tuple[float, int], RowResults]:
    """Its value is the divergence and the number of steps, and its result is the layout."""
    report(Advanced("affinities"))
    backend, rows = table.backend, Spread(table, table.n_rows)
    distances, (ids, *given) = read_distances(table).array, table.companions(rows.own)
    table.end_pass()
    require_rows(ids)
    start = _start(table, order, *given)
    affinities = joint_probabilities(rows, distances, ids, order.perplexity)
    descent = Descent(backend, affinities, order.schedule)

    def results(own: range) -> list[Array]:
        return [last.positions[own.start : own.stop].copy()]

    last = table.iterate(Layout, lambda: Layout(*descent.at_rest(start)), descent.round)
    return (last.divergence, last.steps), results


def _start(table: Table, order: Order, given: Array | None = None) -> Array:
    real = table.precision.dtype
    if given is None:
        random, shape = np.random.default_rng(order.seed), (table.n_rows, order.n_components)
        return table.backend.asarray(random.normal(0, START_DEVIATION, shape).astype(real))
    start = given.astype(real)
    if order.init == "given":
        Origin("init").require_finite(table.backend, start)
        return start
    start /= float(abs(start).max()) or 1
    return start * (START_DEVIATION / (float(start[:, 0].std()) or 1))
