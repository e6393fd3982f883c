"""Train one pair of classes, by sequential minimal optimisation on working sets.

A row's decision is `sum(coefficients * K[row]) + intercept`, and its error is that less its sign.
Each coefficient lies between 0 and the row's signed cost, and they add up to 0. They are optimal
once no row whose coefficient can fall has a higher error than one whose coefficient can rise.
The highest such difference is the gap.
"""

import math
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, Backend, Csr
from distgpu.backend.svm import WorkingSet
from distgpu.svm.cache import Cache

LOCAL_SHARE, STEPS_A_MEMBER = 0.1, 100
"""A round ends once its members' gap is this share of the whole, or after so many steps each."""
FIRST_MEMBERS = 256
"""Many pairs have few support vectors, and a member's line costs a pass over all the rows."""
FEW_ROWS = 512
"""A pair of so few is one working set, since a round would cost more than their lines."""
MEMBERS_A_CHANGE = 4
"""A working set grows to so many members for each that a round has changed."""
RESIDUE_ULPS = 2
"""The coefficients' sum may drift from 0 by so many roundings of their summed sizes."""
OVERFLOW = (
    "The kernel's values or the coefficients are not finite. Scale X, lower gamma, degree or C, or "
    "pass float64 rows."
)


class Descent(NamedTuple):
    pair: int
    coefficients: np.ndarray
    """In float64, on the host, which changes only a working set's."""
    intercept: float
    errors: Array
    """As long sums, so that rounding does not pile up over the rounds."""
    members: np.ndarray
    """The last working set, the newest first."""
    most_changed: int = 0
    """Of the coefficients, in any one round."""
    steps: int = 0
    gap: float = np.inf
    done: bool = False


class Stop(NamedTuple):
    tolerance: float
    most_steps: int


