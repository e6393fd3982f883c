"""Check `KMeans`'s parameters, and turn them into the options of one fit."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from distgpu.backend.arrays import to_host
from distgpu.backend.precision import precision_for
from distgpu.backend.protocol import MAX_CLUSTERS
from distgpu.checks import (
    require_choice,
    require_flag,
    require_integer,
    require_not_negative,
    require_seed,
    seed_for,
)
from distgpu.kmeans.lloyd import Options
from distgpu.runtime.inputs import Home, Input, as_input

SEEDINGS = ("k-means++", "random")


def check_parameters(given: Mapping[str, Any], n_rows: int | None) -> None:
    require_choice("metric", given["metric"], ("euclidean", "cosine"))
    require_integer("n_clusters", given["n_clusters"], 1, MAX_CLUSTERS)
    require_integer("max_iter", given["max_iter"], 1)
    if given["n_init"] != "auto":
        require_integer("n_init", given["n_init"], 1)
    require_seed(given["random_state"])
    require_not_negative("tol", given["tol"])
    require_flag("balanced", given["balanced"])
    if callable(init := given["init"]) or init is None:
        raise ValueError(f"init must be {', '.join(SEEDINGS)} or centres, not {init!r}.")
    if n_rows is not None and given["n_clusters"] > n_rows:
        raise ValueError(
            f"n_clusters={given['n_clusters']} is more than the rows of X (n_samples={n_rows}). "
            "Ask for at most as many clusters as rows."
        )


def options_for(given: Mapping[str, Any], rows: Input) -> Options:
    check_parameters(given, rows.shape[0])
    n_clusters, init, n_init = int(given["n_clusters"]), given["init"], given["n_init"]
    if not (isinstance(init, str) and init in SEEDINGS):
        init, n_init = _given_centres(init, n_clusters, rows), 1
    elif n_init == "auto":
        n_init = 10 if init == "random" else 1
    limits = int(given["max_iter"]), float(given["tol"]), bool(given["balanced"])
    return Options(n_clusters, init, int(n_init), *limits, seed_for(given["random_state"]))


def _given_centres(init: Any, n_clusters: int, rows: Input) -> np.ndarray:
    try:
        given = as_input(init, "init")
    except (FileNotFoundError, ValueError) as error:
        if not isinstance(init, str):
            raise
        raise ValueError(f"init must be {', '.join(SEEDINGS)} or centres: {error}") from None
    if given.shape != (shape := (n_clusters, rows.shape[1])):
        raise ValueError(f"init has shape {given.shape}, but n_clusters and X need {shape}.")
    dtype, is_callers = precision_for(rows.dtype).dtype, given.home is Home.HOST
    with np.errstate(over="ignore"):
        centres = to_host(given.in_memory()).astype(dtype, order="C", copy=is_callers)
    if not (finite := np.isfinite(centres).all(axis=1)).all():
        given.origin().refuse(int(finite.argmin()), "NaN or infinity")
    return centres


def as_weights(sample_weight: Any, rows: Input) -> Input | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.broadcast_to(float(sample_weight), rows.shape[0])
    weights = as_input(sample_weight, "sample_weight", ndim=1)
    if weights.shape[0] != rows.shape[0]:
        raise ValueError(
            f"sample_weight has {weights.shape[0]} values, but X has {rows.shape[0]} rows. "
            "Give one weight for each row."
        )
    return weights
