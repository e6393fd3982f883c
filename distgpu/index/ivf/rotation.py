"""OPQ: a rotation after which the subspaces' words fit the residuals better."""

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.cpu.device import on_one_thread
from distgpu.backend.inverted import subspace_columns
from distgpu.backend.metrics import SQEUCLIDEAN
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import Array, Backend, Rows
from distgpu.index.ivf.codebooks import Coded, Subspaces, decoded, fit_codebooks
from distgpu.index.ivf.quantizer import rotated

TURNS, ROUNDS_A_TURN = 12, 2


def fit_rotation(
    backend: Backend, residuals: Array, subspaces: int, bits: int, random: np.random.Generator
) -> tuple[Array, Coded]:
    """The rotation and its words, for residuals of a size near 1.

    It starts from the better of the given axes and the principal ones, and then fits each to the
    other in turn.
    """
    real, columns = residuals.dtype, residuals.T.copy()

    def products_with(rows: Array) -> np.ndarray:
        return to_host(rotated(backend, rows.T.copy(), columns)).astype(float)

    def start(axes: np.ndarray) -> tuple[float, Coded]:
        turned = rotated(backend, residuals, backend.asarray(axes.astype(real)))
        coded = fit_codebooks(backend, turned, subspaces, bits, random)
        x, y = (Rows(side, precision_for(real)) for side in (turned, decoded(backend, coded)))
        errors = backend.pair_distances(x, y, None, SQEUCLIDEAN)
        return to_host(errors).sum(dtype=float), coded

    starts = np.eye(len(columns)), _dealt_axes(products_with(residuals), subspaces)
    _, coded = min(map(start, starts), key=lambda tried: tried[0])
    for _ in range(TURNS):
        nearest = on_one_thread(_nearest_rotation, products_with(decoded(backend, coded)))
        rotation = backend.asarray(nearest.astype(real))
        turned = Subspaces(backend, rotated(backend, residuals, rotation), subspaces)
        coded = turned.improved(coded.words, ROUNDS_A_TURN, random)
    return rotation, coded


def _nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _dealt_axes(scatter: np.ndarray, subspaces: int) -> np.ndarray:
    """The principal axes, dealt back and forth so that the subspaces get like variances."""
    places = subspace_columns(len(scatter), subspaces).T.copy()
    places[1::2] = places[1::2, ::-1]
    axes = np.empty_like(scatter)
    axes[places[places >= 0]] = on_one_thread(np.linalg.eigh, scatter)[1].T[::-1]
    return axes
