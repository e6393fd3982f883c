"""Each pair's decision on new rows, and the classes' votes. A row's bits depend on no other row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from distgpu.backend.metrics import EUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend, Csr
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job
from distgpu.runtime.results import mapping_work
from distgpu.runtime.shelves import runs
from distgpu.svm.classes import pairs_of
from distgpu.svm.kernel import Kernel

BATCH_ENTRIES, LEAST_BATCH = 1 << 24, 192
DECISION_COPIES = 12


class Voters(NamedTuple):
    """Each pair's machine, apart from the vectors that it weighs."""

    kernel: Kernel
    weights: sparse.csr_array
    intercepts: np.ndarray
    tally: sparse.csr_array
    """By class and pair: 1 if it is the first of them, and -1 if it is the second."""
    centre: np.ndarray | None
    """For a linear kernel, the point that new rows are measured from."""

    @property
    def row_values(self) -> int:
        """How many are held for a row that is being decided."""
        return 2 * self.weights.shape[1] + DECISION_COPIES * len(self.intercepts)


Reader = Callable[[Backend, Voters, Array], Array]
"""Reads a result for each row off the decisions, which have a row for each pair."""


def weights_by_pair(coefficients: np.ndarray, n_support: np.ndarray) -> sparse.csr_array:
    """From a row of coefficients for each rival class, one for each pair."""
    count, (against, vectors) = len(n_support), np.nonzero(coefficients)
    own = np.repeat(np.arange(count), n_support)[vectors]
    numbers, pairs = np.zeros((count, count), int), pairs_of(count)
    numbers[tuple(pairs.T)] = np.arange(len(pairs))
    places = (numbers + numbers.T)[own, against + (against >= own)], vectors
    shape = len(pairs), coefficients.shape[1]
    return sparse.csr_array((coefficients[against, vectors], places), shape)


def tally_of(n_classes: int) -> sparse.csr_array:
    pairs = pairs_of(n_classes)
    places = pairs.ravel(), np.arange(pairs.size) // 2
    return sparse.csr_array((np.tile([1.0, -1.0], len(pairs)), places))


def deciding_job(rows: Input, voters: Voters, vectors: np.ndarray, result: np.dtype) -> Job:
    precision = precision_for(rows.dtype, vectors.dtype)
    work = mapping_work(vectors, precision.dtype, (result,), "matrix")
    work = work._replace(
        model_bytes=work.model_bytes + 16 * (voters.weights.nnz + voters.tally.nnz),
        row_copies=2 + (voters.centre is not None) + math.ceil(voters.row_values / rows.shape[1]),
    )
    return Job(rows, EUCLIDEAN, precision, work)


def decide(voters: Voters, read: Reader, block: Block, vectors: Array) -> tuple[Array]:
    backend, real, others = block.backend, block.rows.precision.dtype, block.prepare(vectors)

    def batch(own: range) -> Array:
        rows = (part := block.part(own)).rows
        if voters.centre is not None:
            rows = block.prepare(rows.dense() - backend.asarray(voters.centre))
        entries = backend.pairwise(rows, others, *voters.kernel.entry(real))
        lines = backend.xp.ascontiguousarray(entries.T)
        decisions = _product(backend, voters.weights, lines, voters.intercepts)
        if not (is_finite := backend.xp.isfinite(decisions).all(axis=0)).all():
            fault = f"values that overflow the kernel in {real}"
            part.origin.refuse(int(is_finite.argmin()), fault)
        return read(backend, voters, decisions)

    step = max(LEAST_BATCH, BATCH_ENTRIES // voters.row_values)
    results = backend.xp.concatenate([batch(own) for own in runs(range(len(block)), step)])
    return (backend.xp.ascontiguousarray(results),)


def by_pair(backend: Backend, voters: Voters, decisions: Array) -> Array:
    """With two classes, a positive value stands for the second."""
    return -decisions[0] if len(decisions) == 1 else decisions.T


def by_class(backend: Backend, voters: Voters, decisions: Array) -> Array:
    """Each class's votes, and its summed decisions squeezed so that they only break ties."""
    margins = _product(backend, voters.tally, decisions, np.zeros(voters.tally.shape[0]))
    return (_votes(backend, voters, decisions) + margins / (3 * (abs(margins) + 1))).T


def winner(
    names: np.ndarray, breaks_ties: bool, backend: Backend, voters: Voters, decisions: Array
) -> Array:
    given = backend, voters, decisions
    scores = by_class(*given).T if breaks_ties else _votes(*given)
    return backend.asarray(names)[scores.argmax(axis=0)]


def _votes(backend: Backend, voters: Voters, decisions: Array) -> Array:
    """Class c is the second of c pairs, and has the votes of those that the first does not win."""
    wins = (decisions > 0).astype(decisions.dtype)
    return _product(backend, voters.tally, wins, np.arange(voters.tally.shape[0]))


def _product(backend: Backend, matrix: sparse.csr_array, lines: Array, shifts: np.ndarray) -> Array:
    places = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
    there = Csr(*map(backend.asarray, (*places, matrix.data.astype(lines.dtype))))
    shifts = backend.asarray(shifts.astype(lines.dtype))
    return backend.svm.add_lines(None, shifts, there, lines)[0]
