"""The jobs that lay out a graph and that place new rows, and their sizes."""

import math
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.selection import Neighbours
from distgpu.neighbors.graph_input import as_inputs, read_distances, require_rows
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults, Shelf, runs
from distgpu.runtime.spread import Tiles
from distgpu.runtime.table import Table
from distgpu.spectral.jobs import BAND_BYTES, KEPT_BYTES, SMALL_COPIES, SORTING_BYTES
from distgpu.spectral.multilevel import band_values
from distgpu.spectral.solver import columns_for
from distgpu.umap.fuzzy import Weighting, fuzzy_set, memberships
from distgpu.umap.layout import Schedule, lay_out, place, strong_links
from distgpu.umap.start import fitted_to_box, random_start, spectral_start

LINK_BYTES, BASIS_COPIES = 48, 6
"""A link's bytes beside the eigensolver's, and how often that copies a basis of one tile."""
PLACED_LINKS, PLACED_LINK_BYTES = 1 << 21, 96
"""The most links of new rows that are worked on at once, and what each takes."""


class Order(NamedTuple):
    """What a layout's job is asked to do. Its arrays are on the host."""

    weighting: Weighting
    target: np.ndarray | Neighbours | None
    start: str | np.ndarray
    width: int
    schedule: Schedule


def layout_job(lists: Neighbours, target_k: int, width: int, n_epochs: int) -> Job:
    """It runs on one device. `target_k` is the width of a continuous target's lists."""
    (n_rows, k), columns = lists.costs.shape, columns_for(1, width)
    entries, basis = 2 * (k + target_k) + 1, 8 * columns.width
    row_bytes = entries * (LINK_BYTES + KEPT_BYTES + SORTING_BYTES) + BASIS_COPIES * basis
    least = SMALL_COPIES * basis * columns.width + BAND_BYTES * band_values(entries * n_rows)
    shelving = Shelving(row_bytes, False, least, least).on_one_device(n_rows)
    return _job(
        lists, width, n_epochs, shelving, host_bytes=least + n_rows * 16 * (target_k + width)
    )


def placing_job(lists: Neighbours, fitted_shape: tuple[int, int], n_epochs: int) -> Job:
    (n_rows, k), width = lists.costs.shape, fitted_shape[1]
    fitted, batch = 4 * math.prod(fitted_shape), min(n_rows, _placed_rows(k))
    least = fitted + batch * (k * PLACED_LINK_BYTES + 32 * width)
    return _job(lists, width, n_epochs, Shelving(0, False, least, least), host_bytes=fitted)


def _job(lists: Neighbours, width: int, n_epochs: int, shelving: Shelving, host_bytes: int) -> Job:
    distances, ids = as_inputs(lists)
    precision = precision_for(distances.dtype)
    results = (np.dtype((precision.dtype, (width,))),)
    work = Work(width * n_epochs + 1, results, 0, 1, "within room", host_bytes=host_bytes)
    return Job(distances, EUCLIDEAN, precision, work._replace(shelving=shelving), companions=(ids,))


def layout_table(table: Table, order: Order) -> tuple[None, RowResults]:
    report(Advanced("fuzzy set"))
    backend, tiles, seed = table.backend, Tiles(table), order.schedule.seed
    lists = _lists(table, read_distances(table), tiles.own)
    table.end_pass()
    require_rows(lists.ids)
    links = fuzzy_set(backend, lists, order.weighting, on_device(backend, order.target))
    links = strong_links(links, order.schedule.n_epochs)
    del lists

    def start() -> Array:
        if not isinstance(order.start, str):
            places = backend.asarray(order.start)
        elif order.start == "random":
            places = random_start(tiles, order.width, seed)
        else:
            places = spectral_start(tiles, links, order.width, seed)
        return fitted_to_box(tiles, places, seed)

    places = lay_out(tiles, links, start, order.width, order.schedule)
    return None, lambda own: [places[own.start : own.stop].astype(table.precision.dtype)]


def placing_table(
    table: Table, embedding: np.ndarray, weighting: Weighting, schedule: Schedule
) -> tuple[None, RowResults]:
    backend, distances = table.backend, read_distances(table)
    fitted = backend.asarray(embedding)
    # No neighbour of a new row is the row itself, so one fewer has the full weight.
    connectivity = max(0.0, weighting.connectivity - 1)

    def placed(own: range) -> Array:
        found = _lists(table, distances, own)
        weights = memberships(backend, found.costs, connectivity, weighting.cutoff)
        return place(backend, found, weights, fitted, schedule)

    def results(own: range) -> list[Array]:
        parts = list(map(placed, runs(own, _placed_rows(table.width))))
        return [backend.xp.concatenate(parts).astype(table.precision.dtype, copy=False)]

    return None, results


def on_device(backend: Backend, target: Any) -> Any:
    if isinstance(target, Neighbours):
        return Neighbours(*map(backend.asarray, target))
    return None if target is None else backend.asarray(target)


def _placed_rows(k: int) -> int:
    return math.ceil(PLACED_LINKS / k)


def _lists(table: Table, distances: Shelf, own: range) -> Neighbours:
    costs = distances.read(own).astype(table.precision.dtype, copy=False)
    return Neighbours(costs, table.companions(own)[0].astype(np.int64, copy=False))
