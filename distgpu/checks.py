"""Checks of single parameters. Each raises a ValueError that names the parameter."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

Seed: TypeAlias = int | np.random.RandomState | None


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be true or false, not {value!r}.")


def require_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if not (is_number(value) and isinstance(value, Integral) and least <= int(value) <= most):
        allowed = f"of {least} or more" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}.")


def require_number(
    name: str, value: Any, least: float = 0, most: float = 1e30, above_zero: bool = False
) -> None:
    if not (is_number(value) and least <= value <= most) or (above_zero and not value):
        lowest = "above 0 and up" if above_zero else f"from {least:g}"
        raise ValueError(f"{name} must be a number {lowest} to {most:g}, not {value!r}.")


def require_not_negative(name: str, value: Any) -> None:
    if not (is_number(value) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number of 0 or more, not {value!r}.")


def checked_share(name: str, value: Any) -> float:
    if not (is_number(value) and 0 < value <= 1):
        raise ValueError(f"{name} must be a number above 0 and at most 1, not {value!r}.")
    return float(value)


def require_seed(random_state: Seed) -> None:
    if not isinstance(random_state, np.random.RandomState | None):
        require_integer("random_state", random_state, 0)


def seed_for(random_state: Seed) -> int:
    """An integer is its own seed. As in scikit-learn, None draws from NumPy's global state."""
    require_seed(random_state)
    if isinstance(random_state, np.random.RandomState | None):
        return int((random_state or np.random).randint(2**31))
    return int(random_state)
