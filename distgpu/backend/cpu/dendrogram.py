"""From a spanning tree to a dendrogram, and from that to a tree of clusters.

Each step depends on the one before, so both backends run these on the host.
"""

import numpy as np

from distgpu.backend.cpu.device import compiled
from distgpu.backend.density import NESTED


@compiled
def point_away_from_first(pairs: np.ndarray) -> None:
    """Put first each edge's end that is nearer to row 0, by plucking the tree's leaves."""
    degrees, left = np.zeros(len(pairs) + 1, np.int64), np.zeros(len(pairs) + 1, np.int64)
    for edge in range(len(pairs)):
        for row in pairs[edge, 0], pairs[edge, 1]:
            degrees[row] += 1
            left[row] ^= edge  # which comes to a leaf's one edge
    for start in range(1, len(degrees)):
        leaf = start
        while leaf and degrees[leaf] == 1:
            edge = left[leaf]
            stem = pairs[edge, 0] + pairs[edge, 1] - leaf
            pairs[edge, 0], pairs[edge, 1] = stem, leaf
            degrees[leaf], degrees[stem], left[stem] = 0, degrees[stem] - 1, left[stem] ^ edge
            leaf = stem


@compiled
def link(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two nodes that each edge joins into node `n + edge`, and the size of every node."""
    n_rows = len(pairs) + 1
    above, sizes = np.arange(2 * n_rows - 1), np.ones(2 * n_rows - 1, np.int64)
    children = np.empty((len(pairs), 2), np.int64)
    for edge in range(len(pairs)):
        for side in range(2):
            node = pairs[edge, side]
            while above[node] != node:
                above[node] = above[above[node]]
                node = above[node]
            children[edge, side], above[node] = node, n_rows + edge
        sizes[n_rows + edge] = sizes[children[edge, 0]] + sizes[children[edge, 1]]
    return children, sizes


@compiled
def condense(
    children: np.ndarray, sizes: np.ndarray, least_size: int, first_split: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Walk down the dendrogram, breadth first, and split a cluster where both parts are large.

    Returns each node's cluster, the edge at which it left that (or -1), and the edges that split.
    Split `s` makes clusters `2s + 1` and `2s + 2`. No edge before `first_split` makes any.
    """
    n_rows, n_splits, queued = len(children) + 1, 0, 1
    clusters, exits = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    queue, splits = np.zeros(n_rows - 1, np.int64), np.zeros(n_rows // 2, np.int64)
    queue[0], exits[-1] = n_rows - 2, -1
    for turn in range(n_rows - 1):
        edge = queue[turn]
        node, smaller = n_rows + edge, min(sizes[children[edge, 0]], sizes[children[edge, 1]])
        is_split = smaller >= least_size and edge >= first_split
        for side in range(2):
            child = children[edge, side]
            clusters[child] = 2 * n_splits + 1 + side if is_split else clusters[node]
            leaves_here = exits[node] < 0 and sizes[child] < least_size
            exits[child] = edge if leaves_here else exits[node]
            if child >= n_rows:
                queue[queued], queued = child - n_rows, queued + 1
        if is_split:
            splits[n_splits], n_splits = edge, n_splits + 1
    return clusters, exits, splits[:n_splits]


@compiled
def parting_levels(parents: np.ndarray, births: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each cluster and each chosen one, the birth of the first's branch away from the other."""
    holds = np.zeros((len(parents), len(chosen)), np.bool_)
    for column, cluster in enumerate(chosen):
        while cluster:
            holds[cluster, column], cluster = True, parents[cluster]
    holds[0] = True
    levels = np.full(holds.shape, NESTED, births.dtype)
    for cluster in range(1, len(parents)):
        parent = parents[cluster]
        for column in range(len(chosen)):
            parts_here = holds[parent, column] and not holds[cluster, column]
            levels[cluster, column] = births[cluster] if parts_here else levels[parent, column]
    return levels
