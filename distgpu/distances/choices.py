"""Turn a metric's or a Gram kernel's name and parameters into its entry in the table."""

import math
from numbers import Real

import numpy as np

from distgpu.backend.metrics import (
    ALIASES,
    DISTANCES,
    GRAM_ALIASES,
    GRAM_KERNELS,
    Distance,
    Finish,
    Terms,
)
from distgpu.backend.precision import FLOAT32, precision_for
from distgpu.checks import require_choice

FLOAT32_SIZES = 1e-33, 1e33
"""Of a Gram kernel's parameters. The margin keeps a squared distance that matters in range too."""


def distance_for(metric: str, p: float) -> Distance:
    require_choice("metric", metric, [*DISTANCES, *ALIASES])
    distance = DISTANCES[ALIASES.get(metric, metric)]
    if metric != "minkowski":
        return distance
    if isinstance(p, bool) or not (isinstance(p, Real) and p > 0):
        raise ValueError(f"p must be a number above 0, or infinity, not {p!r}.")
    assert isinstance(distance.measure, Terms)
    return DISTANCES["euclidean"] if p == 2 else Distance(distance.measure._replace(norm=float(p)))


def gram_kernel_for(
    metric: str, width: int, gamma: float | None, degree: float, coef0: float, *stored: np.dtype
) -> tuple[Distance, Finish | None]:
    require_choice("metric", metric, [*GRAM_KERNELS, *GRAM_ALIASES])
    measure, function = GRAM_KERNELS[GRAM_ALIASES.get(metric, metric)]
    gamma = _number("gamma", 1 / width if gamma is None else gamma, least=0)
    numbers = gamma, _number("coef0", coef0), _number("degree", degree, least=0)
    if function is None:
        return Distance(measure), None
    if precision_for(*stored) == FLOAT32:
        for name, number in zip(Finish._fields[1:], numbers, strict=True):
            _require_float32_size(name, number)
    return Distance(measure), Finish(function, *numbers)


def _require_float32_size(name: str, number: float) -> None:
    least, most = FLOAT32_SIZES
    if number and not least <= abs(number) <= most:
        raise ValueError(
            f"In float32, {name} must be 0 or of a size from {least} to {most}, not {number!r}. "
            "Pass float64 rows."
        )


def _number(name: str, value: float, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not (
        isinstance(value, Real) and math.isfinite(value) and value >= least
    ):
        bound = "" if least == -math.inf else f" of {least} or more"
        raise ValueError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)
