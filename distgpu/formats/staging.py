"""Put a finished result in place, whole or not at all, and only over what distgpu wrote."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from distgpu.formats.location import Location
from distgpu.formats.manifest import METADATA, Manifest

_STAGE_PREFIX = ".distgpu-"
_STAGED_FILE = rf"{re.escape(_STAGE_PREFIX)}[0-9a-f]{{32}}(/.*)?"
# zarr-python leaves a .partial file when a worker dies in the middle of a chunk.
_ARRAY_FILE = r"(/(zarr\.json|c(\.\d+)*(\.[0-9a-f]{32}\.partial)?))?"
_PARALLEL_REQUESTS = 32


def check_replaceable(target: Location) -> Manifest | None:
    """Refuse a target that holds anything but an earlier result, and return that result."""
    fs, root = target.filesystem()
    fs.invalidate_cache()
    if fs.isfile(root):
        raise ValueError(f"{target} is a file, and a result is a folder. Choose another path.")
    if target.is_local:
        parent = _existing_parent(target)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise ValueError(f"Cannot write {target}: {parent} is not a writable folder.")
        if os.path.ismount(root):
            raise ValueError(f"{target} is a mount point. Choose a folder inside it.")
    earlier = Manifest.read(target)
    ours = [_STAGED_FILE]
    if earlier:
        ours += [re.escape(METADATA), *(re.escape(n) + _ARRAY_FILE for n in _names(earlier))]
    is_ours = re.compile("|".join(ours)).fullmatch
    for name in list_files(target, with_folders=target.is_local):
        if not is_ours(name):
            raise ValueError(
                f"{target} holds {name}, which distgpu did not write and will not overwrite. "
                "Move it away or choose another path."
            )
    return earlier


def stage_for(target: Location, result_id: str) -> Location:
    """The hidden folder in which a result is written."""
    name = _STAGE_PREFIX + result_id
    return Location.of(_existing_parent(target) / name) if target.is_local else target / name


def publish(stage: Location, target: Location, manifest: Manifest) -> None:
    """Make the staged arrays the result at `target`."""
    # Files may have been added since the work began.
    earlier = check_replaceable(target)
    if target.is_local:
        Path(stage.url).mkdir(exist_ok=True)
        manifest.write(stage)
        _rename_into_place(Path(stage.url), Path(target.url), Path(set_aside(target).url))
    else:
        _copy_into_place(stage, target, manifest, earlier)


def discard(stage: Location, target: Location, result_id: str) -> None:
    """Remove a stage, unless an interrupted copy has left the only whole result in it."""
    if target.is_local:
        shutil.rmtree(stage.url, ignore_errors=True)
        return
    current = Manifest.read(target)
    if not (current and current.id == result_id and current.staged_in):
        _remove(stage, list_files(stage))


def set_aside(target: Location) -> Location:
    """Where an earlier local result waits between the two renames that replace it."""
    path = Path(target.url)
    return Location(str(path.parent / f".{path.name}.distgpu-earlier"))


def list_files(folder: Location, *, with_folders: bool = False) -> list[str]:
    """Everything under a folder, by its path from there."""
    fs, root = folder.filesystem()
    fs.invalidate_cache()
    names = (path[len(root) :].strip("/") for path in fs.find(root, withdirs=with_folders))
    return [name for name in names if name]


def _existing_parent(target: Location) -> Path:
    """The nearest one, so that a failed run leaves no new folders."""
    path = Path(target.url)
    return next((parent for parent in path.parents if parent.exists()), path)


def _names(manifest: Manifest) -> list[str]:
    return sorted({*manifest.arrays, *(manifest.replaces or [])})


def _rename_into_place(stage: Path, target: Path, aside: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if target.exists():
            shutil.rmtree(aside, ignore_errors=True)
            target.rename(aside)
        stage.rename(target)
    finally:
        if aside.exists():
            # Under the stage's name it is discarded, and is never found half deleted.
            aside.rename(stage if target.exists() else target)


def _copy_into_place(
    stage: Location, target: Location, manifest: Manifest, earlier: Manifest | None
) -> None:
    """With no rename, switch readers to the stage in one write, copy, and switch them back."""
    fs, root = target.filesystem()
    staged_in = _STAGE_PREFIX + manifest.id
    replaces = _names(earlier) if earlier else []
    outdated = {*replaces, earlier.staged_in} if earlier else set()
    old_files = [name for name in list_files(target) if name.partition("/")[0] in outdated]
    new_metadata, new_chunks = _split_metadata(list_files(stage))
    replace(manifest, staged_in=staged_in, replaces=replaces).write(target)
    # An array's metadata goes first and comes last, so plain Zarr never opens half of one.
    for names in _split_metadata(old_files):
        _remove(target, names)
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        for names in (new_chunks, new_metadata):
            list(pool.map(lambda n: fs.cp_file(f"{root}/{staged_in}/{n}", f"{root}/{n}"), names))
    manifest.write(target)


def _split_metadata(names: list[str]) -> tuple[list[str], list[str]]:
    metadata = {name for name in names if name.endswith(METADATA)}
    return list(metadata), [name for name in names if name not in metadata]


def _remove(folder: Location, names: list[str]) -> None:
    fs, root = folder.filesystem()
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(fs.rm_file, [f"{root}/{name}" for name in names]))
