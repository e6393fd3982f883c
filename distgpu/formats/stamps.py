"""Tell from their metadata alone whether the files at a place are still the same."""

import glob
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from distgpu.formats.location import Location
from distgpu.formats.patterns import split_local

TICK_SECONDS, COARSE_TICK_SECONDS = 0.02, 2
"""Two writes that are closer than this can give a file the same times."""
MARKS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created", "CRC")
"""What the various stores say of an object that changes when it is written."""


def stamp(place: Location) -> str | None:
    """A digest that changes with any file at a path, in a folder or matching a glob.

    None if there is no such file, or if the store cannot tell.
    """
    try:
        return _digest(_local_files(place.url) if place.is_local else _remote_files(place))
    except Exception:  # Each store has its own errors. Whoever reads the files will meet them.
        return None


def _digest(files: Iterable[tuple[Any, ...]]) -> str | None:
    """A sum, so that millions of chunks need not be sorted."""
    total = sum(int.from_bytes(hashlib.sha256(ascii(file).encode()).digest()) for file in files)
    return f"{total % 2**256:064x}" if total else None


def _local_files(pattern: str) -> Iterator[tuple[Any, ...]]:
    paths = [pattern]
    if not Path(pattern).exists():
        root, rest = split_local(pattern)
        paths = [f"{root}/{name}" for name in glob.glob(rest, root_dir=root, recursive=True)]  # noqa: PTH207
    folders, newest = set(), 0
    while paths:
        status = os.stat(path := paths.pop())  # noqa: PTH116
        if not stat.S_ISDIR(status.st_mode):
            # Copying can keep a file's mtime, but nothing can keep its ctime.
            yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            newest = max(newest, status.st_ctime_ns)
        elif (folder := (status.st_dev, status.st_ino)) not in folders:  # A link may lead back.
            folders.add(folder)
            paths += sorted(entry.path for entry in os.scandir(path))
    tick = TICK_SECONDS if newest % 10**9 else COARSE_TICK_SECONDS
    time.sleep(min(max(newest / 1e9 + tick - time.time(), 0), tick))


def _remote_files(place: Location) -> Iterator[tuple[Any, ...]]:
    fs, pattern = place.filesystem()
    if "http" in fs.protocol:  # A web server lists what it likes, or nothing.
        return
    fs.invalidate_cache()
    is_glob = glob.has_magic(pattern) and not fs.exists(pattern)
    for path, found in (fs.glob(pattern, detail=True) if is_glob else {pattern: {}}).items():
        files = {path: found} if found.get("type") == "file" else fs.find(path, detail=True)
        for name, info in files.items():
            if not (marks := [str(info[key]) for key in MARKS if info.get(key) is not None]):
                raise LookupError(name)
            yield name, info["size"], *marks
