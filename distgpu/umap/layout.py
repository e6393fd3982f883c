"""Lay out a fuzzy set, and place new rows in a layout.

In an epoch each row moves itself alone, among the places that the others had before. So the order
of the rows, and the threads that take them, change nothing.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import curve_fit

from distgpu.backend.protocol import Array, Backend
from distgpu.backend.selection import Neighbours
from distgpu.backend.umap import Forces, Pulls
from distgpu.runtime.chance import hashed
from distgpu.runtime.progress import Advanced, report
from distgpu.runtime.spread import Tiles
from distgpu.umap.fuzzy import Links

WEIGHT_UNITS = 1 << 20
"""Weights are summed as whole numbers of these units, so that the order changes nothing."""
STEP_EPOCHS = 10
FEWEST_EPOCHS = 200
"""A shorter layout drops no more links than one of this length."""


class Schedule(NamedTuple):
    a: float
    b: float
    repulsion: float
    pushes: int
    """For each link that is drawn."""
    learning_rate: float
    """At first. It falls evenly to 0."""
    n_epochs: int
    seed: int

    def forces(self, backend: Backend, pull: float) -> Array:
        rate = self.learning_rate / max(self.n_epochs, 1)
        forces = Forces(self.a, self.b, pull, self.repulsion, rate)
        return backend.asarray(np.array(forces, np.float32))


class Epochs(NamedTuple):
    """The state of a layout, beside its places."""

    left: int
    has_started: bool = False
    done: bool = False


@cache
def curve_for(spread: float, min_dist: float) -> tuple[float, float]:
    """The a and b for which 1 / (1 + a d^2b) is most like 1 up to `min_dist`, and then a decay."""
    lengths = np.linspace(0, 3, 300)[1:]  # in spreads, so that one guess suits them all
    wanted = np.exp(-(lengths - min_dist / spread).clip(0))
    a, b = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), lengths, wanted)[0]
    return float(a / spread ** (2 * b)), float(b)


def strong_links(links: Links, n_epochs: int) -> Links:
    """Those that are likely to be drawn at least once, with the strongest at 1."""
    weights = links.weights / (float(links.weights.max()) or 1.0)
    is_kept = (weights >= 1 / max(n_epochs, FEWEST_EPOCHS)) | (links.rows == links.columns)
    kept = is_kept.nonzero()[0]
    return Links(links.rows[kept], links.columns[kept], weights[kept])


def lay_out(
    tiles: Tiles, links: Links, start: Callable[[], Array], width: int, plan: Schedule
) -> Array:
    backend, operations = tiles.backend, tiles.backend.umap
    pulls = _pulls(backend, links, _keys(tiles.numbers(), plan.seed))
    # A link is drawn from both of its ends, and each time it should move both.
    forces, kept = plan.forces(backend, pull=2.0), backend.xp.zeros((tiles.total, width), "f4")

    def step(state: Epochs) -> Epochs:
        if not state.has_started:
            kept[:] = start()
            return state._replace(has_started=True, done=not state.left)
        places, left = kept, max(0, state.left - STEP_EPOCHS)
        for own in range(state.left, left, -1):
            places = operations.epoch(places, places, pulls, forces, plan.pushes, own)
        kept[:] = places
        report(Advanced("epochs", plan.n_epochs - left, plan.n_epochs))
        return state._replace(left=left, done=not left)

    tiles.table.iterate(Epochs, lambda: Epochs(plan.n_epochs), step, shelves=[tiles.shelf(kept)])
    return kept


def place(
    backend: Backend, found: Neighbours, weights: Array, fitted: Array, plan: Schedule
) -> Array:
    """Each new row starts at its nearest fitted one, stays if it is a copy, and moves by itself."""
    xp, (count, k), nearest = backend.xp, weights.shape, found.ids[:, 0]
    links = Links(xp.arange(count * k) // k, found.ids.ravel(), weights.ravel())
    keys = _keys(nearest << 32 | weights[:, -1].copy().view(np.int32), plan.seed)
    pulls = _pulls(backend, links, keys, draws=math.ceil(math.log2(k)) + 1)
    pulls = pulls._replace(paces=pulls.paces * (found.costs[:, 0] > 0))
    places, forces = fitted[nearest], plan.forces(backend, pull=1.0)
    for left in range(plan.n_epochs, 0, -1):
        places = backend.umap.epoch(places, fitted, pulls, forces, plan.pushes, left)
    return places


def _keys(numbers: Array, seed: int) -> Array:
    salt = np.random.default_rng(seed).integers(1 << 63, dtype=np.uint64)
    return (hashed(numbers.view(np.uint64), salt) >> 32).astype(np.uint32)


def _pulls(backend: Backend, links: Links, keys: Array, draws: int | None = None) -> Pulls:
    """All rows draw as many links: by default, their mean weight. Lighter rows move slower."""
    xp = backend.xp
    offsets = xp.searchsorted(links.rows, xp.arange(len(keys) + 1))
    running = xp.pad((links.weights * WEIGHT_UNITS).astype(np.int64).cumsum(), (1, 0))
    before = running[offsets]
    draws = draws or max(1, math.ceil(int(before[-1]) / WEIGHT_UNITS / len(keys)))
    totals = xp.diff(before).astype(np.float32)
    marks = (running[1:] - before[links.rows]).astype(np.float32) / totals.clip(1)[links.rows]
    paces = (totals / (draws * WEIGHT_UNITS)).clip(0, 1)
    return Pulls(offsets, links.columns.astype(np.int32), marks * draws, paces, keys, draws)
