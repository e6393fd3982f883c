"""Where a workflow's jobs keep their snapshots, until all its steps have succeeded."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from distgpu.formats.location import Location
from distgpu.formats.saved import remove_results

FOLDER = ".checkpoints"  # No step's name starts with a dot.


def checkpoint_folder(output: Location, step: str) -> Location:
    return output / FOLDER / step


def remove_checkpoints(folders: Iterable[Location]) -> None:
    """Remove them all. Another run on this output still has its snapshot in memory, and goes on."""
    for folder in folders:
        try:
            remove_results(folder)
        except Exception as error:  # The results are saved, whatever happens here.
            warnings.warn(f"Could not remove the checkpoints in {folder}: {error}", stacklevel=1)
        if folder.is_local:
            with suppress(OSError):
                Path(folder.url).parent.rmdir()
