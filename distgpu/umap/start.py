"""Where the rows start: each component in a box of its own, laid out by its lowest eigenvectors."""

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.protocol import Array
from distgpu.runtime.chance import JITTER, START, uniform
from distgpu.runtime.spread import Tiles
from distgpu.spectral.affinity import SparseAffinity
from distgpu.spectral.components import find_components
from distgpu.spectral.matrix import Matrix
from distgpu.spectral.solver import Solver, padded
from distgpu.umap.fuzzy import Links

SIDE, NOISE = 10.0, 1e-4
"""The side of the box that holds a start, and the jitter that parts rows with the same place."""
SOLVED_SHARE = 1 / 8
"""Components with this share of the rows get the eigensolver. Smaller ones may be too many."""
TOLERANCE, MOST_ROUNDS = 0.1, 8
"""The epochs keep only the rough shape of a start."""
SMOOTHINGS = 48
FILLED_SHARE = 0.8
"""How much of the side of its box a component takes."""


def random_start(tiles: Tiles, width: int, seed: int, purpose: int = START) -> Array:
    return uniform(tiles.numbers()[:, None], tiles.backend.xp.arange(width), seed, purpose) - 0.5


def fitted_to_box(tiles: Tiles, places: Array, seed: int) -> Array:
    axes = places.T.copy()  # CuPy is slow to reduce a long first axis
    lowest, spans = axes.min(axis=1), axes.max(axis=1) - axes.min(axis=1)
    places = (places - lowest) / tiles.backend.xp.where(spans > 0, spans, 1)
    return SIDE * places + NOISE * random_start(tiles, places.shape[1], seed, JITTER)


def spectral_start(tiles: Tiles, links: Links, width: int, seed: int) -> Array:
    xp = tiles.backend.xp
    whole = Matrix(tiles, tiles, links.rows, links.columns, links.weights.astype(float))
    count, groups = find_components(tiles, SparseAffinity(whole), tiles.total)
    sizes = to_host(xp.bincount(groups))
    solved = int(((sizes >= SOLVED_SHARE * tiles.total) & (sizes > 2 * width + 1)).sum())
    places = xp.empty((tiles.total, width), np.float32)
    for group in range(min(count, solved + 1)):
        is_own = groups == group if group < solved else groups >= group
        part, matrix = (tiles, whole) if count == 1 or not solved else _part(tiles, links, is_own)
        places[is_own] = (_eigenvectors if group < solved else _smoothed)(part, matrix, width, seed)
    if count == 1:
        return places
    corners, sides = map(tiles.backend.asarray, _boxes(sizes / tiles.total, width))
    return (
        corners[groups]
        + _from_0_to_1(xp, places, groups, count) * FILLED_SHARE * sides[groups, None]
    )


def _part(tiles: Tiles, links: Links, is_own: Array) -> tuple[Tiles, Matrix]:
    """The graph of some whole components."""
    numbers, is_kept = is_own.cumsum() - 1, is_own[links.rows]
    rows, columns, weights = (field[is_kept] for field in links)
    part = Tiles(tiles.table, int(is_own.sum()))
    return part, Matrix(part, part, numbers[rows], numbers[columns], weights.astype(float))


def _eigenvectors(tiles: Tiles, matrix: Matrix, width: int, seed: int) -> Array:
    degrees = matrix.row_sums()
    roots = degrees**0.5
    laplacian = SparseAffinity(matrix).laplacian(degrees, roots)
    solver = Solver(tiles, laplacian, roots, TOLERANCE, seed, MOST_ROUNDS)
    vectors = solver.lowest((roots / degrees.sum() ** 0.5)[:, None], width)[1] / roots[:, None]
    return vectors / abs(vectors).max()


def _smoothed(tiles: Tiles, matrix: Matrix, width: int, seed: int) -> Array:
    """Noise, averaged over the links until mostly each component's lowest eigenvectors are left."""
    xp, degrees = matrix.xp, matrix.row_sums()[matrix.owners]
    steps = xp.where(matrix.on_diagonal(), 1, matrix.weights / degrees.clip(1e-30))
    walk = matrix.weighted((steps / (1 + (degrees > 0))).astype(np.float32))
    places = random_start(tiles, padded(width), seed).astype(np.float32)
    for _ in range(SMOOTHINGS):
        places = walk.times(places)
    return places[:, :width]


def _from_0_to_1(xp: Array, places: Array, groups: Array, count: int) -> Array:
    """Stretch each group's places, which are from -1 to 1. Atomics take whole numbers."""
    levels, shape = (places * 2.0**29).astype(np.int32), (count, places.shape[1])
    lowest, highest = xp.full(shape, 1 << 30, np.int32), xp.full(shape, -1 << 30, np.int32)
    xp.minimum.at(lowest, groups, levels)
    xp.maximum.at(highest, groups, levels)
    return (levels - lowest[groups]) / (highest - lowest).clip(1)[groups]


def _boxes(shares: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The corners and sides of squares with these falling areas, in rows about 1 long."""
    sides, corners = shares ** (1 / min(width, 2)), np.zeros((len(shares), width))
    starts = sides.cumsum() - sides
    _, firsts, shelves = np.unique(starts // 1, return_index=True, return_inverse=True)
    corners[:, 0] = starts - starts[firsts][shelves]
    corners[:, 1:2] = (sides[firsts].cumsum() - sides[firsts])[shelves, None]
    return corners, sides
