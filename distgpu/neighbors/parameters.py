"""Check the parameters that graphs and duplicates share."""

from numbers import Real


def checked_share(name: str, value: object) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) <= 1):
        raise ValueError(f"{name} must be a number above 0 and at most 1, not {value!r}.")
    return float(value)
