"""The spectral embedding of a graph. All the workers run it together.

Each connected component has a known eigenvector, which is constant on it. Only the rest are solved.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.spread import Tiles
from distgpu.spectral.affinity import Affinity
from distgpu.spectral.components import find_components
from distgpu.spectral.mending import mend
from distgpu.spectral.solver import Solver

HIGHEST_DEGREE = 1e290


@dataclass(frozen=True)
class Options:
    n_vectors: int
    tolerance: float
    seed: int


class Spectrum(NamedTuple):
    """What the solver found, on the host. It counts the first vector, which is constant."""

    eigenvalues: np.ndarray
    residuals: np.ndarray
    n_components: int
    n_iter: int = 0
    is_converged: bool = True


def embed(tiles: Tiles, affinity: Affinity, options: Options) -> tuple[Spectrum, Array, Array]:
    """The spectrum, this worker's rows of the embedding, and their components' groups."""
    xp, degrees = tiles.backend.xp, affinity.degrees()
    highest = tiles.peers.fold(lambda: float(degrees.max()), max)
    if not highest <= HIGHEST_DEGREE:
        raise ValueError(f"A row of X adds up to more than {HIGHEST_DEGREE:g}. Scale X down.")
    masses = xp.where(degrees > 0, degrees, highest or 1.0)
    report(Advanced("connected components"))
    n_components, groups = find_components(tiles, affinity, options.n_vectors)
    n_known = min(n_components, options.n_vectors)
    levels, zeros = _known_levels(tiles, groups, masses, n_known), np.zeros(n_known)
    if n_known == options.n_vectors:
        return Spectrum(zeros, zeros, n_components), levels[groups], groups

    roots = xp.sqrt(masses)
    solver = Solver(
        tiles, affinity.laplacian(degrees, roots), roots, options.tolerance, options.seed
    )
    wanted, n_isolated = (
        options.n_vectors - n_known,
        tiles.count(degrees == 0) if n_known > 1 else 0,
    )
    eigen, vectors = solver.lowest(levels[groups] * roots[:, None], wanted, n_isolated)
    del solver
    vectors = vectors / roots[:, None]
    residuals = np.append(zeros, mend(tiles, affinity, vectors, eigen, masses, highest))
    values = np.append(zeros, to_host(eigen.values).clip(0))
    spectrum = Spectrum(values, residuals, n_components, eigen.n_iter, eigen.is_converged)
    return spectrum, xp.hstack([levels[groups], _signed(tiles, vectors)]), groups


def _known_levels(tiles: Tiles, groups: Array, masses: Array, count: int) -> Array:
    """Each known vector's value on each group. A reflection makes the first one constant."""
    backend, numbers = tiles.backend, tiles.backend.xp.arange(count, dtype=np.int32)

    def volumes_in(tile: slice) -> Array:
        return backend.matmul(masses[None, tile], (groups[tile, None] == numbers).astype(float))[0]

    volumes = tiles.sum(volumes_in)
    mirror = (volumes / volumes.sum()) ** 0.5 + (np.arange(count) == 0)
    levels = (np.outer(mirror, mirror) / mirror[0] - np.eye(count)) / volumes[:, None] ** 0.5
    levels[:, 0] = volumes.sum() ** -0.5
    return backend.asarray(levels * _signs(levels.max(axis=0), levels.min(axis=0)))


def _signed(tiles: Tiles, vectors: Array) -> Array:
    turned = vectors.T.copy()  # CuPy is slow to reduce a long first axis
    ends = tiles.peers.share((to_host(turned.max(axis=1)), to_host(turned.min(axis=1))))
    return vectors * tiles.backend.asarray(_signs(np.max(ends, (0, 1)), np.min(ends, (0, 1))))


def _signs(highest: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """As in scikit-learn, a vector's entry of the largest size is positive."""
    return np.where(highest >= -lowest, 1.0, -1.0)
