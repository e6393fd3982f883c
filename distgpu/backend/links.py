"""The links of a graph index, as a search reads them."""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""As in the protocol, which imports this file."""


class Links(NamedTuple):
    """Lists of int32 row numbers. One that is not full ends in -1."""

    base: Array
    """Each row's list on level 0."""
    upper: Array
    places: Array
    """A row's lists on levels 1, 2 and so on are those of `upper` from its place on."""
    entry: int
    top: int
    """The row at which a search starts, and its level, which is the highest."""
