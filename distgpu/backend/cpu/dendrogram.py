"""From a spanning tree to a dendrogram, and from that to a tree of clusters.

Each step depends on the one before, so both backends run these on the host.
"""

import numpy as np

from distgpu.backend.cpu.device import compiled
from distgpu.backend.density import NESTED

Node = np.uint32
"""The loops wait on memory, and Numba need not check an index that has no sign."""
STAYS = ~Node(0)


@compiled
def point_away_from_first(pairs: np.ndarray) -> None:
    """Put first each edge's end that is nearer to row 0, by plucking the tree's leaves.

    A row keeps the XOR of its edges and that of its neighbours. A leaf has one of each.
    """
    rows = np.zeros((len(pairs) + 1, 3), Node)
    degrees, edges, neighbours = rows[:, 0], rows[:, 1], rows[:, 2]
    for edge in range(len(pairs)):
        for side in range(2):
            row = pairs[edge, side]
            degrees[row] += 1
            edges[row] ^= edge
            neighbours[row] ^= pairs[edge, 1 - side]
    for start in range(1, len(rows)):
        leaf = Node(start)
        while leaf and degrees[leaf] == 1:
            edge, stem = edges[leaf], neighbours[leaf]
            pairs[edge, 0], pairs[edge, 1] = stem, leaf
            degrees[leaf], degrees[stem] = 0, degrees[stem] - 1
            edges[stem] ^= edge
            neighbours[stem] ^= leaf
            leaf = stem


@compiled
def link(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two nodes that each edge joins into node `n + edge`, and the size of every node."""
    n_rows = len(pairs) + 1
    above, tops = np.arange(n_rows, dtype=Node), np.arange(n_rows, dtype=Node)
    children, sizes = np.empty((len(pairs), 2), Node), np.ones(2 * n_rows - 1, Node)
    for edge in range(len(pairs)):
        first, second = _leader(above, pairs[edge, 0]), _leader(above, pairs[edge, 1])
        left, right = tops[first], tops[second]
        children[edge, 0], children[edge, 1] = left, right
        sizes[n_rows + edge] = sizes[left] + sizes[right]
        larger, smaller = (first, second) if sizes[left] >= sizes[right] else (second, first)
        above[smaller], tops[larger] = larger, n_rows + edge
    return children, sizes


@compiled(inline="always")
def _leader(above: np.ndarray, row: int) -> int:
    """The row that stands for all those that have been joined to this one."""
    while above[row] != row:
        above[row] = above[above[row]]
        row = above[row]
    return row


@compiled
def condense(
    children: np.ndarray, sizes: np.ndarray, least_size: int, first_split: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Walk down the dendrogram, breadth first, and split a cluster where both parts are large.

    Returns each node's cluster, the edge at which it left that, and the edges that split.
    Split `s` makes clusters `2s + 1` and `2s + 2`. No edge before `first_split` makes any.
    """
    n_rows, n_splits, queued = len(children) + 1, 0, 1
    clusters, exits = np.zeros(len(sizes), Node), np.zeros(len(sizes), Node)
    queue, splits = np.zeros(n_rows - 1, Node), np.zeros(n_rows // 2, np.int64)
    queue[0], exits[-1] = n_rows - 2, STAYS
    for turn in range(n_rows - 1):
        edge = queue[turn]
        node, smaller = n_rows + edge, min(sizes[children[edge, 0]], sizes[children[edge, 1]])
        is_split = smaller >= least_size and edge >= first_split
        for side in range(2):
            child = children[edge, side]
            clusters[child] = 2 * n_splits + 1 + side if is_split else clusters[node]
            leaves_here = exits[node] == STAYS and sizes[child] < least_size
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
