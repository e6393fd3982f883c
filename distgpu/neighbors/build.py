"""Build a graph: exact search within cells, then NN-descent, until a sample shows the recall."""

import numpy as np

from distgpu.neighbors.audit import STANDARD_ERRORS, Audit
from distgpu.neighbors.book import Book
from distgpu.neighbors.cell_search import LEAST_COVERED, CellSearch, Progress
from distgpu.neighbors.cells import MOST_OVERLAP, least_overlaps, shares_covered
from distgpu.neighbors.costs import FIRST_SHARE
from distgpu.neighbors.descent import SAMPLED, descend
from distgpu.runtime.peers import cached_together
from distgpu.runtime.progress import Advanced, report

MENDED = 4
"""NN-descent is trusted to leave one in so many of the misses that it starts with."""
STALLED = 0.8
"""A round that leaves a larger share of them has stalled."""
LEAST_OVERLAP, TRIAL_OVERLAP = 2, 3
"""With less than the first, no list would lead across a border. The second is tried where no
overlap covers many of the true pairs."""
CHECKED_ROWS, CHECKED_PAIRS = 1 << 10, 1 << 12


def list_length(k: int) -> int:
    """Entries past the k-th lead to those that belong before it."""
    return max(SAMPLED, k + k // 8)


class Builder:
    """Fills a book's lists. All the workers call it together."""

    def __init__(self, book: Book) -> None:
        self._book, self.search = book, CellSearch(book)

    def run(self) -> Progress:
        return self.search.run(self.step)

    @cached_together
    def _audit(self) -> Audit:
        return Audit.of(self._book)

    def step(self, state: Progress) -> Progress:
        """Choose cells, search some of them, or run a round. If rounds stall, choose anew."""
        if not state.overlap:
            return self._choose_cells(state)
        if not state.is_solved:
            state = self.search.solve_some(state)
            return self._measured(state) if state.is_solved and not state.done else state
        homes = self.search.membership(state, 1).members
        assert homes is not None
        descend(self._book, homes, state.rounds)
        after = self._measured(state._replace(rounds=state.rounds + 1))
        report(Advanced("NN-descent", after.rounds, measure=("recall", after.recall)))
        if after.done:
            # A round samples only some of a list. All of it is to have had its turn.
            return after._replace(done=after.rounds * SAMPLED >= self._book.length)
        has_stalled = 1 - after.recall >= STALLED * (1 - state.recall)
        return after._replace(overlap=0) if has_stalled else after

    def _measured(self, state: Progress) -> Progress:
        """A neighbour counts if it is as near as the true k-th, so ties are no misses."""
        counts = self._audit.found(self._book).costs <= self._audit.truth.costs[:, -1:]
        recall, error = counts.mean(), counts.mean(axis=1).std() / len(counts) ** 0.5
        is_reached = recall - STANDARD_ERRORS * error >= self._book.goal.recall
        return state._replace(recall=float(recall), done=bool(is_reached))

    def _choose_cells(self, state: Progress) -> Progress:
        """Cells are solved exactly, so the sample shows beforehand what they will find."""
        search, fresh = self.search, self.search.with_new_centres(state)
        if not fresh or not len((missing := self._missing())[0]):
            return search.with_overlap(state, None)
        cells = search.cells(fresh)
        covered = shares_covered(least_overlaps(*map(cells.of_rows, missing)))
        wanted = 1 - MENDED * (1 - self._book.goal.recall) / (1 - state.recall)
        overlap = int(np.searchsorted(covered, max(wanted, LEAST_COVERED)))
        if state.attempts:
            is_enough = overlap <= MOST_OVERLAP
            return search.with_overlap(fresh, overlap) if is_enough else search.coarser(fresh)
        # NN-descent always gets one chance.
        overlap = min(overlap, MOST_OVERLAP) if covered[-1] >= LEAST_COVERED else TRIAL_OVERLAP
        most = FIRST_SHARE * self._book.table.n_rows**2
        while overlap > LEAST_OVERLAP and cells.pairs(overlap) > most:
            overlap -= 1
        return search.with_overlap(fresh, max(overlap, LEAST_OVERLAP))

    def _missing(self) -> tuple[np.ndarray, np.ndarray]:
        """Some of the sample's true pairs that are not on its lists."""
        (rows, truth), found = self._audit, self._audit.found(self._book)
        lacks = (found.costs > truth.costs[:, -1:]).any(axis=1)
        some = np.flatnonzero(lacks)[:: lacks.sum() // CHECKED_ROWS + 1]
        is_listed = np.array(list(map(np.isin, truth.ids[some], found.ids[some])), bool)
        places, columns = np.nonzero(~is_listed.reshape(len(some), self._book.goal.k))
        step = len(places) // CHECKED_PAIRS + 1 | 1
        return rows[some[places[::step]]], truth.ids[some[places[::step]], columns[::step]]
