"""Train one pair of classes, by sequential minimal optimisation on working sets.

A row's decision is `sum(coefficients * K[row]) + intercept`, and its error is that less its sign.
Each coefficient lies between 0 and the row's signed cost, and they add up to 0. They are optimal
once no row whose coefficient can fall has a higher error than one whose coefficient can rise.
The highest such difference is the gap.
"""

from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array, Backend, Csr
from distgpu.backend.svm import WorkingSet
from distgpu.svm.cache import Cache

LOCAL_SHARE, STEPS_A_MEMBER = 0.1, 100
"""A round ends once its members' gap is this share of the whole, or after so many steps each."""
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
    steps: int = 0
    gap: float = np.inf
    done: bool = False


class Stop(NamedTuple):
    tolerance: float
    most_steps: int


class Solver:
    """For the rows whose lines are in a cache, with working sets of up to `size`."""

    def __init__(
        self, backend: Backend, cache: Cache, signs: np.ndarray, costs: np.ndarray, size: int
    ) -> None:
        self._backend, self._operations, self._cache = backend, backend.svm, cache
        self._signs, self._size, self._real = signs, size, cache.lines.dtype
        self._bounds = np.array([np.where(signs < 0, -costs, 0), np.where(signs > 0, costs, 0)])
        self._directions = backend.asarray(np.array([[1], [-1]], self._real))

    def start(self, pair: int) -> Descent:
        errors = np.zeros((2, 1, len(self._signs)), self._real)
        errors[0] = -self._signs
        nobody = np.empty(0, np.int64)
        return self.resume(Descent(pair, np.zeros(len(self._signs)), 0.0, errors, nobody))

    def resume(self, state: Descent) -> Descent:
        """With each array in its place, and the rows barred from passing their bounds."""
        coefficients, members = to_host(state.coefficients), to_host(state.members)
        barred = np.where(self._room(coefficients, slice(None))[::-1] == 0, np.inf, 0)
        self._barred = self._backend.asarray(barred.astype(self._real))
        errors = self._backend.asarray(state.errors)
        return state._replace(coefficients=coefficients, errors=errors, members=members)

    def step(self, stop: Stop, state: Descent) -> Descent:
        """Let the worst rows join the working set, solve for its members, and update all errors."""
        violators, gap, middle = self._violators(state.errors)
        if gap < stop.tolerance or state.steps >= stop.most_steps:
            return self._finished(state._replace(gap=gap), middle)

        members, lines = self._working_set(violators, state), self._cache.lines
        room, slots = self._room(state.coefficients, members), self._cache.slots_of(members)
        # The intercept keeps the errors that matter about 0, where they have the most digits.
        shift = np.array([-middle], self._real)
        *placed, shifts, offsets = map(
            self._backend.asarray, (members, slots, room, shift, np.array([0, len(members)]))
        )
        changes, steps = self._operations.descend(
            working := WorkingSet(*placed),
            *(lines, state.errors[0, 0], self._barred),
            max(gap * LOCAL_SHARE, stop.tolerance / 2),
            min(STEPS_A_MEMBER * len(members), stop.most_steps - state.steps),
        )
        changed = Csr(offsets, working.slots, changes)
        return state._replace(
            errors=self._operations.add_lines(state.errors, shifts, changed, lines),
            coefficients=self._changed(state.coefficients, members, to_host(changes), room),
            intercept=state.intercept + float(shift[0]),
            members=members,
            steps=state.steps + int(to_host(steps)[0]),
            gap=gap,
        )

    def _violators(self, errors: Array) -> tuple[np.ndarray, float, float]:
        """The rows that should rise and that should fall by turns, the gap, and its middle."""
        costs = self._directions * errors[0] + self._barred
        costs, ids = map(to_host, self._backend.least(costs, self._size // 2))
        lowest, highest = float(costs[0, 0]), -float(costs[1, 0])
        ends = [end for end in (lowest, highest) if np.isfinite(end)] or [0.0]
        return ids.T[np.less(costs.T, [highest, -lowest])], highest - lowest, sum(ends) / len(ends)

    def _working_set(self, violators: np.ndarray, state: Descent) -> np.ndarray:
        """Half of the last one stays, free members first, or the rounds would undo one another."""
        last = state.members
        is_free = self._room(state.coefficients, last).all(axis=0)
        staying = last[np.argsort(~is_free, kind="stable")]
        joining = _distinct(violators)[: max(2, self._size - min(len(last), self._size // 2))]
        return _distinct(np.concatenate([joining, staying]))[: self._size]

    def _changed(
        self, coefficients: np.ndarray, members: np.ndarray, changes: np.ndarray, room: np.ndarray
    ) -> np.ndarray:
        """One that used up its room is exactly at its bound."""
        if not (changes.any() and np.isfinite(changes).all()):
            raise ValueError(OVERFLOW)
        coefficients, is_spent = coefficients.copy(), (changes == room) & (changes != 0)
        within = coefficients[members] + changes
        coefficients[members] = np.select(is_spent, self._bounds[:, members], within)
        return coefficients

    def _finished(self, state: Descent, middle: float) -> Descent:
        """Free rows lie on the margin. With none, the intercept is midway between its limits."""
        if not np.isfinite(errors := to_host(state.errors[0, 0])).all():
            raise ValueError(OVERFLOW)
        support = np.flatnonzero(state.coefficients != 0)
        free = errors[support[self._room(state.coefficients, support).all(axis=0)]]
        excess = float(free.mean(dtype=float)) if len(free) else middle
        return state._replace(intercept=state.intercept - excess, done=True)

    def _room(self, coefficients: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (self._bounds[:, rows] - coefficients[rows]).astype(self._real, "C")


def _distinct(ids: np.ndarray) -> np.ndarray:
    return ids[np.sort(np.unique(ids, return_index=True)[1])]
