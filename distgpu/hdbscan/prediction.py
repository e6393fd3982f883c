"""The jobs that give rows their labels or memberships in a fitted tree, a block at a time."""

import math
from typing import NamedTuple, TypeVar

import numpy as np

from distgpu.backend.density import Exits, Partings
from distgpu.backend.metrics import EUCLIDEAN, Distance
from distgpu.backend.precision import Precision, precision_for
from distgpu.backend.protocol import Array, Backend
from distgpu.backend.selection import PAIR_BYTES
from distgpu.distances import views
from distgpu.distances.knn import SEARCH_BYTES
from distgpu.distances.neighbours import Search
from distgpu.distances.pairwise import compared
from distgpu.hdbscan.reachability import Reachability
from distgpu.hdbscan.selection import Selection
from distgpu.runtime.block import Block
from distgpu.runtime.inputs import Input
from distgpu.runtime.job import Job
from distgpu.runtime.results import mapping_work
from distgpu.runtime.settings import memory_limit
from distgpu.runtime.shelves import runs

Arrays = TypeVar("Arrays", Exits, Partings, Selection)

ROW_MODEL_BYTES = 64
"""What the tree takes for each fitted row."""
EXEMPLAR_COPIES, CLUSTER_COPIES = 3, 10
"""How many copies memberships take of a row's distances to the exemplars and to the clusters."""


class Space(NamedTuple):
    """How rows are compared. `room` never changes a result."""

    distance: Distance
    precision: Precision
    room: int

    @classmethod
    def of(cls, distance: Distance, rows: Input, model: Input) -> "Space":
        pairs = model.shape[0] * (rows.shape[0] + rows.shape[1])
        room = min(SEARCH_BYTES, memory_limit() / 4, 2 * PAIR_BYTES * pairs)
        return cls(distance, precision_for(rows.dtype, model.dtype), int(room))

    def viewed(self, block: Block) -> Array:
        values = block.rows.values
        return views.viewed(block.backend, values, self.distance, self.precision, block.origin)

    def whole(self, model: Input) -> Array:
        return views.whole(model, self.distance, self.precision)

    def job(
        self, rows: Input, model: Input, min_samples: int, results: tuple[np.dtype, ...]
    ) -> Job:
        """Each row meets all the model's."""
        real, lists = self.precision.dtype, 4 * PAIR_BYTES * min_samples
        work = mapping_work(model, real, results, "neighbours")
        copies = 2 + views.COPIES + math.ceil(lists / (rows.shape[1] * real.itemsize))
        size = 3 * work.model_bytes + ROW_MODEL_BYTES * model.shape[0] + self.room
        work = work._replace(model_bytes=size, row_copies=copies)
        return Job(rows, EUCLIDEAN, self.precision, work)


class Placing(NamedTuple):
    """Finds where new rows would be in the tree. Its arrays are on the host."""

    space: Space
    min_samples: int
    inner_distances: np.ndarray
    """The fitted rows' core distances with one sample fewer, since a new row counts as one."""
    exits: Exits

    def attach(self, block: Block, fitted: Array) -> tuple[Exits, Array]:
        """The exits of the fitted rows that new ones reach first, and at what level they do."""
        backend, (distance, precision, room) = block.backend, self.space
        k = min(max(2 * (self.min_samples - 1), 1), len(fitted))
        search = Search(distance.measure, k, precision, room)
        lists = search.best(backend, self.space.viewed(block), fitted)
        reachability = Reachability(backend, backend.asarray(self.inner_distances), 1.0)
        weights = reachability.weights(lists.costs[:, self.min_samples - 1], lists)
        first = backend.xp.arange(len(block)), weights.argmin(axis=1)
        reached = lists.ids[first]
        return Exits(*(own[reached] for own in _on(backend, self.exits))), weights[first]


class Blending(NamedTuple):
    """Gives rows their memberships. Its arrays are on the host."""

    space: Space
    partings: Partings
    offsets: np.ndarray
    """Where each cluster's exemplars start."""

    def job(self, rows: Input, model: Input, min_samples: int) -> Job:
        result = np.dtype((self.space.precision.dtype, (len(self.offsets) - 1,)))
        job, held = self.space.job(rows, model, min_samples, (result,)), self.partings.levels.nbytes
        return job._replace(work=job.work._replace(model_bytes=job.work.model_bytes + held))

    def blend(self, block: Block, exemplars: Array, exits: Exits, are_new: bool) -> Array:
        backend, (distance, precision, room) = block.backend, self.space
        values, count = self.space.viewed(block), len(self.offsets) - 1
        partings, offsets = _on(backend, self.partings), backend.asarray(self.offsets)
        out = backend.xp.empty((len(values), count), precision.dtype)
        row_bytes = (EXEMPLAR_COPIES * len(exemplars) + CLUSTER_COPIES * count) * out.itemsize
        for run in runs(range(len(values)), max(1, room // row_bytes)):
            own = slice(run.start, run.stop)
            distances = compared(backend, values[own], exemplars, distance.measure, precision)
            nearest = backend.density.least_in_runs(distances, offsets)
            own_exits = Exits(exits.clusters[own], exits.levels[own])
            out[own] = backend.density.memberships(partings, own_exits, nearest, are_new)
        return out


def label_new(
    placing: Placing, selection: Selection, block: Block, fitted: Array
) -> tuple[Array, Array]:
    reached, levels = placing.attach(block, fitted)
    return _on(block.backend, selection).label(block.backend.xp, Exits(reached.clusters, levels))


def blend_new(
    placing: Placing, blending: Blending, exemplars: np.ndarray, block: Block, fitted: Array
) -> tuple[Array]:
    """A new row leaves the tree with the row that it reaches, or before it."""
    backend, (reached, levels) = block.backend, placing.attach(block, fitted)
    exits = Exits(reached.clusters, backend.xp.maximum(reached.levels, levels))
    return (blending.blend(block, fitted[backend.asarray(exemplars)], exits, are_new=True),)


def blend_fitted(exits: Exits, blending: Blending, block: Block, exemplars: Array) -> tuple[Array]:
    own = Exits(*(array[block.start : block.start + len(block)] for array in exits))
    return (blending.blend(block, exemplars, _on(block.backend, own), are_new=False),)


def _on(backend: Backend, arrays: Arrays) -> Arrays:
    return type(arrays)(*map(backend.asarray, arrays))
