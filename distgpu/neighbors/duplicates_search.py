"""Find each row's most similar earlier row, in cells that a sample shows to overlap enough."""

import math
from functools import cached_property

import numpy as np

from distgpu.backend.protocol import Array
from distgpu.neighbors.audit import ALLOWED_MISSES, LEAST_ROWS, Audit, in_parts
from distgpu.neighbors.book import Book
from distgpu.neighbors.cells import least_overlaps, shares_covered
from distgpu.neighbors.ladder import Ladder, Progress

STANDARD_ERRORS = 2


class Finder:
    def __init__(self, book: Book, threshold: float) -> None:
        self._book, self._threshold, self.ladder = book, threshold, Ladder(book)

    def step(self, state: Progress) -> Progress:
        if not state.overlap:
            return self._choose_cells(state)
        state = self.ladder.solve_some(state)
        return state._replace(done=state.is_solved)

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sampled rows, their most similar earlier rows, and those cosines.

        They are all the sample's duplicates, and if those are too few to show the recall, the rows
        that come nearest to being one.
        """
        (rows, (costs, ids)), recall = Audit.of(self._book), self._book.goal.recall
        cosines = 1 - costs[:, 0].astype(float)
        count = max(
            LEAST_ROWS, math.ceil(ALLOWED_MISSES / (1 - recall)), (cosines >= self._threshold).sum()
        )
        order = np.argsort(-cosines, kind="stable")[: min(count, np.isfinite(cosines).sum())]
        return rows[order], ids[order, 0], cosines[order]

    def _choose_cells(self, state: Progress) -> Progress:
        """Cells are solved exactly, so the sample shows beforehand what they will find."""
        if not (fresh := self.ladder.with_new_centres(state)):
            return self.ladder.with_overlap(state, None)
        cells, (rows, others, cosines), overlaps = self.ladder.cells(fresh), self._pairs, []
        for part in in_parts(self._book, len(rows)):
            twins = self._twins(rows[part], others[part], cosines[part])
            overlaps.append(
                least_overlaps(cells.of_rows(rows[part]), cells.of_vectors(twins, fresh.centres))
            )
        covered, goal = (
            shares_covered(np.concatenate(overlaps), cells.depth),
            self._book.goal.recall,
        )
        wanted = min(1, goal + STANDARD_ERRORS * ((1 - goal) / len(rows)) ** 0.5)
        if (enough := int(np.searchsorted(covered, wanted))) > cells.depth:
            return self.ladder.coarser(fresh._replace(recall=float(covered[-1])))
        return self.ladder.with_overlap(fresh._replace(recall=float(covered[enough])), enough)

    def _twins(self, rows: np.ndarray, others: np.ndarray, cosines: np.ndarray) -> Array:
        """The other rows, each turned toward its row until it is a duplicate."""
        book, precision = self._book, self._book.table.precision
        x, y = (book.shelves.take(ids, book.rows)[0] for ids in (rows, others))
        angles, allowed = np.arccos(cosines.clip(-1, 1)), math.acos(self._threshold)
        shares = np.sin([np.maximum(angles - allowed, 0), np.full_like(angles, allowed)])
        shares = book.backend.asarray(shares.astype(precision.dtype))[:, :, None]
        x_unit, y_unit = (
            book.backend.prepare(side, book.metric, precision).dense() for side in (x, y)
        )
        return book.backend.xp.where(shares[0] > 0, x_unit * shares[0] + y_unit * shares[1], y)
