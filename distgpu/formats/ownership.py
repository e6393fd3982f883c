"""Which files at a path are distgpu's, and so may be replaced or removed."""

import os
import re
from pathlib import Path

from distgpu.formats.location import Location
from distgpu.formats.manifest import METADATA, ROOT, Manifest

SAVE_ID = "[0-9a-f]{32}"
STAGE_PREFIX = ".distgpu-"
_STAGED_FILE = rf"{re.escape(STAGE_PREFIX)}{SAVE_ID}(/.*)?"
# zarr-python leaves a .partial file when a worker dies in the middle of a chunk.
_CHUNK_FILE = r"c(\.\d+)+(\.[0-9a-f]{32}\.partial)?"
_ARRAY_FILE = rf"(/(zarr\.json|{_CHUNK_FILE}))?"


def is_staged(name: str) -> bool:
    """Whether a path inside a result belongs to the hidden subfolder of one save."""
    return re.fullmatch(_STAGED_FILE, name) is not None


def array_of(name: str) -> str:
    """The array that a path inside a result belongs to."""
    return ROOT if re.fullmatch(_CHUNK_FILE, name) else name.partition("/")[0]


def check_writable(target: Location) -> None:
    """Refuse a target at which no folder can be put."""
    fs, root = target.filesystem()
    fs.invalidate_cache()
    if fs.isfile(root):
        raise ValueError(f"{target} is a file, and a result is a folder. Choose another path.")
    if target.is_local:
        path = Path(root)
        parent = next((parent for parent in path.parents if parent.exists()), path)
        if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)) and parent.exists():
            raise ValueError(f"Cannot write {target}: {parent} is not a writable folder.")
        if os.path.ismount(root):
            raise ValueError(f"{target} is a mount point. Choose a folder inside it.")


def not_ours(target: Location, name: str) -> ValueError:
    return ValueError(
        f"{target} holds {name}, which distgpu did not write and will not overwrite "
        "or remove. Move it away or choose another path."
    )


def check_replaceable(target: Location) -> list[str]:
    """Refuse a target that holds anything but what saves left there, and list what it holds."""
    check_writable(target)
    suspect = None
    while True:
        manifest = Manifest.read(target)
        files = target.files()
        ours = [_STAGED_FILE]
        if manifest:
            ours.append(re.escape(METADATA))
            for name in [*manifest.arrays, *(manifest.replaces or [])]:
                ours.append(_CHUNK_FILE if name == ROOT else re.escape(name) + _ARRAY_FILE)
        is_ours = re.compile("|".join(ours)).fullmatch
        foreign = next((name for name in files if not is_ours(name)), None)
        if foreign is None:
            return files
        # Another save may have come between the manifest and the listing, so look twice. Between
        # its two renames there is no manifest at all, so look at that again too.
        if manifest or not Manifest.read(target):
            previous, suspect = suspect, (foreign, manifest and manifest.id)
            if suspect == previous:
                raise not_ours(target, foreign)