class Solver:
    """For the rows whose lines are in a cache, with working sets of up to `most_members`."""

    def __init__(
        self,
        backend: Backend,
        cache: Cache,
        signs: np.ndarray,
        costs: np.ndarray,
        most_members: int,
    ) -> None:
        self._backend, self._cache, self._most_members = backend, cache, most_members
        self._signs, self._signed_costs, self._real = signs, signs * costs, cache.lines.dtype
        self._directions = backend.asarray(np.array([[1], [-1]], self._real))
        self._positions = np.empty(len(signs), np.int64)

    def start(self, pair: int) -> Descent:
        errors = self._backend.xp.zeros((2, 1, len(self._signs)), self._real)
        errors[0, 0] = self._backend.asarray(-self._signs)
        nobody = np.empty(0, np.int64)
        return self.resume(Descent(pair, np.zeros(len(self._signs)), 0.0, errors, nobody))

    def resume(self, state: Descent) -> Descent:
        """With each array in its place, and the rows barred from passing their bounds."""
        coefficients, members = to_host(state.coefficients), to_host(state.members)
        is_barred = self._backend.asarray(self._room(coefficients, slice(None))[::-1] == 0)
        self._barred = self._backend.xp.where(is_barred, self._real.type(np.inf), 0)
        errors = self._backend.asarray(state.errors)
        return state._replace(coefficients=coefficients, errors=errors, members=members)

    def step(self, stop: Stop, state: Descent) -> Descent:
        """Let the worst rows join the working set, solve for its members, and update all errors."""
        size = min(max(FIRST_MEMBERS, MEMBERS_A_CHANGE * state.most_changed), self._most_members)
        violators, gap, middle = self._violators(state.errors, size // 2)
        if gap < stop.tolerance or state.steps >= stop.most_steps:
            return self._finished(state._replace(gap=gap))

        backend, lines = self._backend, self._cache.lines
        if len(self._signs) <= FEW_ROWS:
            members, share = np.arange(len(self._signs)), 0.0
        else:
            members, share = self._working_set(violators, state, size), LOCAL_SHARE
        slots, room = self._cache.slots_of(members), self._room(state.coefficients, members)
        working = WorkingSet(*map(backend.asarray, (members, slots, room)))
        changes, steps = backend.svm.descend(
            *(working, lines, state.errors[0, 0], self._barred),
            max(gap * share, stop.tolerance / 2),
            min(STEPS_A_MEMBER * len(members), stop.most_steps - state.steps),
        )
        # The intercept keeps the errors that matter about 0, where they have the most digits.
        shift = np.array([-middle], self._real)
        weighted = Csr(backend.asarray(np.array([0, len(members)])), working.slots, changes)
        errors = backend.svm.add_lines(state.errors, backend.asarray(shift), weighted, lines)

        changes = to_host(changes)
        return state._replace(
            coefficients=self._changed(state.coefficients, members, changes, room),
            intercept=state.intercept + float(shift[0]),
            errors=errors,
            members=members,
            most_changed=max(state.most_changed, int(np.count_nonzero(changes))),
            steps=state.steps + int(to_host(steps)[0]),
            gap=gap,
        )

    def _violators(self, errors: Array, count: int) -> tuple[np.ndarray, float, float]:
        """The worst rows, one that should rise and one that should fall in turn. With the gap, and
        the error at its middle."""
        costs = self._directions * errors[0] + self._barred
        costs, ids = map(to_host, self._backend.least(costs, count))
        lowest, highest = float(costs[0, 0]), -float(costs[1, 0])
        violators = ids.T[np.less(costs.T, [highest, -lowest])]
        return violators, highest - lowest, _middle(lowest, highest)

    def _working_set(self, violators: np.ndarray, state: Descent, size: int) -> np.ndarray:
        """Half of the last one stays, free members first, or the rounds would undo one another."""
        last = state.members
        is_free = self._is_free(state.coefficients, last)
        joining = self._distinct(violators)[: max(2, size - min(len(last), size // 2))]
        return self._distinct(np.concatenate([joining, last[is_free], last[~is_free]]))[:size]

    def _distinct(self, rows: np.ndarray) -> np.ndarray:
        """Each one where it first occurs. `np.unique` would sort, in every round."""
        positions = np.arange(len(rows))
        self._positions[rows] = len(rows)
        np.minimum.at(self._positions, rows, positions)
        return rows[self._positions[rows] == positions]

    def _changed(
        self, coefficients: np.ndarray, members: np.ndarray, changes: np.ndarray, room: np.ndarray
    ) -> np.ndarray:
        """One that used up its room is exactly at its bound."""
        if not (changes.any() and np.isfinite(changes).all()):
            raise ValueError(OVERFLOW)
        coefficients, own = coefficients.copy(), coefficients[members] + changes
        for bound, is_spent in zip(self._bounds(members), changes == room, strict=True):
            np.copyto(own, bound, where=is_spent & (changes != 0))
        coefficients[members] = own
        return coefficients

    def _finished(self, state: Descent) -> Descent:
        """Free rows lie on the margin. With none, the intercept is midway between its limits."""
        if not np.isfinite(errors := to_host(state.errors[0, 0])).all():
            raise ValueError(OVERFLOW)
        coefficients, support = state.coefficients, np.flatnonzero(state.coefficients != 0)
        # Rounding can leave the last row short of its bound, where it would pass for a free one.
        residue = RESIDUE_ULPS * float(np.finfo(self._real).eps) * abs(coefficients[support]).sum()
        if self._can_move(coefficients, support, residue).all(axis=0).any():
            free = support[self._is_free(coefficients, support)]
            excess = float(errors[free].mean(dtype=float))
        else:
            can_fall, can_rise = self._can_move(coefficients, slice(None), residue)
            lowest = errors.min(where=can_rise, initial=np.inf)
            excess = _middle(float(lowest), float(errors.max(where=can_fall, initial=-np.inf)))
        return state._replace(intercept=state.intercept - excess, done=True)

    def _can_move(
        self, coefficients: np.ndarray, rows: np.ndarray | slice, residue: float
    ) -> np.ndarray:
        """Whether each can fall, and whether it can rise, by more than a residue of rounding."""
        room = abs(self._room(coefficients, rows))
        return room > np.minimum(residue, abs(self._signed_costs[rows]) / 4)

    def _bounds(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        costs = self._signed_costs[rows]
        return np.minimum(costs, 0), np.maximum(costs, 0)

    def _room(self, coefficients: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        """The least and the greatest change that each one's bounds allow."""
        own = coefficients[rows]
        with np.errstate(over="ignore"):
            return np.array([bound - own for bound in self._bounds(rows)], self._real)

    def _is_free(self, coefficients: np.ndarray, rows: np.ndarray) -> np.ndarray:
        least, greatest = self._room(coefficients, rows)
        return (least < 0) & (greatest > 0)


def _middle(lowest: float, highest: float) -> float:
    """Of those that are finite."""
    ends = [end for end in (lowest, highest) if math.isfinite(end)] or [0.0]
    return sum(ends) / len(ends)
