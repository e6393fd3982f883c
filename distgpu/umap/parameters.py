"""Check `UMAP`'s parameters, and turn them into the options of one fit."""

import math
from collections.abc import Mapping
from typing import Any

from distgpu.backend.metrics import ALIASES, DISTANCES, INNER_PRODUCT
from distgpu.checks import require_choice, require_integer, require_number, require_seed
from distgpu.umap.fuzzy import Weighting
from distgpu.umap.layout import Schedule, curve_for

STARTS = "auto", "spectral", "tswspectral", "random"
METRICS = [name for name in (*DISTANCES, *ALIASES) if name != INNER_PRODUCT.name]
FARTHEST = {"correlation": 2.0, "cosine": 2.0, "hellinger": 1.0, "jaccard": 1.0, "dice": 1.0}
"""Rows that are so far apart have nothing in common."""
MOST_COMPONENTS, MOST_PUSHES, LARGEST = 4096, 1000, 1e6
FEW_ROWS, EPOCHS_FOR_FEW, EPOCHS_FOR_MANY, PLACING_EPOCHS = 10_000, 500, 200, 100
ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "metric_kwds": (None, {}),
    "target_metric_kwds": (None, {}),
    "output_metric": ("euclidean",),
    "output_metric_kwds": (None, {}),
    "transform_mode": ("embedding",),
    "unique": (False,),
    "densmap": (False,),
    "output_dens": (False,),
    "compatibility_layout": (None, True),
    "optimizer": (None, "compatibility"),
}


def check_parameters(given: Mapping[str, Any]) -> None:
    for name, values in ONLY_VALUES.items():
        if given[name] not in values:
            raise ValueError(f"{name}={given[name]!r} is not supported. Leave it out.")
    require_choice("metric", given["metric"], [*METRICS, "precomputed"])
    require_choice("target_metric", given["target_metric"], ["categorical", *METRICS])
    require_integer("n_neighbors", given["n_neighbors"], 2)
    require_integer("n_components", given["n_components"], 1, MOST_COMPONENTS)
    require_integer("negative_sample_rate", given["negative_sample_rate"], 0, MOST_PUSHES)
    require_integer("transform_seed", given["transform_seed"], 0)
    require_seed(given["random_state"])
    if given["n_epochs"] is not None:
        require_integer("n_epochs", given["n_epochs"], 0)
    if given["target_n_neighbors"] != -1:
        require_integer("target_n_neighbors", given["target_n_neighbors"], 2)
    if given["init"] is None or isinstance(given["init"], str):
        require_choice("init", given["init"], STARTS)
    for name in "learning_rate", "repulsion_strength", "local_connectivity":
        require_number(name, given[name], most=LARGEST)
    for name in "set_op_mix_ratio", "target_weight":
        require_number(name, given[name], most=1)
    require_number("spread", given["spread"], above_zero=True)
    require_number("min_dist", given["min_dist"], most=given["spread"])
    if not (isinstance(lists := given["precomputed_knn"], tuple | list) and len(lists) in (2, 3)):
        raise ValueError("precomputed_knn must be (indices, distances). Or pass a graph as X.")
    if (given["a"] is None) != (given["b"] is None):
        raise ValueError("a and b go together. Give both, or min_dist and spread instead.")
    for name, most in ("a", LARGEST), ("b", LARGEST), ("disconnection_distance", math.inf):
        if given[name] is not None:
            require_number(name, given[name], most=most, above_zero=True)


def weighting_for(given: Mapping[str, Any], metric: str) -> Weighting:
    cutoff = given["disconnection_distance"] or FARTHEST.get(metric, math.inf)
    numbers = given["local_connectivity"], cutoff, given["set_op_mix_ratio"], given["target_weight"]
    return Weighting(*map(float, numbers))


def epochs_for(given: Mapping[str, Any], n_rows: int) -> int:
    usual = EPOCHS_FOR_FEW if n_rows <= FEW_ROWS else EPOCHS_FOR_MANY
    return usual if given["n_epochs"] is None else int(given["n_epochs"])


def schedule_for(given: Mapping[str, Any], n_rows: int) -> Schedule:
    if given["a"] is None:
        a, b = curve_for(float(given["spread"]), float(given["min_dist"]))
    else:
        a, b = float(given["a"]), float(given["b"])
    return Schedule(
        a,
        b,
        repulsion=float(given["repulsion_strength"]),
        pushes=int(given["negative_sample_rate"]),
        learning_rate=float(given["learning_rate"]),
        n_epochs=epochs_for(given, n_rows),
        seed=given["random_state"],
    )


def placing_schedule(given: Mapping[str, Any]) -> Schedule:
    """Shorter and gentler than the fit's, and the same for any number of new rows."""
    fit = schedule_for(given, 0)
    return fit._replace(
        learning_rate=fit.learning_rate / 4,
        n_epochs=PLACING_EPOCHS if given["n_epochs"] is None else fit.n_epochs // 3,
        seed=int(given["transform_seed"]),
    )
