"""Find each row's most similar earlier row, in cells that overlap enough for the recall.

A sample chooses the first cells. It may hold few duplicates, so those that the cells find are then
held against other cells: the share that these would part tells how many were missed. Exact copies
always meet, so they are left out of the count, where many would hide the misses among the rest.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.neighbors.audit import STANDARD_ERRORS, Audit, in_parts, least_sample
from distgpu.neighbors.book import Book
from distgpu.neighbors.cell_search import LEAST_COVERED, CellSearch, Progress
from distgpu.neighbors.cells import least_overlaps, nearest_cells, shares_covered
from distgpu.runtime.peers import cached_together

ROW_BYTES, CHECKED_PAIRS = 64, 4096


class _Pairs(NamedTuple):
    rows: np.ndarray
    others: np.ndarray
    cosines: np.ndarray


class DuplicateFinder:
    """Fills a book's lists of one. All the workers call it together."""

    def __init__(self, book: Book, threshold: float) -> None:
        self._book, self._threshold, self._search = book, threshold, CellSearch(book)

    def run(self) -> Progress:
        return self._search.run(self._step)

    def _step(self, state: Progress) -> Progress:
        if not state.overlap:
            return self._choose_cells(state)
        return self._checked(state) if state.is_solved else self._search.solve_some(state)

    def _choose_cells(self, state: Progress) -> Progress:
        """New cells, with the least overlap that brings enough of some known pairs together."""
        if not (fresh := self._search.with_new_centres(state)):
            return self._search.with_overlap(state, None)
        allowed = 1 - self._book.goal.recall
        if state.rounds:
            pairs = self._found()[0]
            wanted = max(LEAST_COVERED, 1 - allowed / 2 / (1 - state.recall))
        else:
            pairs = self._sampled
            wanted = min(1, 1 - allowed + STANDARD_ERRORS * (allowed / len(pairs.rows)) ** 0.5)
        covered = self._covered(pairs, fresh.centres)
        if (enough := int(np.searchsorted(covered, wanted))) == len(covered):
            return self._search.coarser(fresh)
        fresh = self._search.with_overlap(fresh, enough)
        for own in self._batches():  # From here on, only what these cells find counts as new.
            self._book.entries.write(own, self._book.entries.read(own) & -2)
        return fresh._replace(recall=1.0 if state.rounds else float(covered[enough]))

    def _checked(self, state: Progress) -> Progress:
        """Estimate the recall from the share of the new pairs that other cells would also find."""
        (pairs, new, total), state = self._found(), state._replace(rounds=state.rounds + 1)
        other = self._search.with_new_centres(state) if len(pairs.rows) else None
        if other is None:
            return state._replace(done=True)
        covered = self._covered(pairs, other.centres)[state.overlap]
        shares = _likely_and_least(covered, len(pairs.rows))
        recall, least = (total / (total + new * (1 - share) / share) for share in shares)
        state = state._replace(recall=min(state.recall, float(recall)))
        if least >= self._book.goal.recall:
            return state._replace(done=True)
        recall = min(state.recall, float(least))
        return state._replace(attempts=other.attempts, overlap=0, recall=recall)

    @cached_together
    def _sampled(self) -> _Pairs:
        """The sample's duplicates, and if they are few, the rows that come nearest to being one."""
        rows, (costs, ids) = Audit.of(self._book)
        cosines = 1 - costs[:, 0].astype(float)
        merits = np.where(cosines < 1, cosines, -2)
        count = max(least_sample(self._book.goal.recall), (merits >= self._threshold).sum())
        order = np.argsort(-merits, kind="stable")[: min(count, np.isfinite(cosines).sum())]
        return _Pairs(rows[order], ids[order, 0], cosines[order])

    def _batches(self) -> Iterator[range]:
        return filter(None, self._book.shelves.batches(ROW_BYTES))

    def _found(self) -> tuple[_Pairs, int, int]:
        """A sample of the duplicates that the last cells added, their number, and that of all."""
        book, xp, peers = self._book, self._book.backend.xp, self._book.table.peers

        def duplicates(own: range) -> tuple[Array, Array]:
            costs = book.costs.read(own)[:, 0]
            is_one = (costs > 0) & (costs <= 1 - self._threshold)
            return is_one, is_one & (book.entries.read(own)[:, 0] & 1 == 1)

        own_counts = [[int(flags.sum()) for flags in duplicates(own)] for own in self._batches()]
        counts = np.array(peers.share(np.sum(own_counts, axis=0)))
        total, new = counts.sum(axis=0).tolist()
        step = new // max(CHECKED_PAIRS, least_sample(book.goal.recall)) + 1
        before, parts = counts[: peers.rank, 1].sum(), []
        for own in self._batches():
            rows = xp.flatnonzero(duplicates(own)[1]) + own.start
            parts.append(to_host(rows[int(-before % step) :: step]))
            before += len(rows)
        rows = np.concatenate(peers.share(np.concatenate(parts)))
        others = to_host(book.shelves.take(rows, book.entries)[0])[:, 0] >> 1
        return _Pairs(rows, others, np.ones(len(rows))), new, total

    def _covered(self, pairs: _Pairs, centres: Array) -> np.ndarray:
        """By overlap, the share of these pairs that would meet."""
        overlaps = []
        for part in in_parts(self._book, len(pairs.rows)):
            sides = self._as_duplicates(*(field[part] for field in pairs))
            cells = (to_host(nearest_cells(self._book, side, centres)) for side in sides)
            overlaps.append(least_overlaps(*cells))
        return shares_covered(np.concatenate(overlaps))

    def _as_duplicates(
        self, rows: np.ndarray, others: np.ndarray, cosines: np.ndarray
    ) -> tuple[Array, Array]:
        """The rows, and the others turned toward them until they are duplicates."""
        book, precision = self._book, self._book.table.precision
        x, y = (book.shelves.take(ids, book.rows)[0] for ids in (rows, others))
        angles, allowed = np.arccos(cosines.clip(-1, 1)), math.acos(self._threshold)
        shares = np.sin([np.maximum(angles - allowed, 0), np.full_like(angles, allowed)])
        shares = book.backend.asarray(shares.astype(precision.dtype))[:, :, None]
        x_unit, y_unit = (
            book.backend.prepare(side, book.metric, precision).dense() for side in (x, y)
        )
        return x, book.backend.xp.where(shares[0] > 0, x_unit * shares[0] + y_unit * shares[1], y)


def _likely_and_least(share: float, count: int) -> tuple[float, float]:
    """Wilson's centre and lower bound for a share of so many, which hold for a few too."""
    z, weight = STANDARD_ERRORS, count + STANDARD_ERRORS**2
    centre = (count * share + z**2 / 2) / weight
    spread = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / weight
    return centre, max(centre - spread, 1 / weight**2)
