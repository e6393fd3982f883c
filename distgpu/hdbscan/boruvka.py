"""The exact minimum spanning tree of a complete graph, of which only a few edges are known.

Each row has some known edges, and a floor: none of its other edges that leave its component is
lighter. A component's lightest known edge is proven once no floor of its rows is below it. Proven
components join their neighbours, as in Boruvka's method. When none is, the rows whose floors are
too low search for their lightest edge. Of equal edges the lowest number wins, so there is no cycle.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from distgpu.backend.density import Edges
from distgpu.backend.protocol import Array, Backend

Finder: TypeAlias = Callable[[Array, Array], tuple[Array, Edges]]
"""From some rows and every row's component: one or more of those rows, and the lightest edge that
leaves the component from each. It weighs infinity if there is none."""


class Forest(NamedTuple):
    ends: Array
    weights: Array
    """The known `Edges`. The last column holds what a row's latest search found."""
    floors: Array
    components: Array
    """Numbered from 0, as int32."""
    pairs: Array
    heights: Array
    """The ends and the weights of the edges that have been taken."""
    cores: Array
    """The core distances, which a `Finder` needs again after a snapshot."""
    unproven: int = 0
    """How many of the tree's edges were missing at the first search."""
    done: bool = False

    @classmethod
    def of_single_rows(
        cls, backend: Backend, edges: Edges, floors: Array, cores: Array
    ) -> "Forest":
        xp, real = backend.xp, floors.dtype
        rows = xp.arange(len(floors), dtype=np.int32)
        ends = xp.concatenate([edges.ends, rows[:, None]], axis=1)
        weights = xp.concatenate([edges.weights, floors[:, None]], axis=1)
        taken = xp.empty((0, 2), np.int32), xp.empty(0, real)
        return cls(ends, weights, floors, rows, *taken, cores)

    @property
    def n_components(self) -> int:
        return len(self.floors) - len(self.pairs)


def grow(backend: Backend, find: Finder, forest: Forest) -> Forest:
    """One round: join the proven components, or else search."""
    xp, edges, components = backend.xp, Edges(forest.ends, forest.weights), forest.components
    numbers = backend.density.lightest_edges(edges, components, forest.n_components)
    has_edge, numbers = numbers < edges.ends.size, numbers % edges.ends.size
    weights = xp.where(has_edge, edges.weights.ravel()[numbers], np.inf)
    doubtful = xp.flatnonzero(forest.floors < weights[components])
    is_proven = weights < np.inf
    is_proven[components[doubtful]] = False
    if is_proven.any():
        rows = (numbers // edges.ends.shape[1]).astype(np.int32)
        pairs = xp.stack([rows, edges.ends.ravel()[numbers]], axis=1)
        return _joined(backend, forest, pairs, weights, is_proven)

    # The others will find the edges of the largest component, which would cost the most.
    largest = int(backend.count_labels(components, forest.n_components).argmax())
    doubtful = doubtful[components[doubtful] != largest]
    forest = forest._replace(unproven=forest.unproven or forest.n_components - 1)
    if not len(doubtful):
        return _joined_at_infinity(backend, forest, largest)
    rows, found = find(doubtful, components)
    ends, weights, floors = forest.ends.copy(), forest.weights.copy(), forest.floors.copy()
    ends[rows, -1], weights[rows, -1], floors[rows] = found.ends, found.weights, found.weights
    return forest._replace(ends=ends, weights=weights, floors=floors)


def _joined(
    backend: Backend, forest: Forest, pairs: Array, weights: Array, is_proven: Array
) -> Forest:
    """Each proven component points across its edge. Of two that chose each other, one stays."""
    xp, sides = backend.xp, forest.components[pairs]
    own = xp.arange(len(pairs), dtype=np.int32)
    targets = xp.where(is_proven, sides[:, 0] ^ sides[:, 1] ^ own, own)
    stays = (targets[targets] == own) & (own <= targets)
    targets, joining = xp.where(stays, own, targets), xp.flatnonzero(~stays)
    while not stays[targets := targets[targets]].all():
        pass
    return forest._replace(
        components=(xp.cumsum(stays, dtype=np.int32) - 1)[targets][forest.components],
        pairs=xp.concatenate([forest.pairs, pairs[joining]]),
        heights=xp.concatenate([forest.heights, weights[joining]]),
        done=len(joining) == len(pairs) - 1,
    )


def _joined_at_infinity(backend: Backend, forest: Forest, largest: int) -> Forest:
    """All join the largest, so that small ones cannot add up to a cluster."""
    xp = backend.xp
    firsts = xp.unique(forest.components, return_index=True)[1].astype(np.int32)
    pairs = xp.stack([firsts, xp.broadcast_to(firsts[largest], firsts.shape)], axis=1)
    weights = xp.full(len(pairs), np.inf, forest.heights.dtype)
    return _joined(backend, forest, pairs, weights, xp.arange(len(pairs)) != largest)
