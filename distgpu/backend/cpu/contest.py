"""Keep, from a stream of scores, the others that may be among each row's k best.

A score is an upper bound. The k-th highest lower bound so far is a threshold that all of the k best
reach. It is raised each time that a row's candidates have doubled.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from distgpu.backend.cpu.costs import Pairing, pair_cost
from distgpu.backend.cpu.device import borrowing
from distgpu.backend.selection import Neighbours

RUN = 64
"""Scores are compared with a threshold so many at a time."""
CROWD = 512
"""So many more candidates than twice the neighbours make a row crowded."""
_STRIDE = 2_654_435_761
"""A prime, so steps of it visit every place of a list, in no order that data would have."""


class Slack(NamedTuple):
    """What lies between a score and its lower bound, as in `Screen.least`."""

    spreads: np.ndarray
    reach: np.ndarray
    doubt: np.ndarray
    squares: np.ndarray
    error: float
    """Of the reference's squared distances, which may put a slightly farther row first."""


class Contest(NamedTuple):
    limits: np.ndarray
    """How many of the first others each row meets."""
    thresholds: np.ndarray
    counts: np.ndarray
    due: np.ndarray
    """The count at which the threshold is next raised."""
    ids: np.ndarray
    scores: np.ndarray
    bounds: np.ndarray
    """Scratch for one row."""

    @classmethod
    def of(cls, limits: np.ndarray, k: int) -> "Contest":
        count, length = len(limits), capacity(limits.max(), k)
        lists = np.empty((count, length), np.int64), np.empty((count, length), np.float32)
        thresholds, counts = np.full(count, -np.inf, np.float32), np.zeros(count, np.int64)
        return cls(limits, thresholds, counts, counts + 2 * k, *lists, np.empty(length))


def capacity(length: int, k: int) -> int:
    return min(length, 2 * (2 * k + CROWD) + RUN)


@borrowing
def _note(contest: Contest, row: int, scores: np.ndarray, first: int, start: int) -> int:
    """Note the scores that reach a row's threshold, until that is due. Returns where it stopped."""
    threshold, count = contest.thresholds[row], contest.counts[row]
    while start < len(scores) and count < contest.due[row]:
        marks = np.uint64(0)
        for step in range(min(RUN, len(scores) - start)):
            marks |= np.uint64(scores[np.uintp(start + step)] >= threshold) << np.uint64(step)
        while marks:
            column = np.uintp(start) + trailing_zeros(marks)  # type: ignore[call-arg]
            place = np.uintp(count)
            contest.ids[row, place] = first + np.int64(column)
            contest.scores[row, place] = scores[column]
            marks, count = marks & (marks - np.uint64(1)), count + 1
        start += RUN
    contest.counts[row] = count
    return start


@borrowing
def _kth_highest(values: np.ndarray, k: int) -> float:
    """Quickselect that only counts, which vectorises, and moves nothing."""
    low, high, place, step = -np.inf, np.nan, 0, _STRIDE % len(values)
    for _ in range(len(values)):
        place += step - len(values) * (place + step >= len(values))
        pivot = values[np.uintp(place)]
        if low < pivot and not pivot >= high:
            count = 0
            for other in range(len(values)):
                count += values[other] >= pivot
            if count == k:
                return pivot
            low, high = (pivot, high) if count > k else (low, pivot)
    return low


@borrowing
def _raise_threshold(contest: Contest, row: int, k: int, slack: Slack) -> int:
    """Drop the candidates that it then beats. Returns how many are left."""
    ids, scores, bounds = (
        contest.ids[row],
        contest.scores[row],
        contest.bounds[: contest.counts[row]],
    )
    for place in range(len(bounds)):
        other = np.uintp(ids[place])
        bounds[place] = scores[place] - slack.spreads[row] * slack.reach[other] - slack.doubt[other]
    bound = _kth_highest(bounds, k)
    if slack.error:
        bound -= slack.error * (slack.squares[row] * (1 + 2.0**-20) - 2 * bound)
    # Rounding keeps order, so a float32 score that reaches the bound reaches this too.
    threshold, count = max(contest.thresholds[row], np.float32(bound)), 0
    for place in range(len(bounds)):
        ids[np.uintp(count)], scores[np.uintp(count)] = ids[place], scores[place]
        count += scores[place] >= threshold
    contest.thresholds[row], contest.counts[row], contest.due[row] = threshold, count, 2 * count
    return count


@borrowing
def _keep_best(contest: Contest, row: int, pairing: Pairing, found: Neighbours) -> None:
    """Measure a row's candidates, and keep the k best. They stay in the order of their ids."""
    ids, scores, k = contest.ids[row], contest.scores[row], found.ids.shape[1]
    gains = contest.bounds[: contest.counts[row]]
    for place in range(len(gains)):
        gains[place] = -pair_cost(pairing, row, ids[place])
    least, ties, count = _kth_highest(gains, k), k, 0
    for place in range(len(gains)):
        ties -= gains[place] > least
    for place in range(len(gains)):
        if gains[place] > least or (gains[place] == least and ties > 0):
            found.costs[row, count], found.ids[row, count] = -gains[place], ids[place]
            ids[count], scores[count] = ids[place], scores[place]
            count, ties = count + 1, ties - (gains[place] == least)
    contest.counts[row], contest.due[row] = k, 2 * k + CROWD


@borrowing
def enter(
    contest: Contest,
    scores: np.ndarray,
    first: int,
    slack: Slack,
    pairing: Pairing,
    found: Neighbours,
    gives_up: bool,
) -> None:
    """Enter the scores of the others from `first` on, and fill `found` for the rows that end there.

    `found` is left unsorted. A crowded row that gives up has its limit set to 0.
    """
    k = found.ids.shape[1]
    for row in range(len(scores)):
        start, left = np.int64(0), contest.limits[row] - first
        stop = min(scores.shape[1], left)
        while start < stop:
            start = _note(contest, row, scores[row, :stop], first, start)
            has_ended = min(start, stop) == left
            if has_ended or contest.counts[row] >= contest.due[row]:
                is_crowded = _raise_threshold(contest, row, k, slack) > 2 * k + CROWD
                if has_ended or is_crowded:
                    _keep_best(contest, row, pairing, found)
                if is_crowded and gives_up and not has_ended:
                    contest.limits[row] = stop = 0
