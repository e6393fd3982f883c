"""The steps that graphs and duplicates share: choose cells or the exact way, and search them.

Cells that cover too little are followed by coarser ones, and in the end by one cell of all rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.neighbors.audit import LEAST_ROWS, audited_rows, least_sample
from distgpu.neighbors.book import Book
from distgpu.neighbors.cells import MOST_OVERLAP, Cells, Membership, find_centres, usual_cells
from distgpu.neighbors.costs import rates_of
from distgpu.neighbors.dense import solve_some
from distgpu.runtime.progress import Advanced, report

COARSER = 4
"""Cells that cover too little are followed by so many times fewer."""
EXACT_SHARE = 0.5
"""Cells with a larger share of all the pairs save too little."""
LEAST_COVERED = 0.5
"""Later cells are to bring together at least this share of the true pairs that are missing."""
AUDITED_SHARE = 0.25
"""A goal that takes a larger sample to show is better met the exact way."""
MOST_PLANS = 100
"""A search that would take so many times as long as was planned is refused."""


class RecallError(ValueError):
    """The goal is out of reach, but for an exact search that nobody expected."""


class Progress(NamedTuple):
    attempts: int = 0
    """How many sets of centres have been drawn."""
    coarsened: int = 0
    centres: Array = None
    overlap: int = 0
    """How many cells a row is in. 0 while those are to be chosen. With no centres, it is exact."""
    position: int = 0
    """How many of the cells' members have been searched."""
    is_solved: bool = False
    rounds: int = 0
    """Of NN-descent or, for duplicates, of cells."""
    recall: float = 0.0
    done: bool = False


EXACT = Progress(overlap=1)


class CellSearch:
    """Each call gives the next `Progress`. It caches only what it can make again from one."""

    def __init__(self, book: Book) -> None:
        self._book = book
        self._cells: tuple[int, Cells] | None = None
        self._membership: tuple[Any, Membership] | None = None

    @property
    def planned_seconds(self) -> float:
        table = self._book.table
        shape = table.n_rows, table.width, self._book.length, usual_cells(table.n_rows, table.width)
        audit = self.seconds(table.n_rows * audited_rows(table.n_rows, self._book.goal.recall))
        return audit + rates_of(table.backend).descent(*shape)

    def seconds(self, pairs: float) -> float:
        pairs /= 2 if self._book.goal.only_earlier else 1
        return pairs * rates_of(self._book.backend).pair(self._book.table.width)

    def first_state(self) -> Progress:
        goal, n_rows = self._book.goal, self._book.table.n_rows
        is_exact = (
            goal.method == "exact"
            or least_sample(goal.recall) > max(LEAST_ROWS, AUDITED_SHARE * n_rows)
            or (goal.method == "auto" and self.seconds(n_rows**2) <= self.planned_seconds)
        )
        return EXACT if is_exact else Progress()

    def run(self, step: Callable[[Progress], Progress]) -> Progress:
        """Take steps until one is done. The lists are part of each snapshot."""
        lists = self._book.costs, self._book.entries
        return self._book.table.iterate(Progress, self.first_state, step, shelves=lists)

    def with_new_centres(self, state: Progress) -> Progress | None:
        """The next attempt, or None if it would have too few cells."""
        table = self._book.table
        count = usual_cells(table.n_rows, table.width) // COARSER**state.coarsened
        if count < MOST_OVERLAP:
            return None
        report(Advanced("cells"))
        centres = find_centres(self._book, count, state.attempts)
        return state._replace(attempts=state.attempts + 1, centres=centres)

    def coarser(self, state: Progress) -> Progress:
        return state._replace(coarsened=state.coarsened + 1)

    def cells(self, state: Progress) -> Cells:
        if not self._cells or self._cells[0] != state.attempts:
            self._cells = self._membership = None
            self._cells = state.attempts, Cells(self._book, state.centres)
        return self._cells[1]

    def with_overlap(self, state: Progress, overlap: int | None) -> Progress:
        """Ready to search these cells. With None, or if they would save too little, all pairs."""
        everything = float(self._book.table.n_rows) ** 2
        pairs = everything if overlap is None else self.cells(state).pairs(overlap)
        if overlap is None or pairs > everything * EXACT_SHARE:
            state, overlap, pairs = state._replace(centres=None), 1, everything
        if (plans := self.seconds(pairs) / self.planned_seconds) > MOST_PLANS:
            raise RecallError(
                f"The recall reached is {state.recall:.3f}, and {self._book.goal.recall:g} would "
                f"take about {plans:,.0f} times as long as was planned: these rows have too little "
                "structure for a shortcut. Ask for a lower recall, or pass recall=1 to pay for an "
                "exact search, or reduce the rows' dimension first."
            )
        return state._replace(overlap=overlap, position=0, is_solved=False)

    def membership(self, state: Progress, overlap: int) -> Membership:
        if state.centres is None:
            self._cells = self._membership = None
            return Membership(None, np.array([0, self._book.table.n_rows]))
        if not self._membership or self._membership[0] != (state.attempts, overlap):
            self._membership = None
            cells, least = self.cells(state), self._book.length + 1
            self._membership = (state.attempts, overlap), cells.membership(overlap, least)
        return self._membership[1]

    def solve_some(self, state: Progress) -> Progress:
        membership = self.membership(state, state.overlap)
        position = solve_some(self._book, membership, state.position)
        end = membership.edges[-1].item()
        is_exact, is_solved = state.centres is None, position == end
        report(Advanced("exact search" if is_exact else "cells", position, end))
        state = state._replace(position=position, is_solved=is_solved)
        return state._replace(recall=1.0, done=True) if is_solved and is_exact else state
