"""K-means in all the subspaces at once. A round also starts words where errors are large."""

from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.fixed_point import Grid
from distgpu.backend.inverted import LARGEST_WORD, Codebooks, scale_to, subspace_columns
from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend, Rows, pulse

SEEDING_ROUNDS, SETTLING_ROUNDS, ROUNDS = 8, 4, 5
SEEDING_SHARE = 4
"""Seeding and settling meet one row in so many."""
OVERSHOOT = 0.8
"""Until the last round a word goes past its mean by this share of its move, which saves rounds."""
STRETCH_ROWS, MOST_STRETCH = 1024, 1.5


class Coded(NamedTuple):
    words: Array
    codes: Array
    """Each row's word in each subspace. A word is the mean of the rows that have it."""


class Subspaces:
    """Some residuals, cut into subspaces."""

    def __init__(self, backend: Backend, residuals: Array, count: int) -> None:
        self._backend, self._residuals = backend, residuals
        self._precision, xp = precision_for(residuals.dtype), backend.xp
        columns = subspace_columns(residuals.shape[1], count)
        self._slots = xp.asarray(np.flatnonzero(columns >= 0))
        if columns.size > residuals.shape[1]:
            padded = xp.zeros((len(residuals), columns.size), residuals.dtype)
            padded[:, self._slots], residuals = residuals, padded
        self._parts = residuals.reshape(len(residuals), *columns.shape)
        self._rows = Rows(residuals.reshape(-1, columns.shape[1]), self._precision)
        largest, finest = to_host(backend.extent(self._rows, None))
        self._grid = Grid.covering(largest, finest, self._precision).on(backend)
        self._scale = scale_to(LARGEST_WORD, largest.max(), self._precision)

    def improved(
        self, words: Array, rounds: int, random: np.random.Generator, seeding: int = 0
    ) -> Coded:
        """Lloyd's rounds, with exact sums. Words that are infinite have not been started.

        The first `seeding` rounds are known to leave some unused, which saves asking the device.
        """
        backend, xp, (n_rows, count, depth) = self._backend, self._backend.xp, self._parts.shape
        n_words, total = len(words), len(words) * count
        sums, sizes = self._grid.zeros(xp, total), xp.zeros(total, np.int64)
        firsts, labels = xp.arange(0, total, n_words, np.int32), None
        errors = xp.empty((count, n_rows), words.dtype)
        for left in reversed(range(rounds)):
            pulse.get()()
            books = Codebooks(words, count, self._scale)
            codes = backend.pq_encode(self._residuals, None, None, books, errors)
            labels, previous = (codes + firsts).ravel(), labels
            moves = backend.list_moves(labels, previous, total)
            backend.accumulate(sums, sizes, self._rows, None, self._grid.anchors, moves)
            means = backend.divide(sums, sizes, self._grid.units, self._precision)
            means, is_unused = means.reshape(count, n_words, depth), sizes.reshape(count, -1) == 0
            is_seeding = left and (rounds - left <= seeding or bool(is_unused.any()))
            if is_seeding:
                seeds = self._seeds(is_unused, errors, random)
                means = xp.where(is_unused[..., None], seeds, means)
            means = means.swapaxes(0, 1).reshape(n_words, -1).take(self._slots, axis=1)
            words = means + (means - words) * OVERSHOOT if left and not is_seeding else means
        return Coded(words, codes)

    def _seeds(self, is_unused: Array, errors: Array, random: np.random.Generator) -> Array:
        """For the first few unused words, rows that are drawn much as in k-means++."""
        backend, xp = self._backend, self._backend.xp
        batch = min(is_unused.shape[1] // SEEDING_ROUNDS, errors.shape[1])
        speeds = -1 / (random.standard_exponential(errors.shape[1]) + 2.0**-20)
        # By distance and not its square: words for outliers lower the error, and also the recall.
        drawn = backend.least(xp.sqrt(errors) * xp.asarray(speeds.astype(errors.dtype)), batch).ids
        turns, subspaces = is_unused.cumsum(axis=1) - 1, xp.arange(len(errors))[:, None]
        seeds = self._parts[drawn[subspaces, turns.clip(0, batch - 1)], subspaces]
        return xp.where((turns < batch)[..., None], seeds, np.inf)


def fit_codebooks(
    backend: Backend, residuals: Array, subspaces: int, bits: int, random: np.random.Generator
) -> Coded:
    words = backend.xp.full((1 << bits, residuals.shape[1]), np.inf, residuals.dtype)
    words[0] = 0
    step = max(1, min(SEEDING_SHARE, len(residuals) // (16 * len(words))))
    some = Subspaces(backend, residuals[::step].copy(), subspaces)
    words = some.improved(words, SEEDING_ROUNDS + SETTLING_ROUNDS, random, SEEDING_ROUNDS).words
    del some
    return Subspaces(backend, residuals, subspaces).improved(words, ROUNDS, random)


def decoded(backend: Backend, coded: Coded) -> Array:
    (_, width), subspaces = coded.words.shape, coded.codes.shape[1]
    owners = backend.xp.asarray(np.nonzero(subspace_columns(width, subspaces) >= 0)[0])
    return backend.xp.take_along_axis(coded.words, coded.codes[:, owners], 0)


def stretched_words(backend: Backend, residuals: Array, coded: Coded) -> np.ndarray:
    """The words on the host, scaled so that a typical residual keeps its length when coded.

    Means are shorter than their rows, which makes all the rows of a near list look nearer.
    """
    step, precision = -(-len(residuals) // STRETCH_ROWS), precision_for(residuals.dtype)
    sides = residuals[::step], decoded(backend, coded._replace(codes=coded.codes[::step]))
    both = Rows(backend.xp.concatenate(sides), precision)
    origin = Rows(backend.xp.zeros_like(both.values[:1]), precision)
    true, lengths = to_host(backend.matrix(both, origin, EUCLIDEAN)).reshape(2, -1)
    ratios = true[lengths > 0] / lengths[lengths > 0]
    stretch = np.clip(np.median(ratios), 1, MOST_STRETCH) if len(ratios) else 1
    return to_host(coded.words) * float(stretch)
