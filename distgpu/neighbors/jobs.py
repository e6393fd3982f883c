"""The jobs that build graphs and find duplicates. Making one reads none of its rows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from distgpu.backend.lists import MEMBERS, PROPOSAL_BYTES
from distgpu.backend.metrics import EUCLIDEAN, View
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array
from distgpu.distances import views
from distgpu.distances.neighbours import as_results
from distgpu.kmeans.work import fit_work
from distgpu.neighbors.audit import audited_rows
from distgpu.neighbors.book import Book, Goal, searching_bytes
from distgpu.neighbors.build import Builder, list_length
from distgpu.neighbors.cell_search import Progress
from distgpu.neighbors.cells import MOST_OVERLAP, sample_rows, usual_cells
from distgpu.neighbors.costs import USUAL_OVERLAP
from distgpu.neighbors.descent import joining_bytes
from distgpu.neighbors.duplicates_search import DuplicateFinder
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job, Shelving, Work
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.shelves import RowResults
from distgpu.runtime.table import Table

LEAST_BATCH, AMPLE_BYTES = 256, 8 << 30
AUDIT_BYTES = 64
"""For each sampled row's each neighbour, on the host."""
SENT_IN_CELLS, SENT_IN_JOINS = 4, 24
"""About how often a row goes to another worker, if there are several."""


class Report(NamedTuple):
    recall: float
    is_exact: bool
    rounds: int

    @classmethod
    def of(cls, state: Progress) -> "Report":
        return cls(state.recall, state.centres is None, state.rounds)


def graph_job(rows: Input, goal: Goal) -> Job:
    real = precision_for(rows.dtype).dtype
    results = np.dtype((real, (goal.k,))), np.dtype((np.int64, (goal.k,)))
    return _job(rows, goal, _length(goal), results)


def duplicates_job(rows: Input, goal: Goal) -> Job:
    results = precision_for(rows.dtype).dtype, np.dtype(np.int64), np.dtype(bool)
    return _job(rows, goal, 1, results)


def _length(goal: Goal) -> int:
    return goal.k if goal.method == "exact" else list_length(goal.k)


def _job(rows: Input, goal: Goal, length: int, results: tuple[np.dtype, ...]) -> Job:
    """The memory of an exact search, and what cells and NN-descent add to it."""
    (count, width), precision = rows.shape, precision_for(rows.dtype)
    size, is_viewed = precision.dtype.itemsize, goal.distance.view is not View.AS_IS
    kept, searching = length * (size + 8), searching_bytes(width, size, length + 1)
    least, ample, met, audit = 3 * min(count, LEAST_BATCH) * searching, AMPLE_BYTES, count, 0
    sent = SENT_IN_CELLS
    if goal.method != "exact" and (cells := usual_cells(count, width)):
        sample = sample_rows(count, cells), width
        fitting = fit_work(sample, precision, cells, "random", 1).model_bytes
        least = max(least, fitting + 2 * sample[0] * width * size)
        kept, met = kept + 12 * MOST_OVERLAP, min(count, USUAL_OVERLAP**2 * count // cells)
        audit = AUDIT_BYTES * goal.k * audited_rows(count, goal.recall)
        if not goal.only_earlier:
            kept, least = kept + 8 * MEMBERS, max(least, 4 * MEMBERS**2 * PROPOSAL_BYTES)
            sent += SENT_IN_JOINS
            ample = max(ample, 3 * count * joining_bytes(width, size, length))
    ample = min(ample, least + 3 * USUAL_OVERLAP * count * searching)
    sent *= width * rows.dtype.itemsize + length * (size + 8)
    shelving = Shelving(kept, is_viewed, least, ample, sent)
    work = Work(met, results, 0, method="within room", host_bytes=audit, shelving=shelving)
    return Job(rows, EUCLIDEAN, precision, work._replace(row_copies=views.COPIES * is_viewed))


def build_graph(table: Table, goal: Goal) -> tuple[Report, RowResults]:
    report(Advanced("reading"))
    book = Book(table, goal, _length(goal))
    return Report.of(Builder(book).run()), partial(_neighbours, book)


def find_earlier(table: Table, goal: Goal, threshold: float) -> tuple[Report, RowResults]:
    report(Advanced("reading"))
    book = Book(table, goal, 1)
    state = DuplicateFinder(book, threshold).run()
    return Report.of(state), partial(_duplicates, book, threshold)


def _neighbours(book: Book, own: range) -> tuple[Array, Array]:
    distances, ids = as_results(book.goal.distance.measure, book.neighbours(own))
    return distances.copy(), ids


def _duplicates(book: Book, threshold: float, own: range) -> tuple[Array, Array, Array]:
    costs, ids = (array[:, 0] for array in book.neighbours(own))
    # The least normal value of the type that is not below the threshold. CuPy takes others for 0.
    least = costs.dtype.type(max(threshold, np.finfo(costs.dtype).tiny))
    least = least if float(least) >= threshold else np.nextafter(least, 2, dtype=costs.dtype)
    xp, similarity = book.backend.xp, 1 - costs
    is_found = similarity >= least
    return xp.where(is_found, similarity, np.nan), xp.where(is_found, ids, -1), ~is_found
