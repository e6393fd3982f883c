"""The first centres: given, drawn at random, or by greedy k-means++ on a sample."""

import math
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.protocol import Array, Backend, Rows, pulse
from distgpu.kmeans.sums import weights_of
from distgpu.runtime.block import Block
from distgpu.runtime.table import Table

BATCHES = 8
MAX_BATCH = 4096
FEW_CENTRES = 3
"""So few are measured directly, in one launch where a search takes seven."""
MIN_CANDIDATES, MAX_TRIALS = 64, 6
SAMPLE_ROWS_A_CENTRE, MIN_SAMPLE, LARGE_SAMPLE = 16, 1 << 14, 1 << 22
SAMPLE_ROW_BYTES, PAIR_BYTES = 420, 9
"""NumPy may shuffle 50 row numbers to draw one. A batch's distances are compared in pairs."""


def seed_centres(
    table: Table,
    init: str | np.ndarray,
    count: int,
    weight_exponent: int,
    random: np.random.Generator,
) -> Array:
    backend = table.backend
    if isinstance(init, np.ndarray):
        return backend.prepare(backend.asarray(init), table.metric, table.precision).dense()
    size = seeding_size(table.n_rows, init, count)[0]
    ids, weights = _sample(table, size, weight_exponent, random)
    if init == "random":
        return table.with_rows(ids, lambda rows: rows)
    seed = int(random.integers(1 << 63))
    return table.with_rows(ids, lambda rows: _plus_plus(table, rows, weights, count, seed))


def seeding_size(n_rows: int, init: str, count: int) -> tuple[int, int]:
    """The rows in the sample, and the bytes that drawing them and choosing among them take."""
    size = max(MIN_SAMPLE, min(SAMPLE_ROWS_A_CENTRE * count, LARGE_SAMPLE), 2 * count)
    size = count if init == "random" else min(size, n_rows)
    return size, SAMPLE_ROW_BYTES * size + PAIR_BYTES * min(count // BATCHES + 1, MAX_BATCH) ** 2


class Race(NamedTuple):
    """Each row arrives after an exponential wait at the rate of its weight."""

    times: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    def first(self, count: int) -> "Race":
        last = min(count, len(self.times)) - 1
        early = np.flatnonzero(self.times <= np.partition(self.times, last)[last])
        order = early[np.argsort(self.times[early], kind="stable")[:count]]
        return Race(*(field[order] for field in self))


def _sample(
    table: Table, size: int, weight_exponent: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Ascending row numbers, drawn by weight without repeats, and the weight each stands for."""
    if not table.weighted:
        ids = random.choice(table.n_rows, size, replace=False, shuffle=False)
        return np.sort(ids), np.ones(size)

    def merge(*parts: Race) -> Race:
        return Race(*map(np.concatenate, zip(*parts, strict=True))).first(size + 1)

    race = table.fold(_race, merge, size + 1, weight_exponent, int(random.integers(1 << 63)))
    order = np.argsort(race.ids[:size])
    ids, weights = race.ids[order], race.weights[order]
    if len(race.times) > size and race.times[size] < np.inf:
        weights /= -np.expm1(-weights * race.times[size])  # the chance of arriving in time
    return ids, weights


def _race(block: Block, count: int, weight_exponent: int, seed: int) -> Race:
    weights = to_host(weights_of(block, weight_exponent)).astype(float)
    uniform = np.random.Generator(np.random.PCG64(seed).advance(block.start)).random(len(block))
    with np.errstate(divide="ignore", over="ignore"):
        times = -np.log(uniform) / weights
    return Race(times, np.arange(len(block)) + block.start, weights).first(count)


def _plus_plus(table: Table, values: Array, weights: np.ndarray, count: int, seed: int) -> Array:
    """Draw candidates by squared distance, and keep those that lower the cost most, in batches."""
    backend, random = table.backend, np.random.default_rng(seed)
    sample = Rows(values, table.precision)

    def take(ids: np.ndarray) -> Rows:
        return sample.take(backend.asarray(ids))

    def draw(shares: np.ndarray, size: int) -> np.ndarray:
        """Distinct rows, in rising order."""
        cumulative = np.cumsum(shares, dtype=float)
        ids = np.searchsorted(cumulative, np.sort(1 - random.random(size)) * cumulative[-1])
        return ids[np.diff(ids, prepend=-1) > 0]

    if table.metric.unit_rows:
        weights = weights * to_host(values.any(axis=1))  # an all-zero row has no direction
    chosen, trials = draw(weights, 1), min(2 + int(math.log(count)), MAX_TRIALS)
    gaps = np.minimum(_gaps(backend, sample, take(chosen)), table.precision.largest) * (weights > 0)
    while len(chosen) < count and (unit := gaps.max()) > 0:
        pulse.get()()
        size = min(math.ceil(count / BATCHES), MAX_BATCH, count - len(chosen))
        costs = np.square(gaps / unit, dtype=float) * weights
        candidates = draw(costs, max(size * trials, MIN_CANDIDATES))
        found = backend.nearest(sample, take(candidates), EUCLIDEAN, "fused")
        distances, labels = map(to_host, found)
        closer = np.flatnonzero(distances < gaps)
        savings = costs[closer] * (1 - np.square(distances[closer] / gaps[closer]))
        gains = np.bincount(labels[closer], savings, len(candidates))
        best = candidates[np.argsort(-gains, kind="stable")[:size]]
        if len(best) > 1:
            best = best[_apart(backend, take(best), gaps[best])]
        chosen = np.append(chosen, best)
        if len(chosen) < count:
            np.minimum(gaps, _gaps(backend, sample, take(best)), out=gaps)

    # Fewer distinct rows than centres: the rest repeat the first, and so win no row.
    return take(np.append(chosen, np.repeat(chosen[0], count - len(chosen)))).values


def _gaps(backend: Backend, rows: Rows, centres: Rows) -> np.ndarray:
    """Each row's distance to its nearest centre."""
    if len(centres.values) > FEW_CENTRES:
        return to_host(backend.nearest(rows, centres, EUCLIDEAN, "fused")[0])
    return to_host(backend.matrix(centres, rows, EUCLIDEAN)).min(axis=0)


def _apart(backend: Backend, ranked: Rows, gaps: np.ndarray) -> np.ndarray:
    """Whether each candidate keeps half its cost once the better ones are centres."""
    reach = backend.asarray(gaps[:, None] * 0.5**0.5)
    close = backend.matrix(ranked, ranked, EUCLIDEAN) <= reach
    return to_host(close.argmax(axis=1)) == np.arange(len(gaps))
