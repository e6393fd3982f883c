"""UMAP's bandwidths, and one epoch of its layout."""

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.umap import (
    GOLDEN,
    HALVINGS,
    HIGHEST_POWER,
    INCREMENT,
    LONGEST_MOVE,
    MULTIPLIER,
    OCTAVES,
    SOFTENING,
    TOUCHING,
    Pulls,
)

INTERLEAVED_ROWS = 256
"""So many rows move in step. One row's moves depend on one another, and would stall the CPU."""
_BITS = 0xFFFFFFFF
_ONE, _LONGEST, _HIGHEST = map(np.float32, (1, LONGEST_MOVE, HIGHEST_POWER))
_SOFTENING, _TOUCHING = map(np.float32, (SOFTENING, TOUCHING))


@compiled
def _bisect(out: np.ndarray, gaps: np.ndarray) -> None:
    goal = np.log2(gaps.shape[1])
    for row in range(len(gaps)):
        octave, step = 0.0, OCTAVES
        for _ in range(HALVINGS):
            total, rate = 0.0, np.float32(-(2.0**-octave))
            for column in range(1, gaps.shape[1]):
                total += np.exp(gaps[row, column] * rate)
            step /= 2
            octave += -step if total > goal else step
        out[row] = 2.0**octave


def bandwidths(gaps: np.ndarray) -> np.ndarray:
    out = np.empty(len(gaps), np.float32)
    ranges = blocks(len(gaps), gaps.shape[1] * HALVINGS)
    side_by_side(lambda start, stop: _bisect(out[start:stop], gaps[start:stop]), ranges)
    return out


@compiled
def _meet(
    places: np.ndarray,
    others: np.ndarray,
    met: np.ndarray,
    rates: np.ndarray,
    forces: np.ndarray,
    is_pull: bool,
) -> None:
    """Move each row to or from the one that it has met."""
    a, b, pull, push = forces[0], forces[1], forces[2], forces[3]
    strengths = np.zeros(len(places), np.float32)
    for row in range(len(places)):
        for axis in range(places.shape[1]):
            strengths[row] += (places[row, axis] - others[met[row], axis]) ** 2
    for row in range(len(places)):
        square = strengths[row]
        power = min(a * square**b, _HIGHEST)
        if is_pull:
            strengths[row] = -(b + b) * power / ((square + _TOUCHING) * (_ONE + power))
        else:
            strengths[row] = (b + b) * push / ((square + _SOFTENING) * (_ONE + power))
    share = pull if is_pull else _ONE
    for row in range(len(places)):
        for axis in range(places.shape[1]):
            move = strengths[row] * (places[row, axis] - others[met[row], axis])
            places[row, axis] += min(max(move, -_LONGEST), _LONGEST) * (rates[row] * share)


@compiled
def _move(
    places: np.ndarray, others: np.ndarray, pulls: Pulls, forces: np.ndarray, pushes: int, left: int
) -> None:
    for first in range(0, len(places), INTERLEAVED_ROWS):
        own = places[first : first + INTERLEAVED_ROWS]
        met, states = np.empty(len(own), np.uint32), np.empty(len(own), np.int64)
        phases, rates = np.empty(len(own), np.float32), np.empty(len(own), np.float32)
        for row in range(len(own)):
            bits = (pulls.keys[first + row] + left * GOLDEN) & _BITS
            phases[row], states[row] = (bits >> 16) / 65536, bits ^ bits >> 15
            rates[row] = pulls.paces[first + row] * (forces[4] * np.float32(left))
        for draw in range(pulls.draws):
            for row in range(len(own)):
                link, count = pulls.offsets[first + row], pulls.offsets[first + row + 1]
                count -= link
                while count > 1:
                    half = count >> 1
                    link += half * (pulls.marks[link + half - 1] <= draw + phases[row])
                    count -= half
                met[row] = pulls.columns[link]
            _meet(own, others, met, rates, forces, np.bool_(True))
            for _ in range(pushes):
                for row in range(len(own)):
                    states[row] = (states[row] * MULTIPLIER + INCREMENT) & _BITS
                    met[row] = states[row] * len(others) >> 32
                _meet(own, others, met, rates, forces, np.bool_(False))


def epoch(
    places: np.ndarray, others: np.ndarray, pulls: Pulls, forces: np.ndarray, pushes: int, left: int
) -> np.ndarray:
    out = places.copy()

    def move(start: int, stop: int) -> None:
        own = pulls._replace(
            offsets=pulls.offsets[start:], paces=pulls.paces[start:], keys=pulls.keys[start:]
        )
        _move(out[start:stop], others, own, forces, pushes, left)

    side_by_side(move, blocks(len(out), 4 * out.shape[1] * pulls.draws * (1 + pushes)))
    return out
