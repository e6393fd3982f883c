"""A hash of rows that is the same however they are cut into blocks."""

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.protocol import DIGEST_FACTORS

_SPREAD, _FIRST_MIX, _SECOND_MIX = map(np.uint64, DIGEST_FACTORS)


@compiled
def _digest(bits: np.ndarray, first: np.uint64) -> np.uint64:
    total = np.uint64(0)
    for slot in range(len(bits)):
        x = np.uint64(bits[slot]) + (first + np.uint64(slot + 1)) * _SPREAD
        x = (x ^ (x >> np.uint64(30))) * _FIRST_MIX
        x = (x ^ (x >> np.uint64(27))) * _SECOND_MIX
        total += x ^ (x >> np.uint64(31))
    return total


def digest(values: np.ndarray, first: int) -> int:
    bits = values.reshape(-1).view(f"u{values.itemsize}")

    def part(start: int, stop: int) -> int:
        return int(_digest(bits[start:stop], np.uint64(first + start)))

    return sum(side_by_side(part, blocks(len(bits), 1))) % 2**64


def digest_runs(values: np.ndarray, first: int, step: int) -> np.ndarray:
    flat, starts = values.reshape(-1), range(-(first % step), values.size, step)
    digests = [digest(flat[max(s, 0) : s + step], first + max(s, 0)) for s in starts]
    return np.array(digests, np.uint64)
