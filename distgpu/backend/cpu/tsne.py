"""The operations of a t-SNE layout."""

import math
from types import ModuleType

import numpy as np
import scipy.fft

from distgpu.backend.cpu.device import blocks, compiled, side_by_side
from distgpu.backend.protocol import Csr
from distgpu.backend.tsne import (
    GAIN_FALL,
    GAIN_RISE,
    LEAST_GAIN,
    STENCIL,
    Cells,
    Mesh,
    Motion,
    Pace,
    degrees_of_freedom,
)

Axes = tuple[int, ...]
"""Numba knows a tuple's length as it compiles, and so unrolls the loops over the axes."""

CELLS_MET = 256
"""About how many a point meets in a tree."""
TINY = float(np.finfo(float).tiny)


def fft() -> ModuleType:
    return scipy.fft


def ends(positions: np.ndarray) -> tuple[float, float]:
    return float(positions.min()), float(positions.max())


@compiled(inline="always")
def _similarity(squared: float, n_axes: int) -> float:
    if n_axes <= 2:
        return 1 / (1 + squared)
    return math.sqrt((n_axes - 1) / (n_axes - 1 + squared)) ** n_axes


@compiled(inline="always")
def _squared_distance(points: np.ndarray, one: int, other: int, axes: Axes) -> float:
    total = 0.0
    for axis in range(len(axes)):
        offset = points[one, axis] - points[other, axis]
        total += offset * offset
    return total


@compiled
def _attract(
    out: np.ndarray,
    costs: np.ndarray,
    affinities: Csr,
    positions: np.ndarray,
    axes: Axes,
    start: int,
    stop: int,
) -> None:
    offsets, columns, weights = affinities
    force = np.empty(len(axes))
    for row in range(start, stop):
        force[:], cost = 0.0, 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            other, affinity = np.uint32(columns[entry]), weights[entry]
            similarity = _similarity(_squared_distance(positions, row, other, axes), len(axes))
            for axis in range(len(axes)):
                offset = positions[row, axis] - positions[other, axis]
                force[axis] += affinity * similarity * offset
            if len(costs) and affinity > 0:
                cost += affinity * math.log(affinity / max(similarity, TINY))
        for axis in range(len(axes)):
            out[row, axis] = force[axis]
        if len(costs):
            costs[row] = cost


def attract(affinities: Csr, positions: np.ndarray, costs: np.ndarray | None = None) -> np.ndarray:
    out, (count, width) = np.empty_like(positions), positions.shape
    given = out, np.empty(0, out.dtype) if costs is None else costs, affinities, positions
    runs = blocks(count, 1 + len(affinities.columns) // count)
    side_by_side(lambda start, stop: _attract(*given, (0,) * width, start, stop), runs)
    return out


@compiled
def _repel(
    out: np.ndarray, cells: Cells, leaves: np.ndarray, axes: Axes, start: int, stop: int
) -> None:
    centres, masses, reaches, skips = cells
    force = np.empty(len(axes))
    for place in range(start, stop):
        force[:], total, own, cell = 0.0, 0.0, leaves[place], 0
        while cell < len(skips):
            squared = _squared_distance(centres, own, cell, axes)
            if squared < reaches[cell]:
                cell += 1
                continue
            similarity = _similarity(squared, len(axes))
            share = (masses[cell] - (cell == own)) * similarity
            for axis in range(len(axes)):
                force[axis] += share * similarity * (centres[own, axis] - centres[cell, axis])
            total, cell = total + share, skips[cell]
        for axis in range(len(axes)):
            out[axis, place] = force[axis]
        out[len(axes), place] = total


def repel(cells: Cells, leaves: np.ndarray) -> np.ndarray:
    width = cells.centres.shape[1]
    out = np.empty((width + 1, len(leaves)), cells.centres.dtype)
    runs = blocks(len(leaves), CELLS_MET)
    side_by_side(lambda start, stop: _repel(out, cells, leaves, (0,) * width, start, stop), runs)
    return out


def _stencils(positions: np.ndarray, mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """In a column for each point, the flat numbers of its nodes, and their shares of it."""
    nodes, shares = np.zeros((1, len(positions)), int), np.ones_like(positions[:, :1].T)
    for places in (positions.T - mesh.low) / mesh.spacing:
        t = places - (first := np.floor(places))
        u = 1 - t
        spline = np.stack([u * u * u, 4 - 3 * t * t * (1 + u), 4 - 3 * u * u * (1 + t), t * t * t])
        along = first.astype(int) + np.arange(STENCIL)[:, None]
        nodes = (nodes[:, None] * mesh.side + along).reshape(-1, len(places))
        shares = (shares[:, None] * (spline / 6)).reshape(nodes.shape)
    return nodes, shares


def spread(positions: np.ndarray, mesh: Mesh) -> np.ndarray:
    (nodes, shares), shape = _stencils(positions, mesh), (mesh.side,) * positions.shape[1]
    totals = np.bincount(nodes.ravel(), shares.ravel(), math.prod(shape))
    return totals.astype(positions.dtype).reshape(shape)


def interpolate(fields: np.ndarray, positions: np.ndarray, mesh: Mesh) -> np.ndarray:
    nodes, shares = _stencils(positions, mesh)
    return np.stack([(field.take(nodes) * shares).sum(axis=0) for field in fields])


def move(motion: Motion, attraction: np.ndarray, repulsion: np.ndarray, pace: Pace) -> np.ndarray:
    positions, velocities, gains = motion
    factor = 2 + 2 / degrees_of_freedom(positions.shape[1])
    gradient = factor * (pace.exaggeration * attraction - repulsion[:-1].T / repulsion[-1].sum())
    goes_on = velocities * gradient < 0
    gains[:] = np.where(goes_on, gains + GAIN_RISE, gains * GAIN_FALL).clip(LEAST_GAIN)
    gradient *= gains
    velocities[:] = pace.momentum * velocities - pace.learning_rate * gradient
    positions += velocities
    return gradient
