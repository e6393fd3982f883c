"""Paths and URLs as a workflow writes them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distgpu.formats.location import Location
from distgpu.workflow.checks import require_keys, require_mapping, require_text, within

PLACE_KEYS = ("path", "storage_options")


def read_path(value: object, folder: Path) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else require_text(value, "a path")
    text = text.removeprefix("file://")
    return text if "://" in text else str(folder / Path(text).expanduser())


def read_place(value: object, folder: Path) -> Location:
    """The location in a path or in `{path: ...}`."""
    if not isinstance(value, Mapping):
        return Location.of(read_path(value, folder))
    require_keys(value, PLACE_KEYS, required=["path"])
    with within(None, "path"):
        path = read_path(value["path"], folder)
    return Location.of(path, read_storage_options(value.get("storage_options")))


def read_storage_options(value: object) -> dict[str, Any]:
    with within("storage_options", "storage_options"):
        return dict(require_mapping(value or {}))
