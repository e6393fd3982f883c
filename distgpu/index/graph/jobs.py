"""The jobs that build a graph index and search a large one. Making one reads none of its rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN, Distance, Metric
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.index.contents import Found, SearchOptions
from distgpu.index.graph.build import INSERTING_BEAM, build, walker_for
from distgpu.index.graph.candidates import candidate_count, goal_for
from distgpu.index.graph.layers import Layers, Summit, row_types
from distgpu.index.graph.search import Searcher, search_bytes
from distgpu.index.graph.space import Space
from distgpu.index.graph.walking import walking_bytes
from distgpu.neighbors.book import shelve_rows
from distgpu.neighbors.jobs import AMPLE_BYTES, graph_job
from distgpu.runtime.fitted import storable_type
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults, Shelf
from distgpu.runtime.table import Table

NOTE_BYTES = 48
"""For each row: its id, its place, its original, its number on a level, and its claim."""
READING_COPIES = 8
"""Of stored links, which arrive as int64."""
LEAST_QUERIES, LEAST_ROOM = 16, 2 << 20


class Design(NamedTuple):
    metric: Metric
    degree: int
    seed: int


class Spec(NamedTuple):
    """The index as a job finds it. The companions are the old rows' layers, and then any ids."""

    design: Design
    n_old: int
    summit: Summit
    has_ids: bool


def _layer_bytes(degree: int) -> int:
    return sum(dtype.itemsize for dtype in row_types(degree).values()) + NOTE_BYTES


def result_types(rows: Input, spec: Spec, with_rows: bool) -> dict[str, np.dtype]:
    ids = {"ids": np.dtype(np.int64)} if spec.has_ids else {}
    vectors = (
        {"vectors": np.dtype((storable_type(rows.dtype), rows.shape[1:]))} if with_rows else {}
    )
    return row_types(spec.design.degree) | ids | vectors


def building_job(rows: Input, spec: Spec, companions: list[Input], with_rows: bool) -> Job:
    """The job of a k-nearest-neighbour graph, with the links on its shelves too."""
    degree, length = spec.design.degree, candidate_count(spec.design.degree)
    job = graph_job(rows, replace(goal_for(rows.shape, *spec.design), k=length))
    size, own = job.precision.dtype.itemsize, job.work.shelving
    assert own is not None
    mutual = 2 * degree * (size + 8)
    walking = walking_bytes(rows.shape[1], size, degree, INSERTING_BEAM * length, False)
    least = max(own.least_bytes, 2 * LEAST_QUERIES * walking)
    shelving = own._replace(
        row_bytes=own.row_bytes + mutual + 2 * _layer_bytes(degree),
        least_bytes=least,
        ample_bytes=max(least, own.ample_bytes),
        sent_bytes=own.sent_bytes + length * rows.shape[1] * rows.dtype.itemsize,
    )
    results = tuple(result_types(rows, spec, with_rows).values())
    work = job.work._replace(results=results, shelving=shelving)
    return job._replace(work=work, companions=tuple(companions))


def build_index(table: Table, spec: Spec, with_rows: bool) -> tuple[Summit, RowResults]:
    report(Advanced("reading"))
    space, layers, ids = _shelved(table, spec)
    table.end_pass()
    summit = build(space, layers, spec.design.seed, spec.n_old, spec.summit)

    def results(own: range) -> list[Array]:
        shelves = layers.links, layers.upper, layers.levels, ids, space.rows if with_rows else None
        made = zip(filter(None, shelves), table.work.results, strict=True)
        return [shelf.read(own).astype(dtype.base) for shelf, dtype in made]

    return summit, results


def searching_job(
    rows: Input, spec: Spec, companions: list[Input], count: int, options: SearchOptions
) -> Job:
    """The job that searches an index on shelves, for `count` queries."""
    precision, degree, width = precision_for(rows.dtype), spec.design.degree, rows.shape[1]
    size = precision.dtype.itemsize
    held, each = search_bytes(count, width, size, degree, options, is_whole=False)
    least = 2 * max(held + LEAST_ROOM, min(count, LEAST_QUERIES) * each)
    ample = max(least, min(AMPLE_BYTES, 2 * count * each + 3 * rows.shape[0] * width * size))
    shelving = Shelving(_layer_bytes(degree), False, least, ample)
    work = Work(1, (), 0, method="within room", host_bytes=held, shelving=shelving)
    return Job(rows, EUCLIDEAN, precision, work, None, tuple(companions))


def search_index(
    table: Table, spec: Spec, queries: np.ndarray, options: SearchOptions
) -> tuple[Found | None, None]:
    space, layers, ids = _shelved(table, spec)
    found = Searcher(walker_for(space, layers, spec.summit), ids, options)(queries)
    return None if table.peers.rank else Found(*map(to_host, found)), None


def _shelved(table: Table, spec: Spec) -> tuple[Space, Layers, Shelf | None]:
    metric, degree, _ = spec.design
    space = Space(table, shelve_rows(table, Distance(metric)), metric, degree)
    layers = Layers.blank(table, degree)
    ids = table.shelves.new((), np.int64) if spec.has_ids else None
    given = [*layers[: 3 * bool(spec.n_old)], *filter(None, [ids])]
    for own in filter(None, table.shelves.batches(READING_COPIES * _layer_bytes(degree))):
        for shelf, values in zip(given, table.companions(own), strict=True):
            shelf.write(own[: len(values)], values.astype(shelf.array.dtype))
    layers.find_places(table)
    return space, layers, ids
