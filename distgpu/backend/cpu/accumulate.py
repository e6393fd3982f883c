"""Fixed-point sums of rows by cluster."""

from itertools import pairwise

import numpy as np

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.fixed_point import widest
from distgpu.backend.precision import Precision
from distgpu.backend.protocol import MOVE_LABEL_SHIFT, NonFiniteError, Rows


def _as_integers(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.itemsize}")


@compiled
def _extent(
    values: np.ndarray, weights: np.ndarray, terms: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    """`terms` is two rows of scratch, and `bits` the same memory as integers."""
    width = values.shape[1]
    largest, finest = np.zeros(width, bits.dtype), np.full(width, np.inf, values.dtype)
    whole, cut, whole_bits, cut_bits = terms[0], terms[1], bits[0], bits[1]
    for row in range(len(values)):
        row_values, weight = values[row], weights[row]
        for column in range(width):
            whole[column] = abs(row_values[column] * weight)
        for column in range(width):
            # As integers, NaN is above infinity and so is never lost.
            largest[column] = max(largest[column], whole_bits[column])
            cut_bits[column] = whole_bits[column] & (whole_bits[column] - 1)
        for column in range(width):
            last_bit = whole[column] - cut[column]
            finest[column] = last_bit if 0 < last_bit < finest[column] else finest[column]
    whole_bits[:], cut[:] = largest, finest
    return terms


def _weights_or_ones(rows: Rows, weights: np.ndarray | None) -> np.ndarray:
    return np.ones(len(rows.values), rows.precision.dtype) if weights is None else weights


def extent(rows: Rows, weights: np.ndarray | None) -> np.ndarray:
    factors = _weights_or_ones(rows, weights)

    def measure(start: int, stop: int) -> np.ndarray:
        terms = np.empty((2, rows.values.shape[1]), rows.precision.dtype)
        return _extent(rows.values[start:stop], factors[start:stop], terms, _as_integers(terms))

    extents = widest(side_by_side(measure, blocks(*rows.values.shape)))
    if not np.isfinite(extents[0]).all():
        raise NonFiniteError
    return extents


def count_labels(labels: np.ndarray, n_clusters: int) -> np.ndarray:
    return np.bincount(labels, minlength=n_clusters)


def list_moves(labels: np.ndarray, previous: np.ndarray | None, n_clusters: int) -> np.ndarray:
    moved = np.arange(len(labels)) if previous is None else np.flatnonzero(labels != previous)
    moves = labels[moved].astype(int) << MOVE_LABEL_SHIFT | moved << 1
    if previous is not None:
        moves = np.concatenate(
            [moves, previous[moved].astype(int) << MOVE_LABEL_SHIFT | moved << 1 | 1]
        )
    return np.sort(moves)


@compiled
def _add_moves(
    sums: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    anchors: np.ndarray,
    anchor_bits: np.ndarray,
    moves: np.ndarray,
) -> None:
    width = values.shape[1]
    rest, rounded = np.empty(width, values.dtype), np.empty(width, values.dtype)
    rounded_bits = rounded.view(anchor_bits.dtype)
    for move in moves:
        label, row = move >> MOVE_LABEL_SHIFT, (move & ((1 << MOVE_LABEL_SHIFT) - 1)) >> 1
        row_values, weight = values[row], -weights[row] if move & 1 else weights[row]
        for column in range(width):
            rest[column] = row_values[column] * weight * anchors[0, column]
        for limb in range(len(sums)):
            anchor, bits, total = anchors[limb + 1], anchor_bits[limb + 1], sums[limb, label]
            for column in range(width):
                rounded[column] = rest[column] + anchor[column]
                rest[column] -= rounded[column] - anchor[column]
            for column in range(width):
                total[column] += rounded_bits[column] - bits[column]


def accumulate(
    sums: np.ndarray,
    sizes: np.ndarray | None,
    rows: Rows,
    weights: np.ndarray | None,
    anchors: np.ndarray,
    moves: np.ndarray | None,
) -> None:
    listed = np.arange(len(rows.values)) << 1 if moves is None else moves
    labels, factors = listed >> MOVE_LABEL_SHIFT, _weights_or_ones(rows, weights)
    if sizes is not None:
        np.add.at(sizes, labels, 1 - 2 * (listed & 1))

    def add(start: int, stop: int) -> None:
        _add_moves(sums, rows.values, factors, anchors, _as_integers(anchors), listed[start:stop])

    # Cutting only between clusters gives each sum to one thread.
    starts = [start for start, _ in blocks(len(listed), rows.values.shape[1])]
    cuts = np.unique(np.searchsorted(labels, labels[starts]))
    side_by_side(add, list(pairwise([*cuts, len(listed)])))


@compiled
def _divide(out: np.ndarray, sums: np.ndarray, divisors: np.ndarray, units: np.ndarray) -> None:
    mean = np.empty(out.shape[1])
    for label in range(len(out)):
        mean[:], divisor = 0, divisors[label] if divisors[label] > 0 else 1.0
        for limb in range(len(sums)):
            for column in range(len(mean)):
                mean[column] += sums[limb, label, column] / divisor * units[limb, column]
        for column in range(len(mean)):
            out[label, column] = mean[column]


def divide(
    sums: np.ndarray, divisors: np.ndarray, units: np.ndarray, precision: Precision
) -> np.ndarray:
    """Dividing limb by limb makes the mean of equal rows exactly that row."""
    out = np.empty(sums.shape[1:], precision.dtype)
    _divide(out, sums, divisors.astype(float).ravel(), units)
    return out
