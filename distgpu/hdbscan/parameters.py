"""Check HDBSCAN's parameters, and turn them into a job's order."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from distgpu.backend.metrics import Distance
from distgpu.checks import require_choice, require_integer
from distgpu.distances.choices import distance_for
from distgpu.hdbscan.jobs import Order
from distgpu.hdbscan.selection import Rule

NO_DISTANCES = "inner_product", "kl_divergence"
"""The one may be negative, and the other depends on its direction."""


def order_for(parameters: Mapping[str, Any]) -> Order:
    size, samples = parameters["min_cluster_size"], parameters["min_samples"]
    require_integer("min_cluster_size", size, 2)
    require_integer("min_samples", samples := size if samples is None else samples, 1)
    if (alpha := checked_size("alpha", parameters["alpha"])) == 0:
        raise ValueError("alpha must be above 0.")
    distance = _distance(parameters["metric"], parameters["metric_params"])
    return Order(int(size), int(samples), alpha, _rule(parameters), distance)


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
    if not isinstance(allows_root := parameters["allow_single_cluster"], bool | np.bool_):
        raise ValueError(f"allow_single_cluster must be True or False, not {allows_root!r}.")
    epsilon = checked_size("cluster_selection_epsilon", parameters["cluster_selection_epsilon"])
    return Rule(method, epsilon, most or math.inf, bool(allows_root))


def checked_size(name: str, value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number of 0 or more, not {value!r}.")
    return float(value)
