"""The condensed tree, on the host.

Levels are distances, the inverses of the papers' lambdas. So equal rows need no infinity, and the
shares that are taken of them hold at any scale.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from distgpu.backend.cpu.dendrogram import condense, link
from distgpu.backend.density import Exits, share


class Hierarchy(NamedTuple):
    """Cluster 0 has all the rows. Parents come before children, and siblings side by side."""

    parents: np.ndarray
    sizes: np.ndarray
    births: np.ndarray
    deaths: np.ndarray
    """The distance below which a cluster is apart, and that at which it splits or is gone."""


def condensed(pairs: np.ndarray, heights: np.ndarray, least_size: int) -> tuple[Hierarchy, Exits]:
    """From a spanning tree, lightest edge first. Rows at distance 0 are never split."""
    n_rows, (children, sizes) = len(pairs) + 1, link(pairs)
    first_split = int(np.searchsorted(heights, 0, "right"))
    clusters, exit_edges, splits = condense(children, sizes, least_size, first_split)
    exits = Exits(clusters[:n_rows].astype(np.int32), heights[exit_edges[:n_rows]])
    parents = np.append(-1, clusters[n_rows + splits].repeat(2))
    births = np.append(np.inf, heights[splits].repeat(2)).astype(heights.dtype)
    deaths = np.full_like(births, np.inf)
    np.minimum.at(deaths, *exits)
    deaths[parents[1:]] = births[1:]
    return Hierarchy(parents, np.append(n_rows, sizes[children[splits]]), births, deaths), exits


def lambdas(levels: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / levels.astype(float)


def stabilities(tree: Hierarchy, exits: Exits) -> np.ndarray:
    """Each cluster's sum, over its rows, of the lambdas that they spend in it."""
    born, count = lambdas(tree.births), len(tree.parents)
    of_rows = np.bincount(exits.clusters, lambdas(exits.levels) - born[exits.clusters], count)
    passed_on = (born - born[tree.parents]) * tree.sizes
    return of_rows + np.bincount(tree.parents[1:], passed_on[1:], count)


def outlier_scores(tree: Hierarchy, exits: Exits) -> np.ndarray:
    """GLOSH: how far a row's lambda falls short of the highest in or under its last cluster."""
    deepest, parents = tree.deaths.tolist(), tree.parents.tolist()
    for cluster in range(len(parents) - 1, 0, -1):
        deepest[parents[cluster]] = min(deepest[parents[cluster]], deepest[cluster])
    return 1 - share(np, np.array(deepest, tree.deaths.dtype)[exits.clusters], exits.levels)


def cut(edges: np.ndarray, level: float, least_size: int) -> np.ndarray:
    """Label the parts of a spanning tree that hold together below a level, or -1 if small."""
    n_rows, (starts, ends) = len(edges) + 1, edges[edges[:, 2] < level, :2].T.astype(np.int64)
    links = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(n_rows, n_rows))
    _, parts = connected_components(links, directed=False)
    is_large = np.bincount(parts) >= least_size
    return np.where(is_large, is_large.cumsum() - 1, -1).astype(np.int32)[parts]


def as_records(tree: Hierarchy, exits: Exits) -> np.ndarray:
    """In the hdbscan package's layout, where clusters are numbered on from the rows."""
    n_rows, count = len(exits.levels), len(tree.parents)
    columns = {
        "parent": n_rows + np.append(exits.clusters, tree.parents[1:]),
        "child": np.append(np.arange(n_rows), n_rows + np.arange(1, count)),
        "lambda_val": lambdas(np.append(exits.levels, tree.births[1:])),
        "child_size": np.append(np.ones(n_rows, np.int64), tree.sizes[1:]),
    }
    records = np.empty(n_rows + count - 1, [(name, own.dtype) for name, own in columns.items()])
    for name, own in columns.items():
        records[name] = own
    return records[np.lexsort((records["lambda_val"], records["parent"]))]
