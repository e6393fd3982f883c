"""Paths and URLs as a workflow writes them."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from distgpu.formats.location import Location
from distgpu.workflow.checks import require_keys, require_mapping, require_text, within

PLACE_KEYS = ("path", "storage_options")


def read_path(value: object, folder: Path) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else require_text(value, "a path")
    text = text.removeprefix("file://")
    return text if "://" in text else str(folder / Path(text).expanduser())


def read_place(
    value: object, folder: Path, keys: Collection[str] = PLACE_KEYS
) -> tuple[Location, dict[str, Any]]:
    """The location in a path or in `{path: ...}`, and the values of any further `keys`."""
    if not isinstance(value, Mapping):
        return Location.of(read_path(value, folder)), {}
    options = dict(require_keys(value, keys, required=["path"]))
    with within(None, "path"):
        path = read_path(options.pop("path"), folder)
    with within("storage_options", "storage_options"):
        storage_options = dict(require_mapping(options.pop("storage_options", None) or {}))
    return Location.of(path, storage_options), options


def contains(outer: Location, inner: Location) -> bool:
    """Whether `inner` is `outer` or lies in it, also through a chained URL such as a cache."""
    return _last_link(inner).startswith(_last_link(outer))


def _last_link(location: Location) -> str:
    link = location if location.is_local else Location.of(location.url.rpartition("::")[2])
    return f"{link}/"
