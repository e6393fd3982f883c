"""Which places a path with wildcards stands for, and which overlap."""

import glob
import re
from pathlib import Path, PurePosixPath

from fsspec.utils import glob_translate

from distgpu.formats.location import Location


def split_local(pattern: str) -> tuple[Path, str]:
    """The folder that exists, which may have brackets in its name, and the pattern within it."""
    root = next(parent for parent in Path(pattern).parents if parent.exists())
    return root, str(Path(pattern).relative_to(root))


def could_match(pattern: Location, place: Location) -> bool:
    """Whether a pattern would take in a place, or a folder that it lies in."""
    if not glob.has_magic(pattern.parts[0]) or pattern.parts[1:] != place.parts[1:]:
        return False
    root, rest = split_local(pattern.url) if pattern.is_local else ("", pattern.parts[0])
    if not PurePosixPath(place.parts[0]).is_relative_to(root):
        return False
    path = PurePosixPath(place.parts[0]).relative_to(root)
    matcher = re.compile(glob_translate(str(PurePosixPath(rest))))
    return any(matcher.match(str(own)) for own in (path, *path.parents[:-1]))


def would_change(target: Location, source: Location, file: Location | None = None) -> bool:
    """Whether writing `target` would change what `source` stands for. `file` is a typical file."""
    return overlap(target, source) or could_match(source, file or target)


def overlap(one: Location, other: Location) -> bool:
    """Whether either is the other or lies in it, also through a chained URL such as a cache."""
    shorter, longer = sorted(map(_last_link, (one, other)), key=len)
    return longer.startswith(shorter)


def _last_link(location: Location) -> str:
    link = Location.of(location.url if location.is_local else location.url.rpartition("::")[2])
    return f"{link}/"
