"""Small checks of a workflow's values. None prints a value that could be a credential."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from distgpu.runtime.memory import NoRoomError

_PLACED_ERRORS = (NoRoomError, ValueError, FileNotFoundError)


@contextmanager
def within(place: str | None, *keys: Any) -> Iterator[None]:
    """Say in which part of the workflow bad input was met. The keys lead there in the document."""
    try:
        yield
    except _PLACED_ERRORS as error:
        kind = next(kind for kind in _PLACED_ERRORS if isinstance(error, kind))
        placed: Any = kind(f"{place}: {error}" if place else str(error))
        placed.keys = [*keys, *keys_of(error)]
        raise placed.with_traceback(error.__traceback__) from None


def keys_of(error: Exception) -> list[Any]:
    """The keys that lead to a fault in the document.

    The last is a tuple of guesses: a Python call's message starts with the parameter's name.
    """
    words = ("data" if word == "X" else word for word in re.findall(r"\w+", str(error))[:4])
    return getattr(error, "keys", [tuple(words)])


def quote(name: object) -> str:
    """A name up to its first colon or sign, after which a mistyped key holds its value."""
    return repr(re.sub(r"(?s)([:=]).+", r"\1...", str(name))[:80])


def describe(value: object) -> str:
    """The kind of a value, in YAML's words."""
    kinds = {
        type(None): "nothing",
        bool: "true or false",
        int: "a number",
        float: "a number",
        str: "text" if isinstance(value, str) and value else "empty text",
        list: "a list",
        dict: "keys with values",
    }
    return kinds.get(type(value), f"an object of type {type(value).__name__}")


def require_known(kind: str, name: Any, known: Collection[str]) -> None:
    if isinstance(name, str) and name in known:
        return
    if close := get_close_matches(str(name).lower(), known, n=1):
        advice = f"Did you mean {close[0]}?"
    else:
        advice = f"Choose from: {', '.join(known)}." if known else "There is none."
    raise ValueError(f"unknown {kind} {quote(name)}. {advice}")


def require_mapping(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected keys with values, as in 'key: value', not {describe(value)}.")
    return value


def require_keys(
    value: object, known: Collection[str], required: Collection[str] = ()
) -> Mapping[str, Any]:
    mapping = require_mapping(value)
    for key in mapping:
        with within(None, key):
            require_known("key", key, known)
    for key in required:
        if mapping.get(key) is None:
            raise ValueError(f"{key} is missing. Give it a value.")
    return mapping


def require_spelt(mapping: Mapping[str, Any], key: str) -> None:
    """Suggest a key that is needed before the others can be known."""
    if key not in mapping:
        require_keys(
            {own: None for own in mapping if get_close_matches(str(own).lower(), [key])}, [key]
        )


def require_text(value: object, expected: str) -> str:
    if not isinstance(value, str) or not value:
        advice = " If that is its name, put it in quotes." if isinstance(value, int | float) else ""
        raise ValueError(f"expected {expected}, not {describe(value)}.{advice}")
    return value
