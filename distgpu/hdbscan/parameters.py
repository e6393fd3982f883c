"""Check HDBSCAN's parameters, and turn them into a job's order."""

import math
from collections.abc import Mapping
from typing import Any

from distgpu.backend.metrics import Distance
from distgpu.checks import (
    require_choice,
    require_flag,
    require_integer,
    require_not_negative,
    require_number,
)
from distgpu.distances.choices import distance_for
from distgpu.hdbscan.jobs import Order
from distgpu.hdbscan.selection import Rule

NO_DISTANCES = "inner_product", "kl_divergence"
"""The one may be negative, and the other depends on its direction."""


def order_for(parameters: Mapping[str, Any]) -> Order:
    size, samples = parameters["min_cluster_size"], parameters["min_samples"]
    require_integer("min_cluster_size", size, 2)
    require_integer("min_samples", samples := size if samples is None else samples, 1)
    require_number("alpha", alpha := parameters["alpha"], above_zero=True)
    distance = _distance(parameters["metric"], parameters["metric_params"])
    return Order(int(size), int(samples), float(alpha), _rule(parameters), distance)


def require_distance(metric: str, owner: str = "metric") -> None:
    if metric in NO_DISTANCES:
        raise ValueError(f"{owner} is {metric}, and HDBSCAN needs a distance, such as cosine.")


def _distance(metric: str, options: Any) -> Distance | None:
    if options and (metric != "minkowski" or not isinstance(options, dict) or {*options} != {"p"}):
        raise ValueError(f"metric_params can only give minkowski its p, and is {options!r}.")
    if metric == "precomputed":
        return None
    distance = distance_for(metric, options["p"] if options else 2)
    require_distance(metric)
    return distance


def _rule(parameters: Mapping[str, Any]) -> Rule:
    method, most = parameters["cluster_selection_method"], parameters["max_cluster_size"]
    require_choice("cluster_selection_method", method, ("eom", "leaf"))
    if most is not None:
        require_integer("max_cluster_size", most, 1)
    require_flag("allow_single_cluster", allows_root := parameters["allow_single_cluster"])
    epsilon = parameters["cluster_selection_epsilon"]
    require_not_negative("cluster_selection_epsilon", epsilon)
    return Rule(method, float(epsilon), most or math.inf, bool(allows_root))
