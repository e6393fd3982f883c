"""Turn what `fit` is given into the source of a graph's weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distgpu.backend.precision import FLOAT64, precision_for
from distgpu.distances.choices import gram_kernel_for
from distgpu.neighbors.given import Given
from distgpu.runtime.inputs import Input
from distgpu.runtime.output import Path
from distgpu.spectral import sources
from distgpu.spectral.sources import Source

AFFINITIES = "nearest_neighbors", "rbf", "precomputed", "precomputed_nearest_neighbors"
USUAL_NEIGHBOURS = 2, 100
"""The range of the default, which is a tenth of the rows."""


def given_for(X: Any, affinity: str) -> Given:
    given = Given.of(X, takes_sparse=affinity != "rbf")
    if given.graph:
        if not affinity.endswith("nearest_neighbors"):
            raise ValueError(f"X is a graph, which cannot serve for affinity={affinity!r}.")
    elif affinity.startswith("precomputed"):
        given.require_square(f"affinity={affinity!r}")
    return given


def source_for(given: Given, parameters: Mapping[str, Any], checkpoint: Path) -> Source:
    """As `planned_source`, with the graph of nearest neighbours built if it is needed."""
    source, affinity = planned_source(given, parameters), parameters["affinity"]
    if not affinity.endswith("nearest_neighbors"):
        return source
    k = source.rows.shape[1]
    if not given.graph and affinity == "precomputed_nearest_neighbors":
        return sources.from_lists(given.least_entries(k + 1).ids, source.precision)
    found = given.neighbours(k, parameters["metric"], parameters["random_state"], checkpoint)
    return sources.from_lists(found.ids, source.precision)


def planned_source(given: Given, parameters: Mapping[str, Any]) -> Source:
    """A source for a memory plan: any lists of neighbours are only shaped like the real ones."""
    rows, affinity = given.rows, parameters["affinity"]
    if affinity == "precomputed":
        return sources.from_square(rows) if isinstance(rows, Input) else sources.from_sparse(rows)
    if isinstance(rows, Input) and affinity == "rbf":
        return sources.from_kernel(rows, gamma_for(parameters["gamma"], rows.shape[1]))
    usual = min(int(np.clip(rows.shape[0] // 10, *USUAL_NEIGHBOURS)), given.most_others + 1)
    count = int(parameters["n_neighbors"] or usual)
    given.require_others(count - 1, f"n_neighbors={count}")
    return sources.from_lists(given.planned_neighbours(count - 1).ids, precision_for(rows.dtype))


def gamma_for(gamma: float | None, width: int) -> float:
    _, finish = gram_kernel_for("rbf", width, gamma, 0, 0, FLOAT64.dtype)
    assert finish is not None
    return finish.gamma
