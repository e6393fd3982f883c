"""K-means for very many clusters: cut the rows into groups, and fit each group's share apart."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import Array
from distgpu.kmeans.lloyd import Fit, Options, fit_aside
from distgpu.kmeans.work import fit_work
from distgpu.runtime.job import Shelving
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.sampling import Sample
from distgpu.runtime.shelves import SORTING_BYTES, Shelf
from distgpu.runtime.table import Table

ROWS_A_GROUP = 256
"""In the sample from which the groups are learnt."""
LARGEST_GROUP = 2
"""In mean sizes. A larger one, as many equal rows make, is cut by row number."""
ROW_COPIES, LABELLING_BYTES, AMPLE_BYTES = 4, 512, 8 << 30


class Groups(NamedTuple):
    centres: Array
    inertia: float = 0.0
    fitted: int = 0
    done: bool = False


def grouped_shelving(
    shape: tuple[int, ...], precision: Precision, n_clusters: int, groups: int
) -> Shelving:
    (n_rows, width), size = shape, precision.dtype.itemsize
    rows = min(n_rows, max(math.ceil(LARGEST_GROUP * n_rows / groups), ROWS_A_GROUP * groups))
    clusters = max(groups, LARGEST_GROUP * n_clusters // groups + 2)
    model = fit_work((rows, width), precision, clusters, "random", 1).model_bytes
    least = model + (ROW_COPIES * rows + 3 * n_clusters) * width * size + LABELLING_BYTES * rows
    return Shelving(12, False, least, least + AMPLE_BYTES, sent_bytes=width * size)


def fit_in_groups(
    table: Table, rows: Shelf, options: Options, groups: int
) -> tuple[np.ndarray, float]:
    """Centres and their inertia, in a job with `grouped_shelving`. A worker takes whole groups."""
    shelves, peers, xp = table.shelves, table.peers, table.backend.xp
    members, edges = _grouped(table, rows, options, groups)
    # Rounding the running total leaves no group more clusters than rows.
    shares = np.diff([int(edge) * options.n_clusters // table.n_rows for edge in edges])
    tasks = [(range(*ends), int(n)) for ends, n in zip(pairwise(edges), shares, strict=True) if n]

    def step(state: Groups) -> Groups:
        number = state.fitted + peers.rank
        places, count = tasks[number] if number < len(tasks) else (range(0), 0)
        (values,) = shelves.take(shelves.take(places, members)[0], rows)
        own = _fit(table, values, options, count, number + 1) if count else None
        fits = [fit for fit in peers.share(own) if fit]
        centres = xp.concatenate([state.centres, *(xp.asarray(fit.centres) for fit in fits)])
        inertia, fitted = state.inertia, state.fitted + len(fits)
        for fit in fits:  # one by one, so that the sum's order is the same for any workers
            inertia += fit.inertia
        report(Advanced("groups of lists", fitted, len(tasks)))
        return Groups(centres, inertia, fitted, fitted == len(tasks))

    nothing = xp.empty((0, table.width), table.precision.dtype)
    centres, inertia, *_ = table.iterate(Groups, lambda: Groups(nothing), step)
    return to_host(centres), inertia


def _fit(table: Table, values: Array, options: Options, count: int, number: int) -> Fit:
    seed = int(np.random.default_rng([options.seed, number]).integers(1 << 63))
    return fit_aside(table, values, table.metric, replace(options, n_clusters=count, seed=seed))


def _grouped(table: Table, rows: Shelf, options: Options, groups: int) -> tuple[Shelf, list[int]]:
    """Row numbers by group, and where each group starts."""
    backend, shelves = table.backend, table.shelves
    metric, precision = table.metric, table.precision
    size = min(table.n_rows, ROWS_A_GROUP * groups)
    wanted = range(0 if table.peers.rank else size)  # Only the first worker fits the groups.
    chosen = Sample(table.n_rows, size, options.seed).numbers(wanted)
    (sample,) = shelves.take(chosen, rows)
    fit = table.peers.once(lambda: _fit(table, sample, options, groups, 0))
    centres = backend.prepare(backend.asarray(fit.centres), metric, precision)

    labels, members = shelves.new((), np.int32), shelves.new((), np.int64)
    row_bytes = ROW_COPIES * table.width * precision.dtype.itemsize + LABELLING_BYTES
    for own in filter(None, shelves.batches(row_bytes)):
        prepared = backend.prepare(rows.read(own), metric, precision)
        labels.write(own, backend.nearest(prepared, centres, metric, "auto")[1])
    edges, placed = shelves.sorting(list(shelves.batches(2 * SORTING_BYTES)), labels.read, groups)
    for own, places in placed:
        shelves.put(places, (members, backend.xp.arange(own.start, own.stop)))

    longest = math.ceil(LARGEST_GROUP * table.n_rows / groups)
    cuts = (np.linspace(a, b, math.ceil((b - a) / longest), False) for a, b in pairwise(edges))
    return members, [*(int(cut) for own in cuts for cut in own), table.n_rows]
