"""Where a call is asked to save its result."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

Path: TypeAlias = str | os.PathLike[str] | None
StorageOptions: TypeAlias = dict[str, Any] | None


def check_output(out: Path, storage_options: StorageOptions) -> None:
    if out is None:
        if storage_options is not None:
            raise ValueError(
                "storage_options are for out, which is not given. Give an input's to distgpu.open."
            )
        return
    if not (isinstance(out, os.PathLike) or (isinstance(out, str) and out)):
        given = "an empty string" if isinstance(out, str) else type(out).__name__
        raise ValueError(f"out must be the path or URL to write to, not {given}.")
    if not isinstance(storage_options, Mapping | None):
        raise ValueError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    from distgpu.formats.saved import check_target

    check_target(out, storage_options=storage_options)


def require_outside(out: Path, checkpoint: Path) -> None:
    """Refuse a checkpoint inside `out` now, since the save would do so only after all the work."""
    if out is None or not checkpoint or not isinstance(checkpoint, str | os.PathLike):
        return
    from distgpu.formats.location import Location

    if (target := Location.of(out)).holds(Location.of(checkpoint)):
        raise ValueError(f"checkpoint must be outside out, since a save replaces all of {target}.")
