"""The SVM solver's operations, in float64 whatever the rows' type."""

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.cpu.pairwise import Gram as Gram
from distgpu.backend.protocol import Csr
from distgpu.backend.svm import FLAT_ULPS, WorkingSet

WORKING_ROWS = 288
"""Half of them fill whole tiles of a `Gram`."""


@compiled
def _gather_block(lines: np.ndarray, ids: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The members' entries with one another."""
    block = np.empty((len(ids), len(ids)))
    for member, slot in enumerate(slots):
        for other, row in enumerate(ids):
            block[member, other] = lines[slot, row]
    return block


@compiled
def _descend(
    block: np.ndarray,
    errors: np.ndarray,
    room: np.ndarray,
    tolerance: float,
    most_steps: int,
    flat: float,
    tiny: float,
) -> tuple[np.ndarray, int]:
    size, least, greatest = len(errors), room[0], room[1]
    changes = np.zeros(size)
    for steps in range(most_steps):
        riser, lowest, highest = 0, np.inf, -np.inf
        for member in range(size):
            if changes[member] < greatest[member] and errors[member] < lowest:
                riser, lowest = member, errors[member]
            if changes[member] > least[member]:
                highest = max(highest, errors[member])
        if not highest - lowest > tolerance:
            return changes, steps

        faller, best_gain, step, own = 0, -1.0, 0.0, block[riser, riser]
        for member in range(size):
            excess = errors[member] - lowest
            if changes[member] > least[member] and excess > 0:
                other, shared = block[member, member], block[riser, member]
                curvature = max(own + other - 2 * shared, (abs(own) + abs(other)) * flat + tiny)
                gain = excess * excess / curvature
                if gain > best_gain:
                    faller, best_gain, step = member, gain, excess / curvature

        up, down = greatest[riser] - changes[riser], changes[faller] - least[faller]
        step = min(step, up, down)
        changes[riser] = greatest[riser] if step == up else changes[riser] + step
        changes[faller] = least[faller] if step == down else changes[faller] - step
        for member in range(size):
            errors[member] += step * (block[riser, member] - block[faller, member])
    return changes, most_steps


def descend(
    members: WorkingSet,
    lines: np.ndarray,
    errors: np.ndarray,
    barred: np.ndarray,
    tolerance: float,
    most_steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    (ids, slots, room), real = members, np.finfo(lines.dtype)
    arrays = _gather_block(lines, ids, slots), errors[ids].astype(float), room.astype(float)
    flatness = FLAT_ULPS * float(real.eps), float(real.tiny)
    changes, steps = _descend(*arrays, tolerance, most_steps, *flatness)
    changes = changes.astype(lines.dtype).clip(*room)
    barred[:, ids] = np.where(changes == room[::-1], np.inf, 0)
    return changes, np.array([steps])


@compiled
def _add_lines(
    totals: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    weights: np.ndarray,
    lines: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for row in range(len(totals)):
        total = totals[row, start:stop]
        for entry in range(offsets[row], offsets[row + 1]):
            weight = np.float64(weights[entry])
            if weight:
                line = lines[slots[entry], start:stop]
                for column in range(len(total)):
                    total[column] += weight * line[column]


def add_lines(
    sums: np.ndarray | None, shifts: np.ndarray, matrix: Csr, lines: np.ndarray
) -> np.ndarray:
    """Float64 has room for long float32 sums. Long float64 ones get no more digits than it has."""
    length = lines.shape[1]
    totals = np.zeros((len(shifts), length)) if sums is None else sums.sum(axis=0, dtype=float)
    totals += shifts[:, None]
    side_by_side(
        lambda start, stop: _add_lines(totals, *matrix, lines, start, stop),
        blocks(length, 1 + len(matrix.weights) // 4, least=256),
    )
    with np.errstate(all="ignore"):
        rounded = totals.astype(lines.dtype)
        return np.array([rounded, totals - rounded], lines.dtype)
